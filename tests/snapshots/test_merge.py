"""The three-way merge of files, and what it costs."""

import itertools
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from outlast.storage.snapshots import Change, Snapshot, Snapshots
from outlast.storage.snapshots.changes import CHUNK_BYTES
from outlast.storage.snapshots.collect import collect
from outlast.storage.snapshots.layers import LayerStack
from outlast.storage.stores.keys import task_prefix
from tests.snapshots.trees import MTIME, contents, directory, file, noise, symlink


def text(name="line", **edits):
    """Twenty lines. `text(n3="x")` has another third line."""
    return "".join(edits.get(f"n{n}", f"{name} {n}") + "\n" for n in range(1, 21)).encode()


def gone(path):
    return Change(path, "gone")


@pytest.fixture
def merge(snapshots):
    def merge(base, ours, theirs):
        base = snapshots.extend("parent", Snapshot(), base)
        ours, theirs = snapshots.extend("parent", base, ours), snapshots.extend("child", base, theirs)
        merged = snapshots.merge("parent", base, ours, theirs, "coder/1")
        return merged, contents(snapshots, merged.snapshot)

    return merge


def test_changes_that_do_not_meet_are_all_kept(merge, snapshots):
    merged, files = merge(
        [file("a", text()), file("run", b"1"), file("old/x"), file("same"), symlink("link", "a")],
        [file("a", text(n2="ours")), file("run", b"2"), file("mine"), file("same", b"both")],
        [
            *(file("a", text(n19="theirs")), file("run", b"1", 0o755), gone("old"), file("same", b"both")),
            *(symlink("link", "run"), directory("empty", 0o700), file("new/n")),
        ],
    )
    assert files == {
        "a": text(n2="ours", n19="theirs"),
        "run": b"2",
        "mine": b"x",
        "same": b"both",
        "new/n": b"x",
    }
    entries = snapshots.entries(merged.snapshot)
    assert (entries["run"].mode, entries["empty"].mode, entries["link"].target) == (0o755, 0o700, "run")
    assert "old" not in entries
    assert entries["a"].mtime_ns > MTIME
    assert merged[1:] == (("a", "link", "new/n", "old/x", "run", "same"), (), ())


def test_an_edit_follows_a_rename_by_either_side(merge):
    merged, files = merge(
        [file(name, text(name)) for name in "abc"],
        [
            gone("a"),
            file("x/a", text("a", n1="moved")),
            file("b", text("b", n1="ours")),
            gone("c"),
            file("z", text("c", n1="ours")),
        ],
        [
            file("a", text("a", n9="theirs")),
            gone("b"),
            file("y/b", text("b", n9="moved")),
            gone("c"),
            file("z", text("c", n9="theirs")),
        ],
    )
    assert not merged.conflicts
    assert files == {
        "x/a": text("a", n1="moved", n9="theirs"),
        "y/b": text("b", n1="ours", n9="moved"),
        "z": text("c", n1="ours", n9="theirs"),
    }


def test_a_rename_is_found_among_many_new_files(merge):
    others = [file(f"other{n}.py", text(f"n{n:03}") + b"more\n" * 9) for n in range(200)]
    merged, files = merge(
        [file("old.py", text())],
        [file("old.py", text(n1="ours"))],
        [gone("old.py"), *others, file("z.txt", text(n9="moved"))],
    )
    assert (merged.conflicts, files["z.txt"]) == ((), text(n1="ours", n9="moved"))


def test_an_edit_does_not_follow_the_rename_of_a_similar_file(merge):
    merged, files = merge(
        [file("a", text(n1="a")), file("b", text(n1="b"))],
        [file("a", text(n1="a", n9="ours"))],
        [gone("a"), gone("b"), file("c", text(n1="b"))],
    )
    assert [conflict.path for conflict in merged.conflicts] == ["a"]
    assert files == {"a": text(n1="a", n9="ours"), "c": text(n1="b")}


