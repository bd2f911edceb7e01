"""Finding tasks: all of them, by any word, and within a server's limit on visibility calls."""

import asyncio
import time
from datetime import timedelta

from outlast import Agent, Client
from outlast.client.listing.rate_limit import RateLimit, SharedRefresh
from outlast.client.maintenance import gc
from outlast.core.contracts import TASK_WORKFLOW
from outlast.testing import call, say
from tests.support.servers import Temporal
from tests.support.waiting import until_async
from tests.web.support import shipper


async def listed(client, count, **filters):
    async def all_there():
        tasks = await client.list(**filters)
        return len(tasks) == count and [{task.id: task for task in tasks}]

    return (await until_async(all_there))[0]


async def test_whole_prompts_are_searched_and_ended_tasks_are_listed_until_gc(deployment):
    deployment.script(say("Done."))
    await deployment.serve(Agent("talker", sandbox_tools=False))
    client = deployment.client
    long = (await client.run("Filler. " * 500 + "Mend the STRASSE parser.")).id
    short = (await client.run("Mend the roof.")).id

    assert list(await listed(client, 2, state="completed")) == [short, long]
    assert [task.id for task in await client.list(search="parser straße mend")] == [long]
    assert [task.id for task in await client.list(search=f"talker {short}")] == [short]
    assert await client.list(search="parser roof") == await client.list(agent="nobody") == []

    await client.resume(short, "More.")
    ended, temporal = await client.wait(short), await client.temporal()

    async def all_runs_are_indexed():
        query = f"TaskQueue='{client.settings.task_queue}' AND ExecutionStatus='Completed'"
        return (await temporal.count_workflows(query)).count == 3

    await until_async(all_runs_are_indexed)
    assert (await listed(client, 2, state="completed"))[short].agent == ended.agent == "talker"

    assert (await gc(client, timedelta(0), dry_run=False)).tasks == sorted([long, short])
    assert await client.list() == await Client().list() == []


async def test_a_task_that_only_the_store_has_is_listed(deployment, tmp_path):
    deployment.script(say("Done."))
    async with deployment.serving(Agent("talker", sandbox_tools=False)):
        task = (await deployment.client.run("An old job.", labels={"team": "web"})).id
    await listed(deployment.client, 1)

    with Temporal(tmp_path) as empty:
        deployment.setenv(**empty.env)
        [found] = await deployment.client.list(search="old", labels={"team": "web"})
        deployment.configure(task_queue="another")
        assert await deployment.client.list() == []
    assert (found.id, found.state, found.agent, found.title) == (task, "completed", "talker", "An old job.")
    assert found.started_at < found.ended_at


async def test_an_odd_task_leaves_the_list_and_the_inbox_whole(deployment):
    agent, _ = shipper()
    deployment.script([call("deploy", target="x" * 5000), "Done."])
    client = deployment.client
    async with deployment.serving(agent):
        task = await client.start("Ship.")
        [approval] = await deployment.approvals(task)

    cut = approval.model_dump(mode="json") | {"task": None, "truncated": True, "arguments": {}}
    memos = {
        "é" * 112: {"status": {"id": "", "state": "waiting", "approvals": [cut]}},
        f"{task}-call": {"status": {"id": "", "state": "waiting", "approvals": [cut | {"call": "what"}]}},
        f"{task}-memo": {"status": [1, 2], "title": {"a": None}},
        f"{task}-labels": {"labels": {"a": [1]}, "parent": 7},
    }
    temporal, queue = await client.temporal(), client.settings.task_queue
    for id, memo in memos.items():
        odd = await temporal.start_workflow(
            TASK_WORKFLOW, {"prompt": "Odd"}, id=id, task_queue=queue, memo=memo
        )
        deployment.cleanup.push_async_callback(odd.terminate)

    async def all_that_ask():
        inbox = {asked.task: asked for asked in await client.approvals()}
        return task in inbox and inbox

    await listed(client, 5)
    inbox = await until_async(all_that_ask)
    assert (inbox[task].title, inbox[task].arguments["target"]) == ("Ship.", "x" * 5000)
    assert inbox["é" * 112].truncated and inbox[f"{task}-call"].truncated
    assert [found.id for found in await client.list(search="ship")] == [task]


async def test_callers_share_a_refresh_and_calls_keep_to_the_rate():
    rate, calls = RateLimit(2), []

    async def refresh():
        await rate.wait()
        calls.append(time.monotonic())

    shared, asked = SharedRefresh(refresh), time.monotonic()
    await asyncio.gather(*(shared.ensure() for _ in range(50)))
    assert len(calls) == 1
    for _ in range(2):
        await shared.ensure()
    assert calls[2] - asked >= 1
    await shared.ensure(max_age_s=60)
    assert len(calls) == 3


async def test_a_caller_that_allows_an_old_answer_does_not_wait_for_a_slow_refresh():
    may_end = asyncio.Event()
    shared = SharedRefresh(may_end.wait)
    may_end.set()
    await shared.ensure(max_age_s=1e-9)
    may_end.clear()
    fresh = asyncio.create_task(shared.ensure())
    await shared.ensure(max_age_s=1e-9)
    assert not fresh.done()
    may_end.set()
    await fresh
