import hashlib
from itertools import count

import pytest

from outlast.core.errors import OutlastError
from outlast.storage.snapshots import Change, Snapshot, Snapshots
from outlast.storage.snapshots.changes import CHUNK_BYTES
from tests.snapshots.trees import contents, directory, file, noise, symlink


def unread():
    pytest.fail("The stream was read past the fault.")
    yield


def large(path, size, *chunks):
    return Change(path, "file", 0o644, size=size, content=chunks)


BAD = [
    *(
        [file(path)]
        for path in ["", ".", "..", "../x", "a/../b", "/x", "a//b", "a/", "a\0", "\ud800", "\udcc3\udca9"]
    ),
    [Change("../x", "gone")],
    [symlink("a", "b"), file("a/x")],
    [file("a"), directory("a/b/c")],
    [symlink("a", "")],
    [symlink("a", "b\0")],
    [Change("a", "socket")],
    [Change("a", "dir", mode="755")],
    [Change("a", "dir", mtime_ns=10**40)],
    [large("a", -1)],
    [large("a", 2, b"x")],
    [large("a", 1, b"x", b"y")],
    [large("a", 1, "0" * 64)],
    [large("a", CHUNK_BYTES + 1, "0" * 64, b"x")],
    [large("a", CHUNK_BYTES + 1, b"x", "0" * 64)],
]
TOO_MUCH = [
    [file("x" * 256)],
    [file("a/" * 256 + "a")],
    [file(("x" * 200 + "/") * 21 + "a")],
    [large("a", 2**50)],
]


@pytest.mark.parametrize(
    ("kind", "stream"), [("bad_snapshot", s) for s in BAD] + [("workspace_limit", s) for s in TOO_MUCH]
)
def test_a_bad_stream_is_refused_at_once_and_stores_nothing(snapshots, store, kind, stream):
    with pytest.raises(OutlastError) as refusal:
        snapshots.extend("t", Snapshot(), (change for part in (stream, unread()) for change in part))
    assert refusal.value.kind == kind
    assert refusal.value.message.isprintable()
    assert store.meter["put"] == 0


def test_an_endless_stream_is_cut_off(store):
    snapshots = Snapshots(store, max_files=10, max_bytes=100)
    for stream, cause in [
        ((file(str(n)) for n in count()), "10 files"),
        ((file("same", bytes(60)) for _ in count()), "100 bytes"),
        ([Change("a", "file", size=101, content=unread())], "100 bytes"),
        ([Change("a", "file", size=5, content=(b"x" for _ in count()))], "stated 5 bytes"),
    ]:
        with pytest.raises(OutlastError, match=cause):
            snapshots.extend("t", Snapshot(), stream)


def test_limits_hold_for_the_whole_tree_and_removals_make_room(store):
    snapshots = Snapshots(store, max_files=2, max_bytes=100)
    base = snapshots.extend("t", Snapshot(), [file("a", bytes(60))])
    for stream in ([file("b", bytes(60))], [file("b/c")]):
        with pytest.raises(OutlastError, match="more than"):
            snapshots.extend("t", base, stream)
    assert snapshots.extend("t", base, [file("b", bytes(60)), Change("a", "gone")]).bytes == 60


def test_a_chunk_is_taken_by_hash_only_from_the_base_and_at_its_size(snapshots):
    head = noise(CHUNK_BYTES)
    head_hash, tail_hash = (hashlib.sha256(data).hexdigest() for data in (head, b"tail"))
    base = snapshots.extend("t", Snapshot(), [large("a", CHUNK_BYTES + 4, head[:9], head[9:] + b"ta", b"il")])
    copied = snapshots.extend("t", base, [large("b", CHUNK_BYTES + 4, head_hash, tail_hash)])
    assert b"".join(snapshots.read(copied, "b")) == head + b"tail"
    for since, size in [(Snapshot(), CHUNK_BYTES + 4), (base, CHUNK_BYTES + 5)]:
        with pytest.raises(OutlastError, match="does not have"):
            snapshots.extend("other", since, [large("b", size, head_hash, tail_hash)])


def test_no_change_writes_nothing(snapshots, store):
    base = snapshots.extend("t", Snapshot(), [directory("a")])
    store.meter.clear()
    assert snapshots.extend("t", base, []) == base
    assert snapshots.extend("t", base, [directory("a"), file("b"), Change("b", "gone")]) == base
    assert not store.meter