MARKED = b"<<<<<<< ours\n1\n=======\n2\n>>>>>>> coder-1\n"
CONFLICTS = {
    "lines": ([file("f", b"0\n")], [file("f", b"1\n")], [file("f", b"2\n")], {"f": MARKED}),
    "both added": ([], [file("f", b"1\n")], [file("f", b"2\n")], {"f": MARKED}),
    "binary": (
        [file("f", b"\0"), file("f~coder-1")],
        [file("f", b"\0a")],
        [file("f", b"\0b")],
        {"f": b"\0a", "f~coder-1": b"x", "f~coder-1-2": b"\0b"},
    ),
    "changed and removed": ([file("f")], [file("f", b"1")], [gone("f")], {"f": b"1"}),
    "removed and changed": ([file("f/g")], [gone("f")], [file("f/g", b"2")], {"f/g": b"2"}),
    "file and directory": ([], [file("f")], [file("f/g/h", b"2")], {"f~ours": b"x", "f/g/h": b"2"}),
    "directory and file": (
        [file("f/g")],
        [file("f/h")],
        [file("f", b"2")],
        {"f/h": b"x", "f~coder-1": b"2"},
    ),
    "symlink and directory": ([], [symlink("f", "/etc")], [file("f/g")], {"f/g": b"x"}),
    "symlink and file": ([], [symlink("f", "a")], [file("f")], {"f~coder-1": b"x"}),
    "two renames": (
        [file("f")],
        [gone("f"), file("a")],
        [gone("f"), file("b")],
        {"a": b"x", "b": b"x"},
    ),
    "removed and renamed": ([file("f")], [gone("f")], [gone("f"), file("b")], {"b": b"x"}),
    "renamed and removed": ([file("f")], [gone("f"), file("a")], [gone("f")], {"a": b"x"}),
    "renamed binary": (
        [file("f", text() + b"\0")],
        [file("f", text() + b"\0a")],
        [gone("f"), file("g", text() + b"\0b")],
        {"g": text() + b"\0a", "g~coder-1": text() + b"\0b"},
    ),
}


@pytest.mark.parametrize("case", CONFLICTS)
def test_a_conflict_is_reported_once_and_leaves_both_sides_readable(merge, snapshots, case):
    *sides, wanted = CONFLICTS[case]
    merged, files = merge(*sides)
    [conflict] = merged.conflicts
    assert files == wanted
    assert not conflict.theirs_at or snapshots.entry(merged.snapshot, conflict.theirs_at)


def test_a_new_file_follows_its_directory_only_if_all_of_it_moved(merge):
    base = [file(path, text(path)) for path in ("old/a", "old/b", "half/c", "half/deep/stays")]
    moves = [
        gone("old"),
        gone("half/c"),
        *(file(f"new/{p[-1]}", text(p)) for p in ("old/a", "old/b", "half/c")),
    ]
    merged, files = merge(base, moves, [file("old/added"), file("half/added", b"2")])
    assert sorted(files) == ["half/added", "half/deep/stays", "new/a", "new/added", "new/b", "new/c"]
    [conflict] = merged.conflicts
    assert "old/added" in conflict.reason and conflict.path == "new/added"


def test_a_file_is_never_moved_onto_an_unchanged_one(merge):
    base = [file("old/a", text()), file("new/b", b"stays")]
    merged, files = merge(base, [gone("old"), file("new/a", text())], [file("old/b", b"added")])
    assert files == {"new/a": text(), "new/b": b"stays", "new/b~coder-1": b"added"}
    assert merged.conflicts


def test_merge_attributes_count_and_name_no_program(merge, tmp_path, monkeypatch):
    (tmp_path / ".gitconfig").write_text(f'[merge "mine"]\ndriver = touch {tmp_path}/ran\n')
    monkeypatch.setenv("HOME", str(tmp_path))
    attributes = file("p/.gitattributes", b"NEWS merge=union\nlock -merge\ncode merge=mine\n")

    def side(news, **edits):
        return [file("p/NEWS", news), file("p/lock", text(**edits)), file("p/code", text(**edits))]

    merged, files = merge([attributes, *side(b"")], side(b"1\n", n1="a"), side(b"2\n", n9="b"))
    assert (files["p/NEWS"], files["p/code"]) == (b"1\n2\n", text(n1="a", n9="b"))
    assert (files["p/lock"], files["p/lock~coder-1"]) == (text(n1="a"), text(n9="b"))
    assert [conflict.path for conflict in merged.conflicts] == ["p/lock"]
    assert not (tmp_path / "ran").exists()


