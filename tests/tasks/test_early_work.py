"""Work that a session does beside a step: early sandboxes, calls side by side, and late attempts."""

import asyncio
import threading

import pytest
from temporalio.exceptions import ApplicationError

from outlast import Agent, Outage, Sandbox, tool
from outlast.engine.sandboxes.lease import Lease
from outlast.engine.session import Session
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call
from tests.support.waiting import until_async


async def test_a_sandbox_that_started_early_for_one_agent_goes_when_another_takes_over(
    deployment, gate, tmp_path
):
    deployment.configure(sweep_every_s=600)
    (notes := tmp_path / "notes").write_text("x")
    deployment.script([call("handoff", agent="b").after(gate), call("shell", command="ls"), "Done."])
    await deployment.serve(Agent("a", handoffs=["b"]), Agent("b", sandbox=Sandbox(env={"ROLE": "b"})))
    task = await deployment.client.start("Go.", files=[notes])
    await deployment.until(task, lambda status: status.sandbox)
    gate.set()

    assert (await deployment.client.wait(task)).result == "Done."
    assert deployment.sandboxes() == []


async def test_a_wait_saves_the_sandbox_once_though_its_call_had_started_beside_another(deployment):
    deployment.configure(release_after_s=0, keep_processes_s=0)
    answers = iter([False])  # It needs no approval when the reply comes, but does when its turn has.
    build = tool(lambda: "built", name="build")
    ship = tool(lambda: "shipped", name="ship", needs_approval=lambda: next(answers, True))
    writer = call("shell", command="(while :; do echo >> log; done) >/dev/null 2>&1 &")
    deployment.script([writer, call("build") + call("ship"), "Done."])
    await deployment.serve(Agent("a", tools=[build, ship]))
    task = await deployment.client.start("Go.")
    [approval] = await deployment.approvals(task)

    await deployment.until(task, lambda status: status.sandbox.state == "released")
    await deployment.client.pause(task)
    await deployment.until(task, lambda status: status.state == "paused")
    await deployment.client.approve(task, approval.id)
    await deployment.client.resume(task)
    assert (await deployment.client.wait(task)).result == "Done."


async def test_a_commit_that_returns_late_does_not_set_the_session_back(deployment, gate, monkeypatch):
    deployment.configure(heartbeat_timeout_s=600)  # So the worker does not learn that an attempt is over.
    is_stalled, is_paying, may_return = threading.Event(), asyncio.Event(), asyncio.Event()
    write, commit, after_commits = TaskStore.add_checkpoint, Session.commit, []

    def stall_the_first_reply(task_store, checkpoint):
        stored = write(task_store, checkpoint)
        if checkpoint.kind == "model" and not is_stalled.is_set():
            is_stalled.set()
            gate.wait()
        return stored

    async def observed(session, ctx, checkpoint):
        head = await commit(session, ctx, checkpoint)
        after_commits.append((checkpoint.step, session.head.checkpoint.step, session.calls.at_risk))
        return head

    @tool
    async def pay() -> str:
        is_paying.set()
        await may_return.wait()
        return "paid"

    monkeypatch.setattr(TaskStore, "add_checkpoint", stall_the_first_reply)
    monkeypatch.setattr(Session, "commit", observed)
    deployment.script([call("ping"), call("pay"), lambda request: request.last_result])
    await deployment.serve(Agent("a", tools=[tool(lambda: "pong", name="ping"), pay]))
    task = await deployment.client.start("Go.")
    await until_async(is_stalled.is_set)
    [stalled] = (await (await deployment.handle(task)).describe()).raw_description.pending_activities
    await (
        (await deployment.client.temporal())
        .get_async_activity_handle(workflow_id=task, run_id=None, activity_id=stalled.activity_id)
        .fail(ApplicationError("As if it had timed out"))
    )
    await until_async(is_paying.is_set)
    after_commits.clear()
    gate.set()
    [late] = await until_async(lambda: list(after_commits))
    may_return.set()

    assert late == (1, 3, True)
    assert (await deployment.client.wait(task)).result == "paid"


async def test_a_cancel_between_two_tries_at_a_commit_counts_the_reply_once(deployment, monkeypatch):
    deployment.configure(heartbeat_timeout_s=600)  # A timeout would request the reply again.
    write = TaskStore.add_checkpoint

    def lose_the_answer(task_store, checkpoint):
        stored = write(task_store, checkpoint)
        if checkpoint.kind == "model":
            raise Outage("store_unavailable", "The store did not answer", retry_after=600)
        return stored

    monkeypatch.setattr(TaskStore, "add_checkpoint", lose_the_answer)
    model = deployment.script("Done.")
    await deployment.serve(Agent("a", tools=[]))
    task = await deployment.client.start("Go.")
    await deployment.until(task, lambda status: status.retrying)
    await deployment.client.cancel(task)

    assert (await deployment.client.wait(task)).usage.input_tokens == model.requests[0].tokens


@pytest.mark.parametrize("first", ["echo kept > ~/kept", "echo kept > /tmp/kept"])
async def test_a_pause_behind_an_early_command_loses_and_repeats_nothing(
    deployment, gate, monkeypatch, first
):
    """The command is dropped with its sandbox, unless that would lose temporary files."""
    deployment.configure(heartbeat_timeout_s=600)  # A worker that seems to have stalled starts nothing early.
    has_run, write, run = threading.Event(), TaskStore.add_checkpoint, Lease.run

    def stall_the_second_reply(task_store, checkpoint):
        if checkpoint.step == 3:
            gate.wait()
        return write(task_store, checkpoint)

    async def observed(lease, *arguments, **options):
        result = await run(lease, *arguments, **options)
        if lease.step == 4:
            has_run.set()
        return result

    monkeypatch.setattr(TaskStore, "add_checkpoint", stall_the_second_reply)
    monkeypatch.setattr(Lease, "run", observed)
    commands = [first, "echo once >> log", f"cat log {first.split()[-1]}"]
    deployment.script([*(call("shell", command=each) for each in commands), "Done."])
    await deployment.serve(Agent("a"))
    task = await deployment.client.start("Go.")
    await until_async(has_run.is_set)
    await deployment.client.pause(task)
    gate.set()
    await deployment.until(
        task, lambda status: status.state == "paused" and status.sandbox.state == "released"
    )
    results_at_the_pause = len(await deployment.results(task))
    await deployment.client.resume(task)
    await deployment.client.wait(task)

    assert results_at_the_pause == (2 if "/tmp" in first else 1)
    assert (await deployment.results(task))[-1].text == "once\nkept\n"