def test_a_reader_may_skip_content(snapshots):
    snapshot = snapshots.write_files("t", Snapshot(), {"a": b"1", "b": b"2"})
    assert [b"".join(c.content) for c in snapshots.changes(snapshot) if c.path == "b"] == [b"2"]


def test_a_partial_restore_resets_parents_and_remakes_hard_links(snapshots):
    base = snapshots.extend("t", Snapshot(), [file("d/a", link_group="1"), file("other")])
    linked = snapshots.extend("t", base, [file("b", link_group="1")])
    assert [change.path for change in snapshots.changes(linked, base)] in (
        ["d", "b", "d/a"],
        ["d", "d/a", "b"],
    )


def test_a_reused_group_name_does_not_link_different_files(snapshots):
    base = snapshots.extend("t", Snapshot(), [file("a", b"1", link_group="7")])
    later = snapshots.extend("t", base, [file("b", b"2", link_group="7")])
    assert len({entry.link_group for entry in snapshots.entries(later).values()}) == 2


def test_write_files_keeps_modes_and_directories(snapshots):
    base = snapshots.extend("t", Snapshot(), [file("run", mode=0o755), file("old"), file("d/x")])
    after = snapshots.write_files("t", base, {"run": b"new", "old/a": b"", "old": None})
    assert contents(snapshots, after) == {"run": b"new", "old/a": b"", "d/x": b"x"}
    assert [snapshots.entry(after, path).mode for path in ("run", "old", "old/a")] == [0o755, 0o755, 0o644]
    with pytest.raises(OutlastError, match="a directory has that name"):
        snapshots.write_files("t", base, {"d": b""})
    with pytest.raises(OutlastError, match="no file 'd'"):
        snapshots.read(base, "d")


def test_overlay_merges_directories_and_copies_nothing(snapshots, store):
    one, two = {"d/a": noise(100_000)}, {"d/b": noise(100_000, 1), "c": noise(10, 2)}
    under, over = (snapshots.write_files("t", Snapshot(), files) for files in (one, two))
    store.meter.clear()
    both = snapshots.overlay("t", under, over)
    assert store.meter["bytes_written"] < 1000
    assert (contents(Snapshots(store), both), both.files, both.bytes) == (one | two, 3, 200_010)
    assert snapshots.overlay("t", Snapshot(), over) == snapshots.overlay("t", over, Snapshot()) == over
    for path in ("d/a", "d"):
        with pytest.raises(OutlastError, match=f"'{path}'") as refusal:
            snapshots.overlay("t", under, snapshots.write_files("t", Snapshot(), {path: b""}))
        assert refusal.value.kind == "manifest_clash"


def test_objects_are_all_that_a_snapshot_needs(snapshots, store):
    snapshot = snapshots.write_files(
        "t", Snapshot(), {"pack": noise(300_000), "large": bytes(CHUNK_BYTES + 1)}
    )
    for step in range(20):
        snapshot = snapshots.write_files("t", snapshot, {str(step): b"x"})
    needed = snapshots.objects(snapshot)
    store.delete([found.key for found in store.list("") if found.key not in needed])
    assert len(contents(Snapshots(store), snapshot)) == 22
    snapshots.verify(snapshot)
    for key in needed:
        sound = store.get(key)
        for damage in (lambda k: store.delete([k]), lambda k, cut=sound[:-1]: store.put(k, cut)):
            damage(key)
            with pytest.raises(OutlastError, match=key):
                snapshots.verify(snapshot)
        store.put(key, sound)


def test_diff_shows_what_git_would(snapshots):
    text = b"".join(b"%d\n" % n for n in range(100_000))
    before = snapshots.write_files(
        "t", Snapshot(), {"d/text": text, "touched": b"x", "old": b"\0", "skip": b""}
    )
    edits = {"d/text": text.replace(b"\n5000\n", b"\nnew\n"), "touched": b"x", "old": None, "skip": None}
    after = snapshots.write_files("t", before, edits | {"huge": bytes(CHUNK_BYTES + 1)})
    diffs = snapshots.diff(before, after, skip=lambda path: path == "skip")
    assert [(d.path, d.change, d.binary, d.truncated) for d in diffs] == [
        ("d/text", "modified", False, False),
        ("huge", "added", True, True),
        ("old", "removed", True, False),
    ]
    assert diffs[0].patch.endswith(
        "@@ -4998,7 +4998,7 @@\n 4997\n 4998\n 4999\n-5000\n+new\n 5001\n 5002\n 5003\n"
    )
    assert len(diffs[1].patch) < 200