def test_four_thousand_moved_files_get_their_edits_from_a_few_runs_of_git(merge, monkeypatch):
    names = [f"p{n % 40}/m{n}.py" for n in range(4000)]
    runs, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: runs.append(a) or run(*a, **k))
    merged, files = merge(
        [file(f"old/{name}", text(name)) for name in names],
        [gone("old"), *(file(f"new/{name}", text(name)) for name in names)],
        [file(f"old/{name}", text(name, n5="edited")) for name in names],
    )
    assert files == {f"new/{name}": text(name, n5="edited") for name in names}
    assert not merged.conflicts and len(runs) < 6


@pytest.mark.parametrize("in_use", [False, True])
def test_an_ignored_database_and_its_journal_come_from_one_side(snapshots, in_use):
    start = [file(".gitignore", b"*.db*\nout/\n"), file("app.db", b"0"), file("app.db-wal", b"0")]
    base = snapshots.extend("parent", Snapshot(), [*start, file("out/a", b"0")])
    ours = base if in_use else snapshots.extend("parent", base, [file("app.db-wal", b"more rows")])
    read = [file("app.db", b"checkpointed"), gone("app.db-wal"), file("app.db-shm")]
    theirs = snapshots.extend("child", base, [*read, file("out/a", b"1"), file("out/b", b"1")])

    merged = snapshots.merge("parent", base, ours, theirs, "child", in_use=in_use)

    built = {"out/a": b"0" if in_use else b"1", "out/b": b"1"}
    assert contents(snapshots, merged.snapshot) == contents(snapshots, ours) | built
    assert "app.db, app.db-wal" in merged.notes[0]


def test_build_output_of_both_sides_is_no_conflict(merge):
    def built(mark):
        return [file(path, b"\0" + mark) for path in ("p/__pycache__/m.pyc", "p/out/m.o", "p/out.keep")]

    merged, files = merge([file("p/.gitignore", b"out*\r\n!*.keep\r\n")], built(b"1"), built(b"2"))
    assert [conflict.path for conflict in merged.conflicts] == list(merged.changed) == ["p/out.keep"]
    assert files["p/__pycache__/m.pyc"] == files["p/out/m.o"] == b"\x001"
    assert "p/out/m.o" in merged.notes[0]


@pytest.mark.parametrize("how", ["merge", "adopt"])
def test_the_result_shares_content_and_outlives_the_child(snapshots, store, how):
    base = snapshots.extend("parent", Snapshot(), [file("a"), file("d/e"), file("f")])
    bulk = [file("large", noise(CHUNK_BYTES + 1)), *(file(f"p/{n}", noise(9000, n)) for n in range(50))]
    theirs = snapshots.extend("child", base, [*bulk, file("d")])
    theirs = snapshots.extend("child", theirs, [file("a", b"small"), directory("f"), file("f/g")])
    wanted = contents(snapshots, theirs)

    store.meter.clear()
    if how == "merge":
        taken = snapshots.merge("parent", base, base, theirs, "child").snapshot
    else:
        taken = snapshots.adopt("parent", base, theirs)
    assert store.meter["bytes_written"] < 2000
    assert snapshots.changed_paths(taken, theirs) == []
    assert taken.model_dump(exclude={"layer"}) == theirs.model_dump(exclude={"layer"})

    store.delete([found.key for found in store.list(task_prefix("child"))])
    assert collect(store) == []
    assert contents(Snapshots(store), taken) == wanted


def test_eight_merges_cost_the_change_and_not_the_tree(snapshots, store, monkeypatch):
    tree = [file(f"p{n % 70}/m{n}.py", text(f"m{n}")) for n in range(5000)]
    ours = base = snapshots.extend("parent", Snapshot(), tree)
    children = [
        snapshots.extend(f"c{n}", base, [file("p0/m0.py", text("m0", **{f"n{2 * n + 1}": "x"}))])
        for n in range(8)
    ]
    looked_up, get = [], LayerStack.get
    monkeypatch.setattr(LayerStack, "get", lambda stack, path: looked_up.append(path) or get(stack, path))
    monkeypatch.delattr(LayerStack, "flatten")
    store.meter.clear()
    for theirs in children:
        ours, _, conflicts, _ = snapshots.merge("parent", base, ours, theirs, "child")
        assert not conflicts
    assert [diff.patch.count("\n+x") for diff in snapshots.diff(base, ours)] == [8]
    assert [change.path for change in snapshots.changes(ours, base)] == ["p0", "p0/m0.py"]
    assert len(looked_up) < 500
    assert store.meter["put"] == 8
    assert store.meter["bytes_written"] < 8000


