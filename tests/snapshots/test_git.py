"""Merges and ignore rules in repositories that real git made, and then judges."""

import os
import subprocess

import pytest

from outlast.storage.snapshots import Snapshot
from outlast.storage.snapshots.disk import read_tree

GIT = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{who}_{what}": "a@example.com" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")},
}
START = """
git init -q -b main .
mkdir src src.d; seq 20 > src/a; seq 30 40 > src/b; touch src.d/c src-e
git add .; git commit -qm start; git gc -q
"""
COMMIT = "sed -i 1s/.*/child/ src/a; git mv src/b b; git commit -qam child"


def sh(folder, script):
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=GIT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.rstrip()


@pytest.fixture
def merge(snapshots, tmp_path):
    """Runs a script on each side, and leaves the merge in `tmp_path / "merged"`."""

    def run(name, start, script):
        snapshots.export(start, tmp_path / name)
        sh(tmp_path / name, script)
        return snapshots.extend(name, Snapshot(), read_tree(tmp_path / name, ""))

    def merge(ours, theirs, base=START):
        base = run("base", Snapshot(), base)
        merged = snapshots.merge("ours", base, run("ours", base, ours), run("theirs", base, theirs), "coder")
        snapshots.export(merged.snapshot, tmp_path / "merged")
        return merged, lambda script: sh(tmp_path / "merged", script)

    return merge


@pytest.mark.parametrize(
    "start",
    [
        START,
        "export GIT_DEFAULT_HASH=sha256" + START,
        START + "git update-index --index-version 4",
    ],
    ids=["usual", "sha256", "index 4"],
)
def test_the_branch_is_fast_forwarded_and_status_stays_true(merge, start):
    settings = (
        "git config core.pager evil; touch .git/hooks/pre-commit; git update-index --skip-worktree src/a"
    )
    merged, run = merge("sed -i 20s/.*/parent/ src/a", f"{COMMIT}; {settings}; touch loose", start)
    assert (merged.changed, merged.conflicts) == (("b", "loose", "src/a", "src/b"), ())
    assert "fast-forwarded" in merged.notes[0]
    assert run("git fsck --strict; git log --format=%s") == "child\nstart"
    assert run("git status --short") == " M src/a\n?? loose"
    assert run("git diff | grep '^+[^+]'") == "+parent"
    assert run("git config core.pager || ls .git/hooks/pre-commit || git ls-files -v src/a") == "H src/a"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("git commit -q --allow-empty -m parent; git gc -q --prune=now", COMMIT),
        ("touch staged; git add staged", COMMIT),
        ("git checkout -qb other", COMMIT),
        ("", f"{COMMIT} --amend"),
        ("", f"{COMMIT}; touch staged; git add staged"),
        ("", f"{COMMIT}; git gc -q --prune=now"),
        ("", f"git checkout -q --detach; {COMMIT}"),
    ],
)
def test_otherwise_their_commits_are_on_a_branch(merge, tmp_path, ours, theirs):
    merged, run = merge(ours, theirs)
    assert "on the branch coder" in merged.notes[0]
    assert run("git fsck --strict --no-dangling; git log -1 --format=%s coder") == "child"
    unmoved = "git rev-parse HEAD; git ls-files --stage"
    assert run(unmoved) == sh(tmp_path / "ours", unmoved)
    assert run("head -1 src/a") == "child"


@pytest.mark.parametrize("format", ["sha1", "sha256"])
def test_children_that_repack_add_only_their_new_objects(snapshots, tmp_path, format):
    def run(name, start, script):
        snapshots.export(start, tmp_path / name)
        sh(tmp_path / name, script)
        return snapshots.extend(name, Snapshot(), read_tree(tmp_path / name, ""))

    history = "head -c 1000000 /dev/urandom > big; git add big; git commit -qm big; git gc -q"
    ours = base = run("lead", Snapshot(), f"export GIT_DEFAULT_HASH={format}{START}{history}")
    for n in range(6):
        work = (
            f"echo {n} > new{n}; git add .; git commit -qm child{n}; git gc -q" if n else "git repack -qadf"
        )
        ours = snapshots.merge("lead", base, ours, run(f"c{n}", base, work), f"c{n}").snapshot

    assert ours.bytes - base.bytes < 20_000
    snapshots.export(ours, tmp_path / "merged")
    assert sh(tmp_path / "merged", "git fsck --strict --no-dangling; git show c1:new1 c5:new5") == "1\n5"


