"""What gc removes and what it spares, beside real tasks."""

import asyncio
import os
import subprocess
import sys
import threading
import uuid
from datetime import timedelta
from pathlib import Path

import pytest
from google.protobuf.duration_pb2 import Duration
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest

from outlast import Client
from outlast.client.maintenance import check, collecting, gc
from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.manifests import Local, Manifest
from outlast.storage.checkpoints.records import now
from outlast.storage.checkpoints.uses import Use, Uses
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.stores.keys import task_prefix
from tests.support.waiting import until_async

AT_ONCE = timedelta(0)


async def collect(client, older_than=AT_ONCE):
    return (await gc(client, older_than, dry_run=False)).tasks


async def finished(client, prompt="hello", **options):
    return (await client.run(prompt, **options)).id


async def forked(client, task, step, **options):
    return (await client.wait(await client.fork(task, step, **options))).id


def keys(client, prefix=""):
    return [found.key for found in client.store.list(prefix)]


async def is_collected(call):
    with pytest.raises(OutlastError, match="`outlast gc` removed") as caught:
        await call
    return caught.value.kind == "collected"


@pytest.fixture
def a_year_later(monkeypatch):
    return lambda: monkeypatch.setattr(collecting, "now", lambda: now() + timedelta(days=365))


@pytest.fixture
def before_the_seal(monkeypatch):
    """Runs a coroutine between gc's judging a task and its sealing it."""

    def arrange(act):
        loop, seal, once = asyncio.get_running_loop(), Uses.seal, [act]

        def late(self, task, seen):
            if once:
                asyncio.run_coroutine_threadsafe(once.pop()(), loop).result()
            return seal(self, task, seen)

        monkeypatch.setattr(Uses, "seal", late)

    return arrange


async def test_ended_tasks_go_and_a_waiting_one_keeps_all_it_needs(
    on_both_stores, deployment, client, big, a_year_later
):
    common = big()
    waiting = await client.start("wait", files=[common])
    ended = sorted([await finished(client, files=[common]), await finished(client, files=[big()])])
    [approval] = await deployment.approvals(waiting)
    assert await collect(client, timedelta(hours=1)) == []

    a_year_later()
    before = {found.key: found.size for found in client.store.list("")}
    planned = await gc(client, timedelta(days=30), dry_run=True)
    assert keys(client) == list(before)
    assert await gc(client, timedelta(days=30), dry_run=False) == planned
    gone = before.keys() - keys(client)
    assert (planned.tasks, planned.objects) == (ended, len(gone))
    assert planned.bytes == sum(map(before.get, gone)) > 300_000
    assert len(keys(client, "content/")) == len([key for key in gone if key.startswith("content/")]) == 1
    assert all(key.startswith(task_prefix(waiting)) for key in keys(client, "tasks/"))

    await deployment.destroy_sandboxes()
    await client.approve(waiting, approval.id)
    assert (await client.wait(waiting)).state == "completed"
    assert "300000" in (await deployment.results(waiting))[-1].text
    assert (await check(client)).problems == []
    assert await collect(client) == [waiting]
    assert keys(client, "tasks/") + keys(client, "content/") + keys(client, "locks/") == []


async def test_a_collected_task_says_so(deployment, client, tmp_path):
    task = await finished(client)
    assert await collect(client) == [task]
    calls = [client.status(task), client.log(task), client.resume(task), client.fork(task, 0)]
    for call in [*calls, client.files(task, tmp_path), client.diff(task), client.say(task, "Hello?")]:
        assert await is_collected(call)

    # Started again by a service that speaks only to Temporal.
    requests, queue = deployment.model.request_count, client.settings.task_queue
    server = await client.temporal()
    handle = await server.start_workflow("AgentTask", {"prompt": "hello"}, id=task, task_queue=queue)
    with pytest.raises(Exception, match="Workflow execution failed") as caught:
        await handle.result()
    assert (caught.value.cause.type, deployment.model.request_count) == ("collected", requests)
    await collect(client)
    assert keys(client, "tasks/") == []


