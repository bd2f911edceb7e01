"""What is tried again, how often, and how soon."""

import asyncio
from collections import Counter
from datetime import timedelta

import pytest

from outlast import Agent, Outage, ToolContext, tool
from outlast.engine.in_flight import MAX_OUTAGES, MAX_STARTS
from outlast.sandboxes.providers.local import LocalProvider
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call
from tests.support.waiting import until_async


def results(request):
    return "|".join(request.results)


@pytest.mark.acceptance
async def test_an_idempotent_tool_that_kills_its_worker_is_given_up(deployment):
    deployment.script([call("fatal"), results])
    app = deployment.write_app("""
        import os, signal
        from outlast import Agent, tool

        @tool(idempotent=True)
        def fatal() -> str:
            os.kill(os.getpid(), signal.SIGKILL)

        coder = Agent("coder", tools=[fatal], sandbox_tools=False)
    """)
    task = await deployment.client.start("Try it.")

    for _ in range(MAX_STARTS):
        worker = await deployment.spawn(app)
        await until_async(lambda: not worker.alive, 60)  # noqa: B023
    survivor = await deployment.spawn(app)

    status = await deployment.client.wait(task)
    assert f"started {MAX_STARTS} times, and its worker died each time" in status.result
    assert "outcome unknown" in status.warnings[0] and survivor.alive


@pytest.mark.acceptance
async def test_only_an_idempotent_tool_is_tried_again_after_an_outage(deployment):
    keys = {"brief": Counter(), "lasting": Counter(), "once": Counter()}

    @tool(idempotent=True)
    def fetch(ctx: ToolContext, outage: str) -> str:
        keys[outage][ctx.idempotency_key] += 1
        if outage == "brief" and keys[outage].total() == 3:
            return "fetched"
        raise Outage("service_down", "The service is down", retry_after=0)

    charge = fetch.with_options(name="charge", idempotent=False)
    calls = call("fetch", outage="brief") + call("fetch", outage="lasting") + call("charge", outage="once")
    deployment.script([calls, results])
    await deployment.serve(Agent("clerk", tools=[fetch, charge], sandbox_tools=False))

    brief, lasting, once = (await deployment.client.run("Fetch.")).result.split("|")

    assert [[*tries.values()] for tries in keys.values()] == [[3], [MAX_OUTAGES], [1]]
    assert brief == "fetched" and f"Failed {MAX_OUTAGES} times: The service is down" in lasting
    assert "The service is down" in once


async def test_the_wait_for_earlier_calls_is_not_a_tools_own_time(deployment):
    @tool
    async def slow(ctx: ToolContext) -> str:
        await asyncio.sleep(2.5)
        await ctx.files.aio.write_text("note", "written")
        return "slow"

    @tool(timeout_s=2)
    def quick(ctx: ToolContext) -> str:
        return ctx.files.read_text("note")

    deployment.script([call("slow") + call("quick"), results])
    await deployment.serve(Agent("clerk", tools=[slow, quick], sandbox_tools=False))

    status = await deployment.client.run("Both.")

    assert (status.result, status.warnings) == ("slow|written", [])


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("owner", "method"), [(LocalProvider, "create"), (TaskStore, "add_checkpoint")], ids=["sandbox", "store"]
)
async def test_retries_of_an_outage_back_off(deployment, owner, method):
    def away(*_):
        raise Outage("away", "It is away")

    async def has_backed_off():
        pending = (await handle.describe()).raw_description.pending_activities
        # Temporal's own policy would never wait longer than this.
        return any(each.current_retry_interval.ToTimedelta() > timedelta(seconds=2) for each in pending)

    deployment.script([call("shell", command="echo back"), results])
    await deployment.serve()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, away)
        handle = await deployment.handle(task := await deployment.client.start("Wait it out."))
        await until_async(has_backed_off, 60, every=0.2)
        assert "It is away" in (await deployment.client.status(task)).retrying.why

    assert "back" in (await deployment.client.wait(task)).result