PATHS = st.sampled_from(["a", "b", "d", "d/a", "d/e", "d/e/a", "f/a", "f/b", "f/c"])
EDITS = st.lists(
    st.tuples(PATHS, st.sampled_from(["write", "edit", "remove", "chmod", "move"]), PATHS), max_size=4
)


def edited(files, edits, side):
    """`files`, which maps paths to content and mode, after the edits that make sense."""
    files = dict(files)
    for number, (path, edit, other) in enumerate(edits):
        target = other if edit == "move" else path
        is_free = not any(f"{p}/".startswith(f"{target}/") or target.startswith(f"{p}/") for p in files)
        if edit == "write" and is_free:
            files[path] = text(f"{side} {number} wrote"), 0o644
        elif path in files:
            content, mode = files[path]
            if edit == "edit":
                lines = content.splitlines(keepends=True)
                lines[3 * len(other)] = f"{side}\n".encode()
                files[path] = b"".join(lines), mode
            elif edit == "chmod":
                files[path] = content, mode ^ 0o111
            elif edit == "remove":
                del files[path]
            elif edit == "move" and is_free:
                files[other] = files.pop(path)
    return files


def merged_by_git(repository, sides):
    """Each file's content and mode, or None if git finds a conflict."""

    def git(*arguments, stdin=b""):
        command = ["git", "-C", repository, *arguments]
        return subprocess.run(command, input=stdin, capture_output=True)

    stream = b""
    for mark, (name, files) in enumerate(zip(("base", "ours", "theirs"), sides, strict=True), 1):
        stream += f"reset refs/heads/{name}\ncommit refs/heads/{name}\nmark :{mark}\n".encode()
        stream += (
            b"committer A <a@example.com> 0 +0000\ndata 0\n" + b"from :1\n" * (mark > 1) + b"deleteall\n"
        )
        for path, (content, mode) in files.items():
            stream += b"M 100%o inline %b\ndata %d\n%b\n" % (mode, path.encode(), len(content), content)
    git("fast-import", "--force", stdin=stream).check_returncode()
    merge = git("merge-tree", "--write-tree", "ours", "theirs")
    assert merge.returncode in (0, 1), merge.stderr
    if merge.returncode:
        return None
    rows = map(bytes.split, git("ls-tree", "-r", merge.stdout.strip()).stdout.splitlines())
    return {p.decode(): (git("cat-file", "blob", blob).stdout, int(mode[3:], 8)) for mode, _, blob, p in rows}


@pytest.mark.parametrize("examples", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_merges_agree_with_git(snapshots, tmp_path, examples):
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "git"], check=True)
    start = {path: (text(f"{path} had"), 0o644) for path in ("a", "d/a", "d/e/a", "f/a", "f/b")}

    def snapshot(task, base, before, after):
        folders = [
            {p[:end] for p in side for end in range(len(p)) if p[end] == "/"} for side in (before, after)
        ]
        removed = sorted((before.keys() - after.keys()) | (folders[0] - folders[1]))
        written = (file(path, *after[path]) for path in after if after[path] != before.get(path))
        return snapshots.extend(task, base, itertools.chain(map(gone, removed), written))

    @settings(
        max_examples=examples,
        derandomize=examples < 1000,  # Only the slow run looks for new cases.
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(EDITS, EDITS)
    def agree(our_edits, their_edits):
        ours, theirs = edited(start, our_edits, "ours"), edited(start, their_edits, "theirs")
        base = snapshot("parent", Snapshot(), {}, start)
        sides = snapshot("parent", base, start, ours), snapshot("child", base, start, theirs)
        merged = snapshots.merge("parent", base, *sides, "child")
        files = contents(snapshots, merged.snapshot)
        modes = {path: snapshots.entry(merged.snapshot, path).mode for path in files}

        by_git = merged_by_git(tmp_path / "git", (start, ours, theirs))
        assert bool(merged.conflicts) == (by_git is None), merged
        assert merged.conflicts or {path: (files[path], modes[path]) for path in files} == by_git
        lines = [
            {line for content, _ in side.values() for line in content.splitlines()}
            for side in (start, ours, theirs)
        ]
        assert (lines[1] | lines[2]) - lines[0] <= set(b"".join(files.values()).splitlines())

    agree()
