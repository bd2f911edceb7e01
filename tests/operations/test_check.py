"""`check` passes a sound store, and names each object that is not."""

import os
from collections import Counter

import pytest

from outlast.client.maintenance import check
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.records import Incoming, StoredMessage
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.stores.keys import task_prefix


@pytest.fixture
async def tasks(client, big):
    origin = (await client.run("write", files=[big()])).id
    fork = (await client.wait(await client.fork(origin, 2, say="Go on."))).id
    return origin, fork


async def test_each_object_is_read_once_and_each_damaged_one_named(
    on_both_stores, client, tasks, monkeypatch
):
    store, reads = client.store, Counter()
    stored = {found.key: store.get(found.key) for found in store.list("") if found.key != "outlast.json"}
    get = store.get
    monkeypatch.setattr(store, "get", lambda key: reads.update([key]) or get(key))

    report = await check(client)
    assert (report.tasks, report.objects, report.problems) == (2, len(stored), [])
    assert {reads[key] for key in stored} == {1}

    for key, data in stored.items():
        middle = len(data) // 2
        store.put(key, data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
    problems = (await check(client)).problems
    assert len(problems) == len(stored)
    assert all(key in problem for key, problem in zip(sorted(stored), problems, strict=True))


async def test_whatever_a_task_needs_is_missed(client, tasks):
    store = client.store
    needed = ("content/", "/layers/", "/steps/", "/request")
    keys = [found.key for found in store.list("") if any(part in found.key for part in needed)]
    assert len(keys) > 10
    for key in keys:
        data = store.get(key)
        store.delete([key])
        [problem] = (await check(client)).problems
        assert f"{key} is missing" in problem
        store.put(key, data)

    origin, fork = tasks
    task_store = TaskStore(store, origin)
    store.put(task_store.step_key(1), store.get(task_store.step_key(2)))
    assert (await check(client)).problems == [
        f"The object {task_store.step_key(1)} holds another step's checkpoint"
    ]

    store.delete([found.key for found in store.list(task_store.prefix)])
    orphaned = f"The object {task_store.prefix}request is missing; {task_prefix(fork)} needs it"
    assert orphaned in (await check(client)).problems


async def test_a_layer_that_no_record_leads_to_needs_nothing(client, tasks):
    """A step that started early may write one, on top of a checkpoint that is then dropped."""
    task_store, snapshots = TaskStore(client.store, tasks[0]), Snapshots(client.store, embeds=True)
    dropped = snapshots.write_files(tasks[0], Snapshot(), {"a": b"1"})
    dropped, _ = snapshots.embed(dropped, task_store.step_key(1))
    orphan = snapshots.write_files(tasks[0], dropped, {"b": os.urandom(100_000)})
    assert (await check(client)).problems == []

    latest = task_store.latest()
    task_store.add_checkpoint(latest.but(step=latest.step + 1, home=orphan))
    [problem] = (await check(client)).problems
    assert f"{dropped.layer} is missing" in problem


async def test_a_store_in_use_has_no_problems(on_both_stores, deployment, client, big):
    tasks = [await client.start("write", files=[big()]) for _ in range(3)]
    while not all([(await client.status(task)).ended for task in tasks]):
        assert (await check(client)).problems == []
    assert (await check(client)).tasks == 3


async def test_an_unused_store_is_sound_and_stays_unused(deployment):
    report = await check(deployment.client)
    assert (report.tasks, report.objects, report.problems) == (0, 0, [])
    assert list(deployment.client.store.list("")) == []


async def test_the_files_of_a_sync_that_is_still_unread_are_checked(client, tasks):
    task, store = tasks[0], client.store
    files = Snapshots(store).write_files(task, Snapshot(), {"mine.txt": b"by hand"})
    message = StoredMessage(id="sync", text="", merge=(Incoming(base=Snapshot(), files=files),))
    MessageLog(TaskStore(store, task)).append(message)
    assert (await check(client)).problems == []

    store.delete([files.layer])
    [problem] = (await check(client)).problems
    assert f"{files.layer} is missing" in problem
