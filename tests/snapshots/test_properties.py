"""Random trees and edits, against a plain dictionary and against git."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from outlast.storage.checkpoints.codec import encode
from outlast.storage.checkpoints.records import Record
from outlast.storage.snapshots import Change, Snapshot, Snapshots
from outlast.storage.snapshots.disk import read_tree
from tests.snapshots.trees import MTIME, directory, file, on_disk, symlink

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

names = st.sampled_from(["a", "a", "b", "a.b", "a0", "s p", "é", "\udcff", 'q"\\', "n\n\t", "-"])
paths = st.lists(names, min_size=1, max_size=3).map("/".join)
lines = st.sampled_from(
    [b"a\n", b"b\n", b"c\r\n", b"\n", b"\r", b"end", "é\n".encode(), b"-- x\n", b"a\n" * 9]
)
data = st.lists(lines, max_size=20).map(b"".join) | st.binary(max_size=200)
changes = st.one_of(
    st.builds(file, paths, data, st.sampled_from([0o644, 0o755, 0o400]), st.integers(0, MTIME)),
    st.builds(file, paths, data),
    st.builds(directory, paths, st.sampled_from([0o755, 0o700])),
    st.builds(symlink, paths, st.sampled_from(["a", "../x", "\udcfe"])),
    paths.map(lambda path: Change(path, "fifo", 0o600)),
    paths.map(lambda path: Change(path, "gone")),
)
steps = st.lists(changes, max_size=10)


def parents(path):
    return [path[:cut] for cut, character in enumerate(path) if character == "/"]


def apply(tree, stream, *, make_parents=True):
    """Changes the dictionary as a stream should change a tree. Returns the changes that were legal."""
    legal = []
    for change in stream:
        if make_parents and any(tree[p].kind != "dir" for p in parents(change.path) if p in tree):
            continue
        legal.append(change)
        if change.kind != "dir":
            for path in [p for p in tree if p == change.path or p.startswith(change.path + "/")]:
                del tree[path]
        if change.kind != "gone":
            for parent in parents(change.path):
                if make_parents:
                    tree.setdefault(parent, Change(parent, "dir", 0o755, change.mtime_ns, content=b""))
                assert tree[parent].kind == "dir"
            tree[change.path] = change._replace(content=b"".join(change.content))
    return legal


@pytest.fixture
def tiny_limits(monkeypatch):
    """Makes small trees go through merges, packs and chunks."""
    for name, value in {
        "layers.FAN_IN": 3,
        "layers.CHUNK_BYTES": 64,
        "writer.CHUNK_BYTES": 64,
        "writer.INLINE_BYTES": 40,
        "writer.MERGED_INLINE_BYTES": 60,
        "embedded.MAX_EMBEDDED_BYTES": 250,
        "packs.PACK_MAX_BYTES": 50,
    }.items():
        monkeypatch.setattr(f"outlast.storage.snapshots.{name}", value)


class HoldsLayers(Record):
    layers: dict[str, str]


@settings(seeded, max_examples=60)
@given(st.lists(st.tuples(steps, st.booleans()), min_size=3, max_size=12), st.booleans())
def test_every_step_is_restored_from_nothing_and_from_any_other(store, tiny_limits, history, embeds):
    writer, reader = Snapshots(store, embeds=embeds), Snapshots(store)
    states = [(Snapshot(), {})]
    for stream, is_checkpoint in history:
        base, tree = states[-1][0], dict(states[-1][1])
        snapshot = writer.extend("t", base, apply(tree, stream))
        if is_checkpoint:
            key = f"tasks/t/steps/{len(states)}"
            snapshot, layers = writer.embed(snapshot, key)
            store.put(key, encode(HoldsLayers(layers=layers)))
        states.append((snapshot, tree))
    for snapshot, tree in states:
        directories = sum(change.kind == "dir" for change in tree.values())
        assert (snapshot.files, snapshot.directories) == (len(tree) - directories, directories)
        assert snapshot.bytes == sum(change.size for change in tree.values())
        for since, held in (states[0], states[len(states) // 2], states[-1]):
            restored = dict(held)
            apply(restored, reader.changes(snapshot, since), make_parents=False)
            assert restored == tree


@settings(seeded, max_examples=30)
@given(steps)
def test_a_tree_survives_the_disk(snapshots, tmp_path, stream):
    tree, dest = {}, Path(tempfile.mkdtemp(dir=tmp_path))
    snapshots.export(snapshots.extend("t", Snapshot(), apply(tree, stream)), dest)
    found = {}
    apply(found, read_tree(dest, ""), make_parents=False)
    assert found == tree


def as_git_sees(root):
    tree = on_disk(root).items()
    return {path: (mode & 0o170100, content) for path, (mode, _, content) in tree if content is not None}


@settings(seeded, max_examples=60)
@given(st.lists(st.tuples(names, changes, changes), max_size=8))
def test_git_applies_the_diff(snapshots, tmp_path, pairs):
    work = Path(tempfile.mkdtemp(dir=tmp_path))
    before, after = (
        snapshots.extend(
            "t",
            Snapshot(),
            [pair[side]._replace(path=pair[0]) for pair in pairs if pair[side].kind not in ("dir", "fifo")],
        )
        for side in (1, 2)
    )
    snapshots.export(before, work / "patched")
    snapshots.export(after, work / "wanted")
    if diffs := snapshots.diff(before, after):
        assert all(diff.model_dump_json() for diff in diffs)
        subprocess.run(
            ["git", "apply", "--whitespace=nowarn"],
            input="".join(diff.patch for diff in diffs).encode(),
            cwd=work / "patched",
            env={
                "PATH": os.environ["PATH"],
                "GIT_CONFIG_NOSYSTEM": "1",
                "GIT_CEILING_DIRECTORIES": str(work),
            },
            check=True,
        )
    assert as_git_sees(work / "patched") == as_git_sees(work / "wanted")
