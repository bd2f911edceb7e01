"""Tasks as children of a user's workflow, on a worker that has no plugin."""

import asyncio
import json
import uuid

import pytest
from temporalio.client import Client as Temporal
from temporalio.client import WorkflowFailureError
from temporalio.worker import Worker

from outlast import OutlastPlugin
from outlast.batch import BatchTask, run_batch
from outlast.testing import call, error
from tests.support.waiting import until_async
from tests.teams import flows
from tests.teams.support import by_prompt, member, write
from tests.teams.test_inputs import CUSTOMER, customer_attribute, whose


@pytest.fixture
async def start(deployment, temporal):
    """Starts one of the user's workflows."""
    theirs, queue = await Temporal.connect(temporal.address), uuid.uuid4().hex

    async def start(flow, *arguments, **options):
        return await theirs.start_workflow(
            flow.run, args=arguments, id=uuid.uuid4().hex, task_queue=queue, **options
        )

    workflows = [flows.Typed, flows.Plain, flows.Impatient, flows.FanOut]
    async with Worker(theirs, task_queue=queue, workflows=workflows):
        yield start


@pytest.fixture
def options(deployment):
    return {"id": uuid.uuid4().hex, "task_queue": deployment.client.settings.task_queue}


async def failure_of(handle):
    with pytest.raises(WorkflowFailureError) as failed:
        await handle.result()
    return failed.value.cause


async def approval_of(deployment, task):
    await until_async(lambda: deployment.model.request_count)
    return await deployment.approvals(task)


@pytest.mark.acceptance
async def test_a_large_typed_result_arrives_whole_or_says_that_it_cannot(deployment, start, options):
    deployment.script(
        lambda request: json.dumps(
            {"day": "2030-01-02", "text": "é" * int(request.prompt)}, ensure_ascii=False
        )
    )
    await deployment.serve(member(output=flows.Report))

    for size in (3, 200_000):
        assert await (await start(flows.Typed, str(size), options["task_queue"])).result() == [2030, size]
    too_large = await failure_of(await start(flows.Typed, "800000", options["task_queue"]))

    assert too_large.type == "result_too_large"
    task = too_large.message.split()[4]
    assert len((await deployment.client.status(task)).result["text"]) == 800_000


async def test_a_failure_carries_its_status(deployment, start, options):
    deployment.script([write("half", "done"), error(401, "The key is wrong")])
    await deployment.serve(member())

    status = await (await start(flows.Plain, "Work.", options)).result()

    assert (status["state"], status["usage"]["turns"]) == ("failed", 1)
    assert "The key is wrong" in status["error"]["message"]
    assert status["workspace"] == {"task": options["id"], "step": 2}


async def test_bad_calls_fail_the_workflow_with_their_cause(deployment, start, options):
    deployment.script("Plain text.")
    await deployment.serve(member())

    misspelt = await failure_of(await start(flows.Plain, "Work.", options | {"lables": {}}))
    empty = await failure_of(await start(flows.Plain, "", options | {"workspace": []}))
    untyped = await failure_of(await start(flows.Typed, "Work.", options["task_queue"]))

    assert [each.type for each in (misspelt, empty, untyped)] == ["bad_input", "bad_input", "bad_output"]
    assert "lables" in misspelt.message


async def test_the_callers_context_memo_and_attributes_reach_the_task(deployment, start, options):
    deployment.script(by_prompt(ask=[call("whose")]))
    await deployment.serve(member(tools=[whose]))
    attributes = await customer_attribute(await deployment.client.temporal(), "acme")
    given = options | {"context": {"customer": "acme"}, "memo": {"order": 7}}

    assert await (await start(flows.Plain, "ask", given, search_attributes=attributes)).result() == "acme"

    described = await (await deployment.handle(options["id"])).describe()
    assert ((await described.memo())["order"], described.typed_search_attributes[CUSTOMER]) == (7, "acme")


@pytest.mark.parametrize("how", ["cancel", "terminate", "give up", "cancel the task"])
async def test_a_task_ends_in_good_order_with_its_caller(deployment, start, options, how):
    deployment.script([call("ship")])
    await deployment.serve(member())
    handle = await start(flows.Impatient if how == "give up" else flows.Plain, "Work.", options)
    await approval_of(deployment, options["id"])

    if how == "give up":
        await handle.signal(flows.Impatient.late)
        assert await handle.result() is True
    elif how == "cancel the task":
        await deployment.client.cancel(options["id"])
        assert (await handle.result())["state"] == "cancelled"
    else:
        await getattr(handle, how)()
        assert type(await failure_of(handle)).__name__ in ("CancelledError", "TerminatedError")

    status = await deployment.client.wait(options["id"])
    assert (status.state, status.error) == ("cancelled", None)


@pytest.mark.acceptance
@pytest.mark.parametrize("crowd", ["fan-out", "batch"])
async def test_a_crowd_does_not_starve_a_task_that_comes_after_it(deployment, temporal, start, crowd):
    model, client, count = deployment.script("Done."), deployment.client, 30
    queue = client.settings.task_queue
    theirs = await Temporal.connect(temporal.address, plugins=[OutlastPlugin(member())])
    if crowd == "fan-out":
        await start(flows.FanOut, count, queue)
    else:
        tasks = [BatchTask(id=f"{queue}-{line}", line=line, prompt="background") for line in range(count)]
        batch = asyncio.create_task(run_batch(client, tasks, concurrency=count))
        deployment.cleanup.callback(batch.cancel)

    async def all_are_queued():
        return (await theirs.count_workflows(f"TaskQueue='{queue}'")).count == count

    await until_async(all_are_queued, 60, every=0.2)
    task = await client.start("urgent")

    async with Worker(theirs, task_queue=queue, max_concurrent_activities=2):
        await client.wait(task)
        await until_async(lambda: model.request_count > count, 120)

    assert [request.prompt for request in model.requests].index("urgent") < count / 2