async def test_a_failed_task_that_was_collected_says_so(client):
    task = await finished(client, "fail")
    assert await collect(client) == [task]
    assert await is_collected(client.status(task))


async def test_origins_stay_while_a_fork_at_any_depth_lives(on_both_stores, deployment, client, big):
    first = await client.start("wait", files=[big()])
    await deployment.approvals(first)
    second = await client.fork(first, 2)
    await deployment.approvals(second)
    third = await client.fork(second, 1)
    [approval] = await deployment.approvals(third)
    for task in (first, second):
        await client.cancel(task)
        await client.wait(task)

    assert await collect(client) == []
    await client.approve(third, approval.id)
    await client.wait(third)
    assert "300000" in (await deployment.results(third))[-1].text
    assert (await gc(client, AT_ONCE, dry_run=True)).tasks == sorted([first, second, third])
    assert await collect(client) == sorted([first, second, third])


async def test_a_resume_that_comes_before_the_seal_wins(on_both_stores, client, before_the_seal):
    task = await finished(client)
    before_the_seal(lambda: client.resume(task, "Once more."))
    assert await collect(client) == []
    assert (await client.wait(task)).state == "completed"
    assert [entry.kind for entry in await client.log(task)].count("model") == 2
    assert await collect(client) == [task]


async def test_a_fork_that_comes_before_the_seal_saves_all_its_origins(client, big, before_the_seal):
    file, forks = big(), []
    first = await finished(client, files=[file])
    second = await forked(client, first, 1, say="Go on.")

    async def fork():
        forks.append(await forked(client, second, 0))

    before_the_seal(fork)
    assert await collect(client) == []
    assert await client.read_file(forks[0], "big") == file.read_bytes()


async def test_a_resume_or_fork_that_comes_after_the_seal_is_refused(client, monkeypatch):
    task, loop, delete = await finished(client), asyncio.get_running_loop(), collecting._delete

    def refuse_then_delete(*arguments):
        for call in (client.resume(task, "Once more."), client.fork(task, 0)):
            assert asyncio.run_coroutine_threadsafe(is_collected(call), loop).result()
        delete(*arguments)

    monkeypatch.setattr(collecting, "_delete", refuse_then_delete)
    assert await collect(client) == [task]
    assert keys(client, "tasks/") == []


def test_of_a_use_and_a_seal_at_once_exactly_one_wins(on_both_stores, deployment):
    for round in range(10):
        uses, start, won = Uses(deployment.client.store, task_prefix(str(round))), threading.Barrier(2), []

        def use(uses=uses, start=start, won=won):
            start.wait()
            try:
                uses.add(Use(kind="start"))
                won.append("use")
            except OutlastError:
                pass

        user = threading.Thread(target=use)
        user.start()
        start.wait()
        won += ["seal"] * bool(uses.seal("task", {}))
        user.join()
        assert len(won) == 1


async def test_tasks_of_other_namespaces_and_queues_are_spared(deployment, coder, a_year_later):
    here = deployment.client
    async with deployment.serving(coder):
        elsewhere = await here.start("wait")
        await deployment.approvals(elsewhere)
        resumed, ended = await finished(here), await finished(here)
    await here.resume(resumed, "No worker is there to hear this.")
    queued = await here.start("hello")
    deployment.configure(task_queue="another")
    assert (await gc(deployment.client, AT_ONCE, dry_run=True)).tasks == [ended]

    namespace, month = f"other-{uuid.uuid4().hex[:8]}", Duration(seconds=30 * 86400)
    request = RegisterNamespaceRequest(namespace=namespace, workflow_execution_retention_period=month)
    await (await here.temporal()).workflow_service.register_namespace(request)
    deployment.setenv(TEMPORAL_NAMESPACE=namespace)
    there = await deployment.client.temporal()

    async def started_with_the_same_id():
        try:
            return await there.start_workflow("AgentTask", id=elsewhere, task_queue="nobody")
        except Exception as error:
            assert "not found" in str(error)

    await (await until_async(started_with_the_same_id, every=0.2)).terminate()
    assert await collect(deployment.client) == []
    a_year_later()
    assert await collect(deployment.client) == [ended]
    for task in (elsewhere, resumed, queued):
        await (await here.temporal()).get_workflow_handle(task).terminate()


