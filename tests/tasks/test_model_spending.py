"""Every paid token counts towards a task's usage and limits, and no default spends without end."""

import threading

import pytest

from outlast import Agent, Limits, Model, Outage, Prices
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
    monkeypatch.setattr("outlast.engine.steps.model.MAX_BACKOFF_S", 0.05)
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


@pytest.fixture
def slow_commit(monkeypatch):
    """Holds up the first write of a checkpoint of one kind, before or after it has reached the store."""
    write, go_on = TaskStore.add_checkpoint, threading.Event()

    def hold(kind, *, is_written):
        is_held = threading.Event()

        def add_checkpoint(task_store, checkpoint):
            if checkpoint.kind != kind or is_held.is_set():
                return write(task_store, checkpoint)
            if is_written:
                write(task_store, checkpoint)
            is_held.set()
            go_on.wait()
            raise Outage("store_unavailable", "The store did not answer")

        monkeypatch.setattr(TaskStore, "add_checkpoint", add_checkpoint)
        return is_held

    yield hold
    go_on.set()


@pytest.mark.parametrize("is_written", [False, True])
async def test_a_cancel_during_its_commit_counts_a_reply_once(deployment, slow_commit, is_written):
    deployment.script("Done.")
    is_held = slow_commit("model", is_written=is_written)
    await deployment.serve(writer())
    task = await deployment.client.start("Write.")
    await until_async(is_held.is_set)

    await deployment.client.cancel(task)

    assert (await deployment.client.wait(task)).usage.input_tokens == sent_tokens(deployment)
