"""Requests, bytes and memory."""

import hashlib
import random
import tracemalloc

import pytest

from outlast.storage.snapshots import Change, Snapshot, Snapshots
from outlast.storage.snapshots.changes import CHUNK_BYTES
from tests.snapshots.trees import contents, file, noise


def repository(files, size, mtime_ns=0):
    return [file(f"package{n % 70}/module{n}.py", noise(size, n), mtime_ns=mtime_ns) for n in range(files)]


def test_a_repository_takes_few_requests_and_is_stored_once(snapshots, store):
    tree = repository(6600, 6500)
    snapshot = snapshots.extend("first", Snapshot(), tree)
    assert store.meter.requests < 50
    store.meter.clear()
    assert contents(Snapshots(store), snapshot) == {change.path: change.content[0] for change in tree}
    assert store.meter.requests < 25

    store.meter.clear()
    random.Random(0).shuffle(tree)
    Snapshots(store).extend("second", Snapshot(), [change._replace(mtime_ns=5) for change in tree])
    assert store.meter["bytes_written"] < 100_000

    store.meter.clear()
    Snapshots(store).extend("third", Snapshot(), [*tree, file("a-new-first-file", noise(500_000))])
    assert store.meter["bytes_written"] < snapshot.bytes / 3


def test_an_edit_is_one_small_write_and_a_restore_stays_short(snapshots, store):
    tree = repository(5000, 100)
    snapshot = snapshots.extend("t", Snapshot(), tree)
    wanted = {change.path: change.content[0] for change in tree}
    written = []
    for step in range(1000):
        path = tree[step].path
        wanted[path] = noise(1000, -step)
        store.meter.clear()
        snapshot = snapshots.write_files("t", snapshot, {path: wanted[path]})
        assert store.meter.requests == 1
        written.append(store.meter["bytes_written"])
    assert sum(size > 32_000 for size in written) <= 3
    assert sum(written) < 1000 * 5000
    assert len(snapshot.model_dump_json()) < 300
    store.meter.clear()
    assert contents(Snapshots(store), snapshot) == wanted
    assert store.meter.requests <= 36


@pytest.mark.slow
def test_growth_is_linear_over_ten_thousand_steps(snapshots, store):
    snapshot, written = snapshots.extend("t", Snapshot(), repository(5000, 100)), []
    for step in range(10_000):
        if step % 2000 == 0:
            written.append(-store.meter["bytes_written"])
        snapshot = snapshots.write_files("t", snapshot, {f"out/{step}": noise(1000, step)})
        if step % 2000 == 1999:
            written[-1] += store.meter["bytes_written"]
    assert max(written) < 2.5 * min(written)
    assert written[-1] < 2 * written[0]
    assert len(snapshots.objects(snapshot)) < 60


@pytest.mark.parametrize("chunks", [40, pytest.param(256, marks=pytest.mark.slow)])
def test_a_large_file_takes_bounded_memory_and_an_edit_one_chunk(snapshots, store, chunks):
    body, hashes = noise(CHUNK_BYTES - 1), []

    def content():
        for number in range(chunks):
            chunk = bytes([number]) + body
            hashes.append(hashlib.sha256(chunk).hexdigest())
            yield chunk

    large = Change("large", "file", 0o644, size=chunks * CHUNK_BYTES)
    tracemalloc.start()
    try:
        snapshot = snapshots.extend("t", Snapshot(), [large._replace(content=content())])
        assert [hashlib.sha256(chunk).hexdigest() for chunk in snapshots.read(snapshot, "large")] == hashes
        assert tracemalloc.get_traced_memory()[1] < 128 * 2**20
    finally:
        tracemalloc.stop()
    store.meter.clear()
    snapshots.extend("t", snapshot, [large._replace(content=[hashes[0], body + b"!", *hashes[2:]])])
    assert store.meter["bytes_written"] < CHUNK_BYTES + 32_000


@pytest.mark.parametrize(("start", "steps"), [(0, 2000), (2 * CHUNK_BYTES - 50_000, 100)])
def test_appending_to_a_log_stores_in_proportion_to_what_was_appended(snapshots, store, start, steps):
    log = noise(start)
    snapshot = snapshots.write_files("t", Snapshot(), {"log": log})
    store.meter.clear()
    for step in range(steps):
        log += noise(1000, step)
        snapshot = snapshots.write_files("t", snapshot, {"log": log})
    # A chunk is stored once more when it is full.
    assert store.meter["bytes_written"] < 7 * steps * 1000 + bool(start) * CHUNK_BYTES
    store.meter.clear()
    assert contents(Snapshots(store), snapshot) == {"log": log}
    assert store.meter.requests < 45


@pytest.mark.parametrize("start", [40_000, 300_000, CHUNK_BYTES - 3000, CHUNK_BYTES + 40_000])
def test_a_file_that_has_grown_is_a_file_like_any_other(snapshots, store, start):
    log, grown = noise(start), Snapshot()
    for step in range(6):
        log += noise(1000, step)
        grown = snapshots.write_files("t", grown, {"log": log})
    assert len(snapshots.entry(grown, "log").pieces) > 2
    assert snapshots.changed_paths(grown, snapshots.write_files("other", Snapshot(), {"log": log})) == []

    for edited in (b"!" + log[1:], log[:-1] + b"!", log[:-1500] + b"!" + log[-1499:] + b"more", log[:-1500]):
        snapshot = snapshots.write_files("t", grown, {"log": edited})
        assert contents(Snapshots(store), snapshot) == {"log": edited}
        assert snapshots.changed_paths(grown, snapshot) == ["log"]
    if len(log) > CHUNK_BYTES:
        hashes = [hashlib.sha256(chunk).hexdigest() for chunk in (log[:CHUNK_BYTES], log[CHUNK_BYTES:])]
        copied = snapshots.extend("t", grown, [Change("copy", "file", 0o644, size=len(log), content=hashes)])
        assert contents(Snapshots(store), copied) == {"log": log, "copy": log}
