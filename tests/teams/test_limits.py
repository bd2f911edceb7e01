"""Children are bounded in width and depth, and spend their root's limits."""

import pytest

from outlast import Agent, Limits
from outlast.core.contracts import Usage
from outlast.core.errors import OutlastError
from outlast.engine.steps.limits import share_of
from outlast.storage.checkpoints.state import TaskState
from outlast.testing import call
from outlast.workflows.children import MAX_RUNNING
from tests.teams.support import by_prompt, delegating, member, states, write

BUSY = [write("f", str(turn)) for turn in range(100)]


def test_shares_are_even_and_each_pays_for_a_request():
    lead, state = Agent("lead"), TaskState(agent="lead", next="tool", nonce="")
    request = Usage(turns=1, input_tokens=1000, cost=0.1)
    left = Limits(turns=10, tokens=9000, seconds=6, cost=1.5)

    assert share_of(lead, state, left, 3, request) == Limits(turns=3, tokens=3000, seconds=2, cost=0.5)
    for name, amount in {"turns": 2, "tokens": 2999, "cost": 0.29}.items():
        with pytest.raises(OutlastError, match=f"--max-{name}"):
            share_of(lead, state, left.model_copy(update={name: amount}), 3, request)


def test_no_resume_is_offered_if_a_ceiling_leaves_too_little_to_share():
    lead = Agent("lead", ceiling=Limits(turns=2))
    state = TaskState(agent="lead", next="tool", nonce="", limits=Limits(turns=99))

    with pytest.raises(OutlastError, match="to share; only a change to `ceiling`"):
        share_of(lead, state, Limits(turns=2), 3, Usage(turns=1))


@pytest.mark.acceptance
async def test_only_so_many_children_run_at_once(deployment):
    model = deployment.script(
        by_prompt(lead=[delegating(*["wait"] * (MAX_RUNNING + 1))], wait=[call("ship")])
    )
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead")

    first, *others = await deployment.approvals(task, MAX_RUNNING)
    assert model.request_count == 1 + MAX_RUNNING
    last = (await client.status(task)).children[-1].id
    assert await client.log(last) == []
    await client.approve(task, first.id)

    status = await deployment.until(task, lambda status: last in [each.task for each in status.approvals])
    assert len(status.approvals) == len(others) + 1


async def test_children_go_three_levels_deep(deployment):
    model = deployment.script(by_prompt(again=[delegating("again")]))
    await deployment.serve(member())

    status = await deployment.client.run("again")

    assert status.result.startswith("Sub-agents go only 3 levels deep")
    assert status.usage.turns == model.request_count == 8


@pytest.mark.acceptance
@pytest.mark.parametrize("limits", [Limits(turns=34), Limits(tokens=25_000)], ids=["turns", "tokens"])
async def test_ten_children_cannot_overspend(deployment, limits):
    model = deployment.script(by_prompt(lead=[delegating(*["busy"] * 10)], busy=BUSY))
    await deployment.serve(member())

    status = await deployment.client.run("lead", limits=limits)

    assert states(status) == ["failed"] * 10
    assert status.usage.turns == model.request_count <= (limits.turns or 200)
    assert status.usage.input_tokens == sum(request.tokens for request in model.requests)
    one_request_each = 11 * max(request.tokens for request in model.requests if request.prompt == "busy")
    assert not limits.tokens or status.usage.tokens < limits.tokens + one_request_each < 2 * limits.tokens


async def test_a_limit_that_is_too_small_to_share_starts_no_child_until_it_is_raised(deployment):
    model = deployment.script(by_prompt(lead=[delegating("one", "two")]))
    await deployment.serve(member())
    client = deployment.client

    status = await client.run("lead", limits=Limits(tokens=2000))

    assert "--max-tokens" in status.error.message and (status.children, model.request_count) == ([], 1)
    await client.resume(status.id, limits=Limits(tokens=20_000))
    assert states(await client.wait(status.id)) == ["completed"] * 2


async def test_a_child_gets_what_the_others_left_over_but_no_more_than_its_own_limit(deployment):
    reply = delegating("long", "short") + delegating("long", agent="brief")
    deployment.script(by_prompt(lead=[reply], long=BUSY[:4]))
    await deployment.serve(member(subagents=["coder", "brief"]), member("brief", max_turns=2))

    status = await deployment.client.run("lead", limits=Limits(turns=17))  # A share is 4 turns.

    assert (status.state, states(status)) == ("completed", ["completed", "completed", "failed"])
    assert status.usage.turns == 2 + 5 + 1 + 2


async def test_a_child_that_cannot_use_more_is_not_started_again_for_ever(deployment):
    deployment.script(by_prompt(lead=[delegating("wide")], wide=[delegating(*["part"] * 9)]))
    await deployment.serve(member())

    status = await deployment.client.run("lead", limits=Limits(turns=9))

    assert status.state == "completed" and "Too little is left" in status.result


async def test_a_resume_shares_only_what_the_children_have_left(deployment):
    model = deployment.script(
        by_prompt(
            lead=[delegating("wait", "wait", "long")],
            long=BUSY[:3],
            wait=[call("ship"), *BUSY],
        )
    )
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead", limits=Limits(turns=17))
    await deployment.until(task, lambda s: len(s.approvals) == 2 and states(s)[2] == "completed")
    await client.cancel(task)
    assert (await client.wait(task)).usage.turns == 7

    await client.resume(task, limits=Limits(turns=10))
    for approval in await deployment.approvals(task, 2):
        await client.approve(task, approval.id)

    status = await client.wait(task)
    assert (status.state, states(status)) == ("completed", ["failed", "failed", "completed"])
    assert status.usage.turns == model.request_count == 10
