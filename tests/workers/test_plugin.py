"""Outlast inside a user's own worker, with their client and codec."""

import asyncio
import json
import sys
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import pytest
from temporalio import activity, workflow
from temporalio.client import Client as Temporal
from temporalio.converter import DataConverter
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from outlast import Agent, Client, OutlastError, OutlastPlugin, run_task, tool
    from outlast.temporal.converter import with_pydantic
    from outlast.testing import call, error
    from tests.cli.support import read_json, refusal
    from tests.docs.pages import blocks
    from tests.docs.test_snippets import run
    from tests.support.waiting import until_async
    from tests.workers.codec import encrypting

SECRET = "swordfish"


@dataclass
class Order:
    item: str


@activity.defn
async def todays_order() -> Order:
    """It has no argument, and its first error is one that Outlast's own activities would not retry."""
    if activity.info().attempt == 1:
        raise OutlastError("not_yet", "Ask again")
    return Order("tea")


@workflow.defn
class Shop:
    @workflow.run
    async def run(self) -> str:
        order = await workflow.execute_activity(todays_order, start_to_close_timeout=timedelta(seconds=30))
        return (await run_task(f"Brew {order.item}")).status.result


@activity.defn
async def repeat(order: Order, extra: Any) -> list[Any]:
    return [order.item, extra]


@workflow.defn
class Echo:
    @workflow.run
    async def run(self, order: Order, extra: Any) -> list[Any]:
        timeout = timedelta(seconds=30)
        return await workflow.execute_activity(repeat, args=[order, extra], start_to_close_timeout=timeout)


async def test_the_users_own_payloads_arrive_as_they_would_without_the_plugin(deployment, temporal):
    deployment.script([])
    queue = deployment.client.settings.task_queue
    theirs = await Temporal.connect(temporal.address, plugins=[OutlastPlugin()])
    cut, deep = "cut \ud83d", json.loads("[" * 300 + "]" * 300)

    async with Worker(theirs, task_queue=queue, workflows=[Echo], activities=[repeat]):
        for client in (theirs, await Temporal.connect(temporal.address)):
            for item, extra in [(cut, {cut: [cut]}), ("tea", deep)]:
                options = {"id": uuid.uuid4().hex, "task_queue": queue}
                echoed = await client.execute_workflow(Echo.run, args=[Order(item), extra], **options)
                assert echoed == [item, extra]


@pytest.mark.usefixtures("patient_questions")
async def test_the_users_workflows_and_activities_run_beside_ours(deployment, temporal):
    deployment.script(lambda request: f"Done: {request.prompt}")
    queue = deployment.client.settings.task_queue
    theirs = await Temporal.connect(temporal.address, plugins=[OutlastPlugin(task_queue=queue)])
    plain = await Temporal.connect(temporal.address)

    async with (
        Worker(theirs, task_queue=queue, workflows=[Shop], activities=[todays_order]),
        Worker(theirs, task_queue=f"{queue}-other", workflows=[Shop]) as other,
    ):
        assert (
            await theirs.execute_workflow(Shop.run, id=uuid.uuid4().hex, task_queue=queue) == "Done: Brew tea"
        )
        client = Client(temporal=plain, store=deployment.client.store, task_queue=queue)
        assert (await client.run("Rest")).result == "Done: Rest"
        assert [agent.name for agent in await client.agents()] == ["general"]

    assert other.config(active_config=True)["workflows"] == [Shop]
    assert plain.data_converter is DataConverter.default
    assert not await client.has_worker()


async def test_a_worker_that_cannot_work_says_why(deployment, temporal):
    deployment.script([])
    queue, plugin = deployment.client.settings.task_queue, OutlastPlugin(Agent("a", sandbox="podman"))
    with pytest.raises(OutlastError, match="give the plugin to `Client"):
        Worker(await Temporal.connect(temporal.address), task_queue=queue, plugins=[plugin])

    with pytest.raises(OutlastError, match="No sandbox provider"):
        async with Worker(await Temporal.connect(temporal.address, plugins=[plugin]), task_queue=queue):
            await asyncio.Future()


async def test_a_codec_hides_all_that_history_holds(deployment, temporal):
    deploy = tool(lambda target: "shipped", name="deploy", needs_approval=True)
    second = Agent("second", tools=[deploy], sandbox_tools=False)
    first = Agent("first", handoffs=[second], sandbox_tools=False)
    outage = error(503, f"{SECRET} is busy")
    script = [outage, call("deploy", target=SECRET), lambda request: " ".join(request.user_texts)]
    deployment.script(script)
    deployment.converter, queue = with_pydantic(encrypting), deployment.client.settings.task_queue
    plugin = OutlastPlugin(first)
    theirs = await Temporal.connect(temporal.address, data_converter=encrypting, plugins=[plugin])
    plain = await Temporal.connect(temporal.address, data_converter=encrypting)
    client = Client(temporal=plain)

    async def status_with(field):
        async def met():
            return getattr(status := await client.status(task), field) and status

        return await until_async(met, every=0.05)

    async with Worker(theirs, task_queue=queue):
        task = await client.start(f"Ship {SECRET}", labels={"team": SECRET})
        assert f"{SECRET} is busy" in (await status_with("retrying")).retrying.why
        script[0] = call("handoff", agent="second", note=SECRET)
        [approval] = (await status_with("approvals")).approvals
        assert (await plain.get_workflow_handle(task).query("status"))["approvals"][0]["id"] == approval.id

        assert "set OUTLAST_CODEC" in await refusal("status", task)
        deployment.configure(codec="tests.workers.codec:encrypting")
        [listed] = await until_async(lambda: read_json("approvals"))
        assert listed["arguments"] == {"target": SECRET}

        await client.say(task, f"Mind the {SECRET}")
        assert (await client.approve(task, approval.id, reason=SECRET)).approved
        assert f"Mind the {SECRET}" in (await client.wait(task)).result

        await client.resume(task, f"More {SECRET}")  # The script has no more turns.
        assert "one more was asked for" in (await client.wait(task)).error.message
        fork = await client.fork(task, 4)
        await client.wait(fork)

    assert [each.title for each in await client.list(labels={"team": SECRET})][-1] == f"Ship {SECRET}"
    runs = [each async for each in plain.list_workflows(f"TaskQueue='{queue}'")]
    assert len(runs) >= 4
    for each in runs:
        history = await plain.get_workflow_handle(each.id, run_id=each.run_id).fetch_history()
        raw = b"".join(event.SerializeToString() for event in history.events)
        assert SECRET.encode() not in raw and b"one more was asked" not in raw


@pytest.mark.acceptance
async def test_the_guides_program(deployment, tmp_path):
    deployment.script(lambda request: request.prompt.upper())
    [source] = blocks("docs/guides/workflows.md", "python", "Inside your own worker")
    (tmp_path / "main.py").write_text(source)

    output = await run(sys.executable, "main.py", cwd=tmp_path)

    assert output == "FIND THE CAUSE OF THIS BUG: LOGIN HANGS\nWRITE THE RELEASE NOTES\n"
