"""Every paid token counts towards a task's usage and limits, and no default spends without end."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from outlast import Agent, Limits, Model, Outage, Prices, tool
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call, error, say
from tests.support.waiting import until_async

BROKEN = say("x" * 400, "y").dropped(after=1)


def sent_tokens(deployment):
    return sum(request.tokens for request in deployment.model.requests)


def writer(**fields):
    return Agent("writer", sandbox_tools=False, **fields)


@pytest.mark.acceptance
async def test_broken_replies_are_counted_and_bounded_across_workers(deployment, monkeypatch):
    monkeypatch.setattr("outlast.engine.steps.spending.MAX_BACKOFF_S", 0.05)
    is_first_worker = True
    deployment.script(
        lambda _: error(503) if is_first_worker and deployment.model.request_count > 2 else BROKEN
    )
    task = await deployment.client.start("Write.")
    async with deployment.serving(writer()):
        await until_async(lambda: deployment.model.request_count >= 8)  # An outage has no bound.
    is_first_worker, before = False, deployment.model.request_count
    await deployment.serve(writer())

    status = await deployment.client.wait(task)

    assert (status.error.kind, status.usage.turns) == ("model_unavailable", 0)
    assert deployment.model.request_count - before == 3
    assert 500 <= status.usage.output_tokens < 520
    assert status.usage.input_tokens >= 5 * deployment.model.requests[0].tokens


async def test_a_step_shows_its_model_and_all_that_it_cost(deployment):
    deployment.script([BROKEN.times(1, then=call("handoff", agent="local")), "Done."])
    await deployment.serve(writer(handoffs=["local"]), Agent("local", model="mine", sandbox_tools=False))

    status = await deployment.client.run("Write.")

    first, second = [entry for entry in await deployment.client.log(status.id) if entry.usage]
    assert (first.model, first.usage.input_tokens) == ("gpt-6-luna", 2 * deployment.model.requests[0].tokens)
    assert (second.model, second.usage.cost, status.usage.cost) == ("mine", None, None)
    assert status.usage.partial_cost == first.usage.cost > 0
    assert status.usage.input_tokens == sent_tokens(deployment)


@pytest.mark.parametrize(
    ("limits", "kind"),
    [
        (Limits(tokens=3000), "token_limit"),
        (Limits(cost=0.001), "cost_limit"),
        (Limits(seconds=0.3), "time_limit"),
    ],
)
@pytest.mark.usefixtures("replies_begin_in_time")
async def test_a_limit_cuts_an_endless_reply_of_the_built_in_agent(deployment, limits, kind):
    deployment.script(say("x" * 400).endless().paced(0.005))
    await deployment.serve()

    status = await deployment.client.run("Write.", limits=limits)
    await deployment.client.resume(status.id)
    again = await deployment.client.wait(status.id)

    assert (status.error.kind, again.error.kind, deployment.model.request_count) == (kind, kind, 1)
    assert again.usage.tokens == status.usage.tokens > sent_tokens(deployment)


async def test_an_agents_own_cost_limit_holds_after_a_model_with_unknown_prices(deployment):
    deployment.script([call("handoff", agent="dear"), say(), "Done."])
    dear = Agent("dear", sandbox_tools=False, max_cost=1, model=Model(prices=Prices(input=10**6, output=0)))
    await deployment.serve(writer(model="mine", handoffs=[dear]))

    assert (await deployment.client.run("Write.")).error.kind == "cost_limit"
    assert (await deployment.client.run("Write.", limits=Limits(cost=1))).error.kind == "no_prices"


async def test_a_reply_that_a_cancel_cuts_off_is_counted(deployment):
    deployment.script(say("x" * 400, "y").paced(threading.Event()))
    await deployment.serve(writer())
    client = deployment.client
    task = await client.start("Write.")
    async for update in client.watch(task):
        if update.type == "output":
            break

    await client.cancel(task)

    usage = (await client.wait(task)).usage
    assert (usage.input_tokens, usage.output_tokens, usage.turns) == (sent_tokens(deployment), 100, 0)


@contextmanager
def stalled_commit(kind, *, is_written=False):
    """The first write of a checkpoint of this kind hangs, and fails when the block ends."""
    write, is_stalled, is_over = TaskStore.add_checkpoint, threading.Event(), threading.Event()

    def add_checkpoint(task_store, checkpoint):
        if checkpoint.kind != kind or is_stalled.is_set():
            return write(task_store, checkpoint)
        if is_written:
            write(task_store, checkpoint)
        is_stalled.set()
        is_over.wait()
        raise Outage("store_unavailable", "The store did not answer")

    with patch.object(TaskStore, "add_checkpoint", add_checkpoint):
        try:
            yield is_stalled
        finally:
            is_over.set()


@pytest.mark.parametrize("is_written", [False, True])
async def test_a_cancel_during_its_commit_counts_a_reply_once(deployment, is_written):
    deployment.script("Done.")
    await deployment.serve(writer())
    with stalled_commit("model", is_written=is_written) as is_stalled:
        task = await deployment.client.start("Write.")
        await until_async(is_stalled.is_set)
        await deployment.client.cancel(task)
        status = await deployment.client.wait(task)

    assert status.usage.input_tokens == sent_tokens(deployment)


@pytest.mark.parametrize("action", ["say", "pause", "cancel"])
async def test_a_reply_that_started_early_and_is_dropped_is_counted(deployment, action):
    deployment.configure(heartbeat_timeout_s=60)  # A worker that seems to have stalled starts nothing early.
    model, client = deployment.script([call("ping"), "Done."]), deployment.client
    agent = writer(tools=[tool(lambda: "pong", name="ping")])
    async with deployment.serving(agent):
        with stalled_commit("tool") as is_stalled:
            task = await client.start("Write.")
            await until_async(lambda: is_stalled.is_set() and model.request_count == 2)
            await getattr(client, action)(task, *(["Be brief."] if action == "say" else []))
        await deployment.until(task, lambda status: status.ended or status.state == "paused")
    if action == "pause":
        await deployment.serve(agent)
        await client.resume(task)

    assert (await client.wait(task)).usage.input_tokens == sent_tokens(deployment)
    assert model.request_count == (2 if action == "cancel" else 3)
