"""`say`, `pause`, `resume`, `cancel`, `fork` and `watch`."""

import asyncio
import threading

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from outlast import Agent, OutlastError, tool
from outlast.client import LogEntry, Output, StatusChange
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.temporal.rpc import describe
from outlast.testing import call, error, say
from tests.support.waiting import until_async
from tests.tasks.support import in_model_call


@tool(needs_approval=True)
def deploy() -> str:
    return "shipped"


async def test_messages_reach_the_next_agent_in_order_across_a_restart(deployment, gate):
    deployment.script([call("handoff", agent="b").after(gate), "Done."])
    agents, client = (Agent("a", handoffs=["b"]), Agent("b")), deployment.client
    long = "x" * 3_000_000
    async with deployment.serving(*agents):
        task = await client.start("Work.")
        await in_model_call(deployment, task)
        await client.say(task, "one", by="ops")
    await client.say(task, long)
    await (await deployment.handle(task)).signal("say", "not a message")
    await (await deployment.handle(task)).signal("say", {"text": "three"})
    gate.set()

    async with deployment.serving(*agents):
        await client.wait(task)

    assert deployment.model.requests[-1].user_texts[-3:] == ["one", long, "three"]
    await deployment.replay(task)


@pytest.mark.parametrize("opening", [[], [call("handoff", agent="b")]], ids=["root", "child"])
async def test_a_message_during_the_final_answer_is_not_lost(deployment, gate, opening):
    deployment.script([*opening, say("Done.").after(gate), lambda request: f"Heard {request.last_text}"])
    await deployment.serve(Agent("a", handoffs=["b"]), Agent("b"))
    task = await deployment.client.start("Work.")
    await until_async(lambda: len(deployment.model.requests) > len(opening))
    await in_model_call(deployment, f"{task}:b:2" if opening else task)

    await deployment.client.say(task, "wait")
    gate.set()

    assert (await deployment.client.wait(task)).result == "Heard wait"


@pytest.mark.parametrize(
    "opening", [call("shell", command="true"), call("handoff", agent="b")], ids=["root", "child"]
)
async def test_pause_releases_the_sandbox_and_resume_restores_it(deployment, gate, opening):
    write, read = call("shell", command="echo kept > f"), call("read_file", path="f")
    deployment.script([opening, write, read.after(gate), lambda request: request.last_result])
    await deployment.serve(Agent("a", handoffs=["b"]), Agent("b"))
    client = deployment.client
    task = await client.start("Work.")
    running = await deployment.until(task, lambda status: status.step == 4 and status.sandbox)
    assert (running.sandbox.provider, running.sandbox.state) == ("local", "running")

    await client.pause(task)
    at_work = await deployment.handle(task if running.agent == "a" else f"{task}:b:2")

    async def has_heard():
        events = (await at_work.fetch_history()).events
        return any(event.HasField("workflow_execution_signaled_event_attributes") for event in events)

    await until_async(has_heard)
    gate.set()
    paused = await deployment.until(task, lambda status: status.sandbox.state == "released")
    assert (paused.state, deployment.sandboxes()) == ("paused", [])
    assert len(await deployment.results(task)) == 2  # The call that was asked for meanwhile has no result.
    await client.resume(task)

    assert "kept" in (await client.wait(task)).result


async def test_a_refused_request_fails_once_and_resume_repeats_nothing(deployment):
    deployment.script(
        [call("shell", command="echo once >> f"), error(400, "Bad day.").times(1, then=say("Done."))]
    )
    client = deployment.client
    async with deployment.serving(Agent("coder")):
        failed = await client.run("Work.")

    assert (failed.state, failed.error.kind) == ("failed", "request_refused")
    # The refused request is tried once more, without the earlier reply's opaque items.
    assert [request.turn for request in deployment.model.requests] == [0, 1, 1]
    assert "Bad day." in failed.error.message
    assert await deployment.text(failed.id, "f") == "once\n"
    with pytest.raises(OutlastError, match="outlast resume"):
        await client.say(failed.id, "hello")

    await client.resume(failed.id)
    async with deployment.serving(Agent("coder")):
        assert (await client.wait(failed.id)).result == "Done."
    assert await deployment.text(failed.id, "f") == "once\n"


async def test_resuming_a_cancelled_task_asks_anew_or_hears_the_message_first(deployment):
    deployment.script([call("deploy"), lambda request: f"{request.last_result} {request.last_text}"])
    await deployment.serve(Agent("coder", tools=[deploy]))
    client = deployment.client
    task = await client.start("Ship it.")
    [old] = await deployment.approvals(task)
    await client.cancel(task)
    assert (await client.wait(task)).approvals == []

    await client.resume(task)
    [new] = await deployment.approvals(task)
    assert new.id != old.id
    with pytest.raises(OutlastError, match="no open approval"):
        await client.approve(task, old.id)
    await (await deployment.handle(task)).terminate()
    assert (await client.wait(task)).error.kind == "terminated"

    await client.resume(task, "Never mind.")
    assert (await client.wait(task)).result == "Not run: a person stepped in before this call. Never mind."


