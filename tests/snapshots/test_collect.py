"""Collecting shared objects beside writers, and writers that die."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast.core.errors import Outage, OutlastError
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.snapshots import collect as protocol
from outlast.storage.snapshots.collect import collect
from outlast.storage.stores import open_store
from outlast.storage.stores.keys import task_prefix
from tests.snapshots.trees import contents, noise
from tests.support.metering import metered
from tests.support.waiting import until

FILES = {"a": noise(300_000)}


def write(store, task, files=FILES):
    return Snapshots(store).write_files(task, Snapshot(), files)


def remove(store, task):
    store.delete([found.key for found in store.list(task_prefix(task))])


@pytest.fixture
def garbage(store):
    write(store, "ended")
    remove(store, "ended")


def test_content_goes_with_the_last_task_that_claims_it(store):
    write(store, "one")
    snapshot = write(store, "two")
    remove(store, "one")
    assert collect(store) == []
    [doomed] = collect(store, dry_run=True, without=[task_prefix("two")])
    assert contents(Snapshots(store), snapshot) == FILES
    remove(store, "two")
    assert collect(store) == [doomed]
    assert list(store.list("")) == []


def test_a_claim_made_just_before_the_lock_is_honoured(store, garbage, monkeypatch):
    create, written = store.create, []

    def write_then_lock(key, data):
        written.append(write(open_store(store.url), "late"))
        create(key, data)

    monkeypatch.setattr(store, "create", write_then_lock)
    assert collect(store) == []
    assert contents(Snapshots(store), written[0]) == FILES


def test_a_writer_that_comes_during_the_sweep_waits_and_stores_afresh(store, garbage, monkeypatch):
    delete, other, writes = store.delete, metered(open_store(store.url)), []

    def write_then_delete(keys):
        if not writes:
            writes.append(pool.submit(write, other, "late"))
            until(lambda: other.meter["list"] > 1 or writes[0].done())
        delete(keys)

    monkeypatch.setattr(store, "delete", write_then_delete)
    with ThreadPoolExecutor(1) as pool:
        assert len(collect(store)) == 1
    assert contents(Snapshots(store), writes[0].result()) == FILES


def test_a_dead_collector_holds_writers_up_only_until_its_lock_expires(store, monkeypatch):
    store.put(protocol.LOCKS + "dead", b"")
    monkeypatch.setattr(protocol, "WAIT_SECONDS", 0)
    with pytest.raises(Outage, match="being collected"):
        write(store, "t")
    assert write(store, "t", {"small": b"x"}).files == 1
    monkeypatch.setattr(protocol, "LOCK_SECONDS", -1)
    assert write(store, "t").files == 1


def test_a_collector_that_is_out_of_time_deletes_nothing(store, garbage, monkeypatch):
    monkeypatch.setattr(protocol, "SWEEP_SECONDS", 0)
    with pytest.raises(Outage, match="out of time"):
        collect(store)
    assert [found.key.partition("/")[0] for found in store.list("")] == ["content"]


def test_a_damaged_claim_stops_the_collector(store):
    snapshot = write(store, "t")
    [found] = store.list(task_prefix("t") + protocol.CLAIMS)
    store.put(found.key, b"")
    with pytest.raises(OutlastError, match=found.key):
        collect(store)
    Snapshots(store).verify(snapshot)


def test_writers_beside_a_busy_collector_lose_nothing(store):
    done = threading.Event()

    def keep_collecting():
        deleted = 0
        while not done.wait(0.005):
            deleted += len(collect(store))
        return deleted + len(collect(store))

    def keep_writing(writer):
        for number in range(15):
            task, files = f"{writer}-{number}", {"a": noise(300_000, number % 4)}
            assert contents(Snapshots(store), write(store, task, files)) == files
            remove(store, task)

    with ThreadPoolExecutor(4) as pool:
        collector = pool.submit(keep_collecting)
        try:
            list(pool.map(keep_writing, range(3)))
        finally:
            done.set()
    assert collector.result() >= 4


WRITER = """
import sys
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.stores import open_store
Snapshots(open_store(sys.argv[1])).write_files("t", Snapshot(), {"a": sys.stdin.buffer.read()})
"""


@pytest.mark.parametrize(
    ("point", "left"),
    [
        ("before_write", []),
        ("pack_written", ["content", "claims"]),
        ("written", ["content", "claims", "layers"]),
    ],
)
def test_a_killed_writer_leaves_no_name_without_its_data(store, point, left):
    environment = os.environ | {"OUTLAST_FAULT": f"snapshot.{point}"}
    killed = subprocess.run([sys.executable, "-c", WRITER, store.url], input=FILES["a"], env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert [found.key.split("/")[-2] for found in store.list("")] == left
    assert contents(Snapshots(store), write(store, "t")) == FILES
