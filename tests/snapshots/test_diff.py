"""Patches, and which changes they leave out."""

import pytest

from outlast.client.changes import changes_between
from outlast.storage.snapshots import Change, Snapshot, diff
from outlast.storage.snapshots.disk import read_tree
from tests.support.checkouts import repository, sh, write_tree


@pytest.fixture
def patches(snapshots):
    def of(old, new):
        before = snapshots.write_files("t", Snapshot(), old)
        return snapshots.diff(before, snapshots.write_files("t", before, new))

    return of


def test_a_line_at_each_end_of_a_long_file_is_two_lines(patches):
    lines = b"".join(b"%d\n" % n for n in range(5100))
    [change] = patches({"f": lines}, {"f": b"first\n" + lines + b"last\n"})
    assert change.line_counts == (2, 0)


def test_a_patch_is_the_one_that_git_makes(snapshots, tmp_path):
    code = "def main():\n" + "".join(f"    step({n})\n" for n in range(20))
    repo = repository(tmp_path / "repo", {"a b.py": code, "gone": "x", "run": "", "link": "y\n"})
    before = snapshots.extend("t", Snapshot(), read_tree(repo, ""))
    sh(
        repo,
        "sed -i s/15/X/ 'a b.py'; rm gone; chmod +x run; ln -sf run link; echo 一 > 報告.txt; git add -A",
    )
    changes = snapshots.diff(
        before, snapshots.extend("t", Snapshot(), read_tree(repo, "")), lambda p: ".git" in p
    )
    expected = sh(repo, "git -c core.quotePath=false diff --cached --full-index --no-renames") + "\n"
    assert "".join(change.patch for change in changes) == expected
    assert [change.line_counts for change in changes] == [(1, 1), (0, 1), (1, 1), (0, 0), (1, 0)]


@pytest.mark.parametrize(
    ("name", "shown"),
    [("報告.txt", "b/報告.txt"), ("r/.git/HEAD", "b/r/.git/HEAD"), ("é\x1b\udcff", '"b/é\\033\\377"')],
)
def test_a_name_is_escaped_only_where_it_cannot_be_printed(patches, name, shown):
    [change] = patches({}, {name: b"diff --git a/0.text b/0.text\n"})
    assert change.patch.endswith(f"\n+++ {shown}\n@@ -0,0 +1 @@\n+diff --git a/0.text b/0.text\n")


def test_past_the_total_size_only_headers_come(patches, monkeypatch):
    monkeypatch.setattr(diff, "MAX_TOTAL_BYTES", 1000)
    monkeypatch.setattr(diff, "BATCH_BYTES", 3000)
    changes = patches({}, dict.fromkeys("abc", b"x" * 2000))
    assert [change.truncated for change in changes] == [False, True, True]
    assert (
        changes[1].patch
        == "diff --git a/b b/b\nnew file mode 100644\nBinary files /dev/null and b/b differ\n"
    )


@pytest.fixture
def changes(snapshots, tmp_path):
    def after(files, in_git=True):
        first = {"app.py": "", ".gitignore": "*.log\n", "tests/fixtures/node_modules/old/a.js": ""}
        repo = (repository if in_git else write_tree)(tmp_path / "repo", first)
        before = snapshots.extend("t", Snapshot(), read_tree(repo, ""))
        new = [Change(path, "file", 0o644, size=1, content=[b"x"]) for path in files]
        return changes_between(snapshots, before, snapshots.extend("t", before, new))

    return after


def test_a_folder_with_tracked_files_is_no_by_product(changes):
    fixtures = ["tests/fixtures/node_modules/new/b.js", "tests/fixtures/node_modules/old/a.js"]
    found = changes([*fixtures, "node_modules/x/c.js", "tests/fixtures/node_modules/__pycache__/d", "e.log"])
    assert found.work == fixtures
    assert found.by_products == {"node_modules", "tests/fixtures/node_modules/__pycache__"}


@pytest.mark.parametrize("in_git", [True, False])
def test_a_virtual_environment_in_the_project_hides_only_its_own_parts(changes, in_git):
    environments = ["pyvenv.cfg", "bin/pip", "lib/python3/site-packages/x.py", ".venv/pyvenv.cfg", ".venv/y"]
    found = changes([*environments, "module.py", "package/z.py"], in_git)
    assert found.work == ["module.py", "package/z.py"]
    assert found.by_products == {"pyvenv.cfg", "bin", "lib", ".venv"}