@pytest.mark.acceptance
async def test_a_task_outlives_temporals_memory_of_it(deployment):
    deployment.script([call("shell", command="echo kept > f"), "Done.", lambda request: request.last_text])
    await deployment.serve(Agent("coder"))
    client = deployment.client
    before = await client.run("Work.", id="old-" + deployment.directory.name)
    temporal = await client.temporal()
    request = DeleteWorkflowExecutionRequest(
        namespace="default", workflow_execution=WorkflowExecution(workflow_id=before.id)
    )
    await temporal.workflow_service.delete_workflow_execution(request)

    async def is_forgotten():
        return await describe(temporal, before.id) is None

    await until_async(is_forgotten, 120, every=0.2)

    assert await client.status(before.id) == before
    assert (len(await client.log(before.id)), await deployment.text(before.id, "f")) == (4, "kept\n")
    await client.start("Work.", id=before.id)
    assert await is_forgotten()
    await client.resume(before.id, "More.")
    assert (await client.wait(before.id)).result == "More."


async def test_a_fork_goes_its_own_way_and_copies_nothing(deployment, tmp_path):
    def second(request):
        return call(
            "shell", command=f"echo {request.last_text if request.last_text.isalpha() else 'two'} >> f"
        )

    deployment.script(
        [call("shell", command="echo one > f; head -c 2000000 /dev/urandom > big"), second, "Done."]
    )
    await deployment.serve(Agent("a"), Agent("b", "You are b."))
    client = deployment.client
    origin = (await client.run("Work.")).id
    size = sum(found.size for found in client.store.list(""))

    fork = await client.fork(origin, 2, say="other", agent="b")
    status = await client.wait(fork)
    again = await client.wait(await client.fork(fork, 3, say="third"))

    texts = [await deployment.text(task, "f") for task in (origin, fork, again.id)]
    assert texts == ["one\ntwo\n", "one\nother\n", "one\nthird\n"]
    assert (status.agent, status.usage.turns) == ("b", 2)
    assert sum(found.size for found in client.store.list("")) - size < 50_000
    assert (await client.log(fork))[:3] == (await client.log(origin))[:3]
    assert await deployment.text(fork, "f", step=2) == "one\n"
    assert "+other" in (await client.diff(fork, since=2))[0].patch
    with pytest.raises(OutlastError, match="has steps 0 to 5"):
        await client.fork(origin, 6)


async def test_forking_a_live_task_at_its_last_step_leaves_it_alone(deployment):
    deployment.script([call("deploy"), lambda request: request.last_text])
    await deployment.serve(Agent("coder", tools=[deploy]))
    client = deployment.client
    origin = await client.start("Ship it.")
    [approval] = await deployment.approvals(origin)

    fork = await client.wait(await client.fork(origin, 1, say="Do not."))
    await client.approve(origin, approval.id)

    assert (fork.result, (await client.wait(origin)).result) == ("Do not.", "shipped")


async def test_a_fork_inherits_no_approval(deployment):
    deployment.script([call("deploy"), "Done."])
    await deployment.serve(Agent("coder", tools=[deploy]))
    client = deployment.client
    origin = await client.start("Ship it.")
    [approved] = await deployment.approvals(origin)
    await client.approve(origin, approved.id)
    await client.wait(origin)

    fork = await client.fork(origin, 1)

    [asked] = await deployment.approvals(fork)
    assert asked.id != approved.id
    with pytest.raises(OutlastError, match="no open approval"):
        await client.approve(fork, approved.id)


async def test_a_viewer_ends_with_exactly_the_final_text(deployment, gate):
    second_try = threading.Event()
    deployment.cleanup.callback(second_try.set)
    broken = say("a ", "wrong ", "start ", "here").paced(gate).dropped(after=4)
    deployment.script([broken.times(1, then=say("the ", "right text").paced(second_try))])
    await deployment.serve(Agent("coder"))
    client = deployment.client
    task = await client.start("Talk.")

    screens, screen = [], ""
    async for update in client.watch(task):
        if isinstance(update, Output):
            screen = update.text if update.restart else screen + update.text
            screens.append(screen)
            (second_try if screen.startswith("the") else gate).set()
        elif isinstance(update, LogEntry) and update.kind == "model":
            screen = update.messages[0].text

    assert screens[0] == "a " and "the " in screens and screen == "the right text"
    reconnected = [update async for update in client.watch(task, from_step=1)]
    assert [type(update) for update in reconnected] == [LogEntry, StatusChange]
    assert reconnected[0].messages[0].text == reconnected[1].status.result == "the right text"