def test_branches_tags_and_the_stash_stay_reachable(merge):
    theirs = f"""
        git checkout -qb fix/it; {COMMIT}; git tag -am tag v1; git branch taken
        git checkout -q main; echo x > src-e; git stash -q
        echo {"1" * 40} > .git/refs/heads/broken
    """
    _, run = merge("git branch taken; git branch coder-taken/x", theirs)
    run("git fsck --strict")
    assert run("git for-each-ref --format='%(refname:short) %(subject)' | cut -d: -f1").splitlines() == [
        "coder-stash WIP on main",
        "coder-taken-2 child",
        "coder-taken/x start",
        "fix/it child",
        "main start",
        "taken start",
        "v1 tag",
    ]


def test_repositories_that_they_made_moved_or_removed(merge):
    def repository(name):
        return f"(mkdir {name}; cd {name}; {START})\n"

    base = "".join(map(repository, ("moved", "removed", "stripped")))
    theirs = repository("new") + "mv moved there; rm -rf removed stripped/.git"
    merged, run = merge("", theirs, base)
    assert run("ls").split() == ["new", "stripped", "there"]
    assert run("for r in *; do git -C $r fsck; git -C $r status --short; done") == ""
    assert merged.notes == ("coder removed stripped/.git, and ours was kept.",)


def test_commits_in_a_submodule_stay_reachable(merge):
    base = f"""
        (mkdir ../library; cd ../library; {START})
        git init -q .; git -c protocol.file.allow=always submodule -q add ../library lib; git commit -qm start
    """
    _, run = merge("", f"cd lib; {COMMIT}; git config core.pager evil", base)
    assert run("cd lib; git fsck; git config core.pager || git log -1 --format=%s coder") == "child"


def test_a_tracked_file_is_no_by_product(merge):
    base = START + "echo src > .gitignore"
    merged, _ = merge("echo 1 | tee src/a src/o", "echo 2 | tee src/a src/o", base)
    assert [conflict.path for conflict in merged.conflicts] == ["src/a"]


def test_ignore_rules_are_those_of_git(snapshots, tmp_path):
    rules = [
        "\ufeff*.o",
        "!keep.o",
        "/top",
        "out/",
        "doc/**",
        "!doc/a",
        "a/**/z",
        "\\#x",
        "q\\ ",
        "[^a-x]y  ",
        "#c",
        "v[[:digit:]]",
    ]
    names = [
        "v1",
        "m.o",
        "keep.o",
        "top",
        "out/keep.o",
        "doc/a",
        "doc/b",
        "a/z",
        "a/b/c/z",
        "#x",
        "q ",
        "zy",
        "ay",
        "#c",
    ]
    tree = tmp_path / "tree"
    for path in (tree / folder / name for folder in ("", "sub", "sub/in") for name in [*names, "local"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (tree / ".gitignore").write_text("\r\n".join(rules))
    (tree / "sub/.gitignore").write_text("!m.o\nin/top\n")
    listed = sh(tree, "git init -q .; echo local > .git/info/exclude; git ls-files -oi --exclude-standard -z")
    snapshot = snapshots.extend("t", Snapshot(), read_tree(tree, ""))
    snapshot = snapshots.write_files("t", snapshot, {"env/pyvenv.cfg": b""})
    files = [path for path, entry in snapshots.entries(snapshot).items() if entry.kind == "file"]
    ours_alone = [path for path in files if path.startswith((".git/", "env/"))]
    assert set(filter(snapshots.ignored(snapshot), files)) == {*listed.split("\0")[:-1], *ours_alone}