async def test_a_terminated_task_is_collected(deployment, client):
    task = await client.start("wait")
    await deployment.approvals(task)
    await (await deployment.handle(task)).terminate()
    assert await collect(client) == [task]


async def test_an_upload_is_spared_until_it_is_abandoned(on_both_stores, deployment, big, a_year_later):
    client = deployment.client
    snapshot = client.snapshots.write_files("upload", Snapshot(), {"big": big().read_bytes()})
    assert (await gc(client, AT_ONCE, dry_run=False)).objects == 0
    client.snapshots.verify(snapshot)
    a_year_later()
    assert (await gc(client, AT_ONCE, dry_run=False)).bytes > 300_000
    assert keys(client, "tasks/") + keys(client, "content/") == []


async def test_mounted_attachments_stay_for_a_fork_and_go_with_it(deployment, s3_url, coder, tmp_path):
    deployment.configure(store=s3_url)
    (tmp_path / "empty").mkdir()
    (tmp_path / "odd\\name\t.txt").write_text("attached")
    client = deployment.client
    async with deployment.serving(coder):
        task = await finished(client, manifest=Manifest({"in": Local(tmp_path, mount=True)}))
    attached = keys(client, task_prefix(task) + "attachments/")
    fork = await client.fork(task, 0)

    assert await collect(client) == []
    assert keys(client, task_prefix(task) + "attachments/") == attached != []
    async with deployment.serving(coder):
        await client.wait(fork)
    assert (await check(client)).problems == []
    assert await collect(client) == sorted([task, fork])
    assert keys(client, "tasks/") == []


@pytest.mark.slow
async def test_tasks_run_whole_beside_a_collector_that_never_rests(on_both_stores, deployment, client, big):
    file, collected = big(), []

    async def one_after_another():
        for _ in range(2):
            task = await client.start("wait", files=[file])
            [approval] = await deployment.approvals(task)
            await asyncio.to_thread(Snapshots(client.store).verify, await client._workspace(task, None))
            await client.approve(task, approval.id)
            assert (await (await deployment.handle(task)).result())["state"] == "completed"

    work = asyncio.gather(one_after_another(), one_after_another())
    while not work.done():
        collected += await collect(client)
    await work
    assert len(set(collected + await collect(client))) == 4
    assert keys(client, "content/") == []


async def test_gc_killed_at_any_write_misleads_nobody_and_the_next_one_finishes(client, big, tmp_path):
    origin = await finished(client, files=[big()])
    fork = await forked(client, origin, 0)
    truth = {task: (await client.status(task), await client.log(task)) for task in (origin, fork)}
    copies = tmp_path / "copies"
    command = [sys.executable, Path(__file__).with_name("dying_gc.py"), client.store.url, copies]
    await asyncio.to_thread(subprocess.run, command, check=True)

    assert len(os.listdir(copies)) > 15
    for copy in copies.iterdir():
        after = Client(Settings(store=str(copy)))
        for task, (status, log) in truth.items():
            for read, right in ((after.status, status), (after.log, log)):
                try:
                    assert await read(task) == right
                except OutlastError as error:
                    assert error.kind == "collected"
        assert (await check(after)).problems == []
        await collect(after)
        assert keys(after, "tasks/") + keys(after, "content/") == []


async def test_a_negative_age_is_refused(deployment):
    with pytest.raises(OutlastError, match="negative"):
        await collect(deployment.client, timedelta(days=-1))