async def test_command_output_shows_while_it_runs_and_stays_out_of_history(deployment, s3_url):
    deployment.configure(store=s3_url)
    deployment.script([call("shell", command="echo live-$((6*7)); sleep 600")])
    await deployment.serve(Agent("coder"))
    client = deployment.client
    task = await client.start("Work.")

    async for update in client.watch(task):
        if isinstance(update, Output):
            assert (update.step, update.text) == (2, "live-42\n")
            await client.cancel(task)

    assert update.status.state == "cancelled"
    [history] = await deployment.histories(task)
    assert not any(b"live-42" in event.SerializeToString() for event in history.events)


async def test_a_fork_leaves_its_origins_sandbox_alone(deployment, gate):
    look = call("shell", command="cat /tmp/keep")
    deployment.script(
        [
            call("shell", command="echo mine > /tmp/keep"),
            lambda r: look if r.last_text == "Go." else look.after(gate),
            lambda r: r.last_result,
        ]
    )
    await deployment.serve(Agent("coder"))
    client = deployment.client
    origin = await client.start("Work.")
    await deployment.until(origin, lambda status: status.step == 2)

    fork = await client.wait(await client.fork(origin, 2, say="Go."))
    gate.set()

    assert "This is a new sandbox" in fork.result and "No such file" in fork.result
    assert (await client.wait(origin)).result == "mine\n"


async def test_a_cancel_names_the_call_it_cut_off_and_resume_may_follow_at_once(deployment):
    started = asyncio.Event()

    @tool
    async def pay() -> None:
        started.set()
        await asyncio.Event().wait()

    deployment.script([call("pay"), lambda request: request.last_result])
    await deployment.serve(Agent("coder", tools=[pay]))
    client = deployment.client
    task = await client.start("Pay.")
    await started.wait()

    await client.cancel(task)
    await client.resume(task, "Stop there.")

    assert "outcome unknown" in (await client.wait(task)).result
    assert TaskStore(client.store, task).end(1).warnings == ("Interrupted, outcome unknown: pay",)


@pytest.mark.parametrize(
    ("gated", "idempotent", "terminate", "message"),
    [
        (False, True, False, "Go on."),
        (True, True, False, None),
        (True, False, False, "Go on."),
        (True, False, True, None),
    ],
)
async def test_a_call_that_was_cut_off_is_never_called_not_run_and_keeps_its_decision(
    deployment, gated, idempotent, terminate, message
):
    paid, started = [], asyncio.Event()

    @tool(needs_approval=gated, idempotent=idempotent)
    async def pay(amount: int) -> None:
        paid.append(amount)
        started.set()
        await asyncio.Event().wait()

    deployment.script([call("pay", amount=100), "Done."])
    await deployment.serve(Agent("coder", tools=[pay]))
    client = deployment.client
    task = await client.start("Pay.")
    if gated:
        [approval] = await deployment.approvals(task)
        await client.approve(task, approval.id, by="ops", arguments={"amount": 5})
    await started.wait()

    await ((await deployment.handle(task)).terminate() if terminate else client.cancel(task))
    await client.resume(task, message)

    status = await client.wait(task)
    [result] = await deployment.results(task)
    assert paid == [5 if gated else 100]
    assert "outcome unknown" in result.text and "outcome unknown" in status.warnings[0]
    assert ('{"amount": 5}' in result.full_text) == gated
    decisions = [step.call.decision for step in await client.log(task) if step.call and step.call.decision]
    assert [(each.by, each.arguments) for each in decisions] == [("ops", {"amount": 5})] * gated


async def test_a_resume_that_cannot_begin_loses_neither_result_nor_message(deployment):
    deployment.script(["First answer.", lambda request: request.last_text])
    await deployment.serve(Agent("coder"))
    client = deployment.client
    task = (await client.run("Work.")).id

    await client.resume(task, "More.", agent="typo")
    failed = await client.wait(task)
    assert (failed.error.kind, failed.result) == ("unknown_agent", "First answer.")

    await client.resume(task)
    assert (await client.wait(task)).result == "More."


async def test_a_result_that_cannot_be_recorded_is_not_reported_as_none(deployment, monkeypatch):
    def refuse(*_):
        raise OutlastError("store_refused", "The keys were withdrawn.")

    monkeypatch.setattr(TaskStore, "put_end", refuse)
    deployment.script("Done.")
    await deployment.serve(Agent("coder"))

    status = await deployment.client.run("Work.")

    assert (status.state, status.error.kind, status.result) == ("failed", "store_refused", "Done.")
