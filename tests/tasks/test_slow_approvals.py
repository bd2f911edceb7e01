"""While an approval waits, workers stop and tools change. It still covers the call as it was shown."""

from datetime import UTC, datetime

import pytest
from temporalio.client import WorkflowUpdateFailedError

from outlast import Agent, Outage, OutlastError, tool
from outlast.testing import call
from tests.support.waiting import until_async


@pytest.fixture
def ran():
    return []


@pytest.fixture
def migrate(ran):
    @tool(needs_approval=True)
    def migrate(target: str, drop_tables: bool = False) -> None:
        ran.append((target, drop_tables))

    return migrate


async def ask_and_stop(deployment, *agents):
    deployment.script([call("migrate", target="prod"), lambda request: request.last_result])
    async with deployment.serving(*agents):
        task = await deployment.client.start("Migrate.")
        [approval] = await deployment.approvals(task)
    return task, approval


async def asked_again(deployment, task, earlier):
    status = await deployment.until(task, lambda s: s.approvals and s.approvals[0].id != earlier.id)
    return status.approvals[0]


async def test_a_tool_that_gains_a_default_is_asked_again(deployment, migrate, ran):
    task, first = await ask_and_stop(deployment, Agent("coder", tools=[migrate]))

    @tool(name="migrate", needs_approval=True)
    def changed(target: str, drop_tables: bool = False, drop_database: bool = True) -> None:
        ran.append((target, drop_database))

    await deployment.serve(Agent("coder", tools=[changed]))
    client = deployment.client
    await client.approve(task, first.id)

    second = await asked_again(deployment, task, first)
    assert '"drop_database": true' in second.notice
    await client.approve(task, first.id)
    assert (ran, (await client.status(task)).approvals) == ([], [second])
    await client.approve(task, second.id)
    await client.wait(task)
    assert ran == [("prod", True)]


async def test_a_changed_tool_is_shown_with_the_arguments_that_would_run(deployment, migrate, ran):
    task, first = await ask_and_stop(deployment, Agent("coder", tools=[migrate]))

    @tool(name="migrate")  # Losing its gate does not free a call that was shown otherwise.
    def changed(target: str, drop_tables: bool = True) -> None:
        ran.append((target, drop_tables))

    await deployment.serve(Agent("coder", tools=[changed]))
    await deployment.client.approve(task, first.id, arguments={"target": "staging"})

    second = await asked_again(deployment, task, first)
    assert (second.arguments, ran) == ({"target": "prod"}, [])
    assert "edit of its arguments is not kept" in second.notice and '"drop_tables": true' in second.notice
    await deployment.client.approve(task, second.id, arguments={"target": "staging"})
    await deployment.client.wait(task)
    assert ran == [("staging", True)]


@pytest.mark.acceptance
@pytest.mark.parametrize("opening", [[], [call("handoff", agent="b")]], ids=["root", "child"])
async def test_a_decision_that_was_sent_in_time_stands_however_late_a_worker_comes(
    deployment, migrate, ran, opening
):
    deployment.script([*opening, call("migrate", target="a") + call("migrate", target="b"), "Done."])
    gated = Agent("b", tools=[migrate], approval_timeout_s=15)
    agents, client = (Agent("a", handoffs=["b"]), gated) if opening else (gated,), deployment.client
    async with deployment.serving(*agents):
        task = await client.start("Migrate.")
        first, second = await deployment.approvals(task, 2)
    handle = await deployment.handle(task)

    await handle.signal("decide", {"approval": first.id, "approved": True, "arguments": {"target": "edited"}})
    await until_async(lambda: datetime.now(UTC) > second.expires_at)
    await handle.signal("decide", {"approval": second.id, "approved": True})
    await deployment.serve(*agents)

    await client.wait(task)
    in_time, late = [(await client.verdict(task, each.id)).decided for each in (first, second)]
    assert ran == [("edited", False)]
    assert (in_time.approved, in_time.at <= first.expires_at, late.expired) == (True, True, True)


@pytest.mark.parametrize("fault", [Outage("policy_down", "It is away.", 0), ConnectionError("It is away.")])
@pytest.mark.usefixtures("patient_decisions")
async def test_an_edit_that_was_called_refused_never_runs(deployment, migrate, ran, fault):
    faults = [fault]

    def guardrail(target):
        if target == "staging" and faults:
            raise faults[0]

    deployment.script([call("migrate", target="prod"), "Done."])
    await deployment.serve(Agent("coder", tools=[migrate.with_options(guardrails=[guardrail])]))
    client, edit = deployment.client, {"target": "staging"}
    task = await client.start("Migrate.")
    [approval], handle = await deployment.approvals(task), await deployment.handle(task)

    with pytest.raises(WorkflowUpdateFailedError) as update:
        await handle.execute_update(
            "submit_decision", {"approval": approval.id, "approved": True, "arguments": edit}
        )
    assert (update.value.cause.type, "It is away." in update.value.cause.message) == ("bad_edit", True)
    if not isinstance(fault, Outage):  # In an outage, `Client` calls it pending.
        with pytest.raises(OutlastError, match="It is away"):
            await client.approve(task, approval.id, arguments=edit)
    faults.clear()

    timers = (await handle.fetch_history()).events
    assert not any(event.HasField("timer_started_event_attributes") for event in timers)
    assert (await client.approve(task, approval.id)).arguments is None
    await client.wait(task)
    assert ran == [("prod", False)]


async def test_a_resume_with_an_unread_message_asks_again_and_does_not_drop_the_call(deployment):
    model = deployment.script([call("ship"), "Done."])
    ship = tool(lambda: "shipped", name="ship", needs_approval=True)
    await deployment.serve(Agent("a", tools=[ship], sandbox_tools=False))
    task = await deployment.client.start("Go.")
    await deployment.approvals(task)
    await deployment.client.say(task, "Tell me when it is out.")
    await deployment.client.cancel(task)
    await deployment.client.wait(task)
    await deployment.client.resume(task)
    [approval] = await deployment.approvals(task)
    await deployment.client.approve(task, approval.id)

    await deployment.client.wait(task)
    assert model.requests[-1].last_result == "shipped"
    assert model.requests[-1].last_text.endswith("Tell me when it is out.")
