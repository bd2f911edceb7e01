"""Which changes `protect` forbids."""

import pytest

from outlast import Agent, OutlastError
from outlast.agents.protection import Protection, start_up_files
from outlast.storage.snapshots import Change, Snapshot, Snapshots
from outlast.storage.snapshots.disk import read_tree
from outlast.storage.stores import open_store
from tests.support.checkouts import repository, sh, write_tree

TEST = "repo/tests/test_a.py"


@pytest.fixture
def snapshots(tmp_path):
    return Snapshots(open_store(str(tmp_path)))


@pytest.mark.parametrize(
    ("globs", "covered", "free"),
    [
        (["repo/tests/**"], "repo/tests/deep/.hidden", "repo/src/tests/a.py"),
        (["repo/tests"], "repo/tests/venv/conftest.py", "repo/tests2/a.py"),
        (["/workspace/repo/tests/"], TEST, "other/repo/tests/a.py"),
        (["./setup.cfg"], "setup.cfg", "repo/setup.cfg"),
        (["conftest.py"], "repo/conftest.py", "repo/.venv/lib/numpy/conftest.py"),
        (["**/tests/**"], TEST, "repo/node_modules/x/tests/a.js"),
        (["repo/.git/hooks/**"], "repo/.git/hooks/pre-commit", "repo/.git/index"),
        (["repo/tests/**", "!repo/tests/out/"], TEST, "repo/tests/out/deep/report.xml"),
    ],
)
def test_globs(snapshots, globs, covered, free):
    protection = Protection(snapshots, [globs])
    assert protection.covers(covered)
    assert not protection.covers(free)


def test_one_agents_exception_does_not_lift_anothers_rule(snapshots):
    assert Protection(snapshots, [["repo/tests/**"], ["repo/**", "!repo/tests/**"]]).covers(TEST)


def test_what_counts_as_a_change(snapshots):
    protection = Protection(snapshots, [["repo/tests/**"]])
    before = snapshots.write_files("t", Snapshot(), {TEST: b"assert f()", "repo/a.py": b""})

    def violations(files, *changes):
        after = snapshots.extend("t", snapshots.write_files("t", before, files), changes)
        return protection.violations(before, after)

    assert violations({TEST: b"assert 1+1"}) == [TEST]
    assert violations({"repo/tests/new/conftest.py": b""}) == ["repo/tests/new/conftest.py"]
    assert violations({}, Change("repo", "gone")) == [TEST]
    assert violations({}, Change("repo/tests", "symlink", 0o777, target="/tmp")) == [TEST]
    assert violations({}, Change(TEST, "file", 0o200, size=10, content=[b"assert f()"])) == [TEST]
    harmless = {TEST: b"assert f()", "repo/a.py": b"fixed", "repo/tests/__pycache__/test_a.pyc": b"\0"}
    assert violations(harmless, Change("repo/tests/empty", "dir", 0o755)) == []
    assert protection.caches(snapshots.write_files("t", before, harmless)) == ["repo/tests/__pycache__"]


@pytest.mark.parametrize("make", [repository, write_tree])
def test_the_projects_own_files_are_never_taken_for_caches(snapshots, tmp_path, make):
    fixtures = ["tests/node_modules/a.js", *(["tests/b.egg-info/PKG-INFO"] if make is repository else [])]
    repo = make(tmp_path / "repo", dict.fromkeys(fixtures, "fixture"))
    first = snapshots.extend("t", Snapshot(), read_tree(write_tree(repo, {"tests/__pycache__/c": ""}), ""))
    protection = Protection(snapshots, [["tests/**"]], lambda: first)
    assert protection.caches(first) == ["tests/__pycache__"]

    # What the agent adds to git's index, or takes out of it, makes no difference.
    write_tree(repo, dict.fromkeys([*fixtures, "tests/__pycache__/c", "tests/node_modules/.cache/d"], "new"))
    sh(repo, "rm -rf .git; git init -q; git add tests/__pycache__")
    later = snapshots.extend("t", Snapshot(), read_tree(repo, ""))
    assert protection.violations(first, later) == sorted(fixtures)
    assert protection.caches(later) == ["tests/__pycache__", "tests/node_modules/.cache"]


@pytest.mark.parametrize("globs", ["tests/**", [""], ["../tests"], ["a\nb"], ["#tests"], [None]])
def test_a_glob_that_could_protect_nothing_is_refused(globs):
    with pytest.raises(OutlastError, match="`protect`"):
        Agent("coder", protect=globs)


def test_start_up_files_are_found_in_a_home_and_installed_packages_are_not(snapshots, tmp_path):
    site = ".local/lib/python3.12/site-packages"
    installed = {
        f"{site}/shop-1.dist-info/RECORD": "__editable__.shop-1.pth,sha256=x,9\r\nshop/a.py,,\r\n",
        f"{site}/__editable__.shop-1.pth": "",
        f"{site}/shop/a.py": "",
        f"{site}/old-1.egg-info/installed-files.txt": "../old.py\n",
        f"{site}/old.py": "",
        f"{site}/__pycache__/old.pyc": "",
        f"{site}/from_setup/__pycache__/__init__.cpython-312.pyc": "",
        ".m2/repository/a.jar": "",
        ".npmrc.unused": "",
    }
    planted = [".npmrc", ".gradle/init.d/skip.gradle", f"{site}/a.pth", f"{site}/pytest/__init__.py"]
    write_tree(home := tmp_path / "home", installed | dict.fromkeys(planted, ""))
    (home / ".config").symlink_to("/tmp")

    found = start_up_files(snapshots.tree(snapshots.extend("task", Snapshot(), read_tree(home, ""))))

    assert found == [".config", ".gradle/init.d", f"{site}/a.pth", f"{site}/pytest", ".npmrc"]
