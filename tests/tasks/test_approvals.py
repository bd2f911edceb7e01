"""Nothing gated runs without a decision on exactly that call, and the first valid decision stands."""

import asyncio
import json

import pytest
from temporalio.client import WorkflowUpdateFailedError

from outlast import Agent, CodeConversation, Outage, OutlastError, shell, tool
from outlast.testing import call, say
from outlast.workflows.approvals import VET_ACTIVITY_ATTEMPTS
from tests.support.waiting import until_async


@pytest.fixture
def shipped():
    return []


@pytest.fixture
def deploy(shipped):
    @tool(needs_approval=True, guardrails=[lambda target: "never there" if target == "forbidden" else None])
    def deploy(target: str) -> str:
        """Ship the build."""
        shipped.append(target)
        return f"shipped to {target}"

    return deploy


async def ask_once(deployment, deploy, **options):
    deployment.script([call("deploy", target="prod"), lambda request: request.last_result])
    await deployment.serve(Agent("coder", tools=[deploy], **options))
    task = await deployment.client.start("Ship it.")
    [approval] = await deployment.approvals(task)
    return task, approval


async def test_three_calls_decided_out_of_order(deployment, deploy, shipped):
    deployment.script(
        [call("deploy", target="a") + call("deploy", target="b") + call("deploy", target="c"), "Done."]
    )
    await deployment.serve(Agent("coder", tools=[deploy]))
    client = deployment.client
    task = await client.start("Ship it.")

    first, second, third = await deployment.approvals(task, 3)
    assert len({first.id, second.id, third.id}) == 3
    await client.approve(task, third.id)
    await client.reject(task, first.id, by="ops", reason="wrong folder")
    assert shipped == []
    await client.approve(task, second.id)
    await client.wait(task)

    refusal, *results = deployment.model.requests[-1].results
    assert shipped == ["b", "c"]
    assert results == ["shipped to b", "shipped to c"]
    assert refusal == "Not run: a person (ops) refused this call. Reason: wrong folder"


async def test_a_restart_between_two_answers_repeats_nothing(deployment, deploy, shipped):
    append = call("shell", command="echo line >> log.txt")
    deployment.script([append + call("deploy", target="a") + call("deploy", target="b"), "Done."])
    agent, client = Agent("coder", tools=[deploy]), deployment.client
    async with deployment.serving(agent):
        task = await client.start("Ship it.")
        first, second = await deployment.approvals(task, 2)
        await client.approve(task, first.id)
        await deployment.until(task, lambda status: status.step == 3)

    async with deployment.serving(agent):
        assert await deployment.approvals(task) == [second]
        await client.approve(task, second.id)
        await client.wait(task)
    assert (await deployment.text(task, "log.txt"), shipped) == ("line\n", ["a", "b"])


@pytest.mark.usefixtures("patient_decisions")
async def test_of_racing_decisions_one_stands_and_all_learn_it(deployment, deploy, shipped):
    task, approval = await ask_once(deployment, deploy)
    client = deployment.client

    answers = await asyncio.gather(
        client.approve(task, approval.id, by="a"),
        client.approve(task, approval.id, by="b"),
        client.reject(task, approval.id, by="c"),
    )
    await client.wait(task)

    assert answers[0] == answers[1] == answers[2]
    assert shipped == (["prod"] if answers[0].approved else [])
    assert await client.reject(task, approval.id, by="late") == answers[0]


async def test_decisions_keep_their_order_while_no_worker_runs(deployment, deploy, shipped, monkeypatch):
    monkeypatch.setattr("outlast.client.decisions.ANSWER_TIMEOUT_S", 0.3)
    deployment.script([call("deploy", target="prod"), "Done."])
    agent, client = Agent("coder", tools=[deploy]), deployment.client
    async with deployment.serving(agent):
        task = await client.start("Ship it.")
        [approval] = await deployment.approvals(task)

    assert await client.reject(task, approval.id, by="first") is None
    assert await client.approve(task, approval.id, by="second") is None
    async with deployment.serving(agent):
        await client.wait(task)

    stood = await client.approve(task, approval.id)
    assert (shipped, stood.approved, stood.by) == ([], False, "first")


async def test_a_malformed_or_unknown_decision_approves_nothing(deployment, deploy, shipped):
    task, approval = await ask_once(deployment, deploy)
    handle = await deployment.handle(task)
    deep = json.loads('{"a":' * 100 + "1" + "}" * 100)
    bodies = [
        None,
        True,
        approval.id,
        [approval.id, True],
        b"\xff",
        {"approved": True},
        {"approval": approval.id},
        {"approval": approval.id, "approved": "false"},
        {"approval": approval.id, "approved": 1},
        {"approval": approval.id, "approved": True, "argument": {"target": "staging"}},
        {"approval": approval.id, "approved": True, "arguments": deep},
        {"approval": approval.id, "approved": True, "arguments": {"target": "x" * 60_000}},
        {"approval": "0" * 16, "approved": True},
    ]
    await handle.signal("decide")
    await handle.signal("decide", args=[approval.id, True])
    for body in bodies:
        await handle.signal("decide", body)
        with pytest.raises(WorkflowUpdateFailedError) as refusal:
            await handle.execute_update("submit_decision", body)
        assert refusal.value.cause.type in ("bad_decision", "unknown_approval")

    assert [open["id"] for open in (await handle.query("status"))["approvals"]] == [approval.id]
    assert shipped == []
    await handle.signal("decide", {"approval": approval.id, "approved": True})
    assert (await handle.result())["result"] == "shipped to prod"


async def test_an_old_decision_does_not_cover_the_same_call_made_again(deployment, deploy, shipped):
    deployment.script([call("deploy", target="prod"), call("deploy", target="prod"), "Done."])
    await deployment.serve(Agent("coder", tools=[deploy]))
    client = deployment.client
    task = await client.start("Ship it twice.")
    [first] = await deployment.approvals(task)
    await client.approve(task, first.id)
    await deployment.until(task, lambda status: status.approvals and status.approvals != [first])

    await client.approve(task, first.id)

    assert (await client.status(task)).state == "waiting"
    assert shipped == ["prod"]


@pytest.mark.usefixtures("patient_decisions")
async def test_edited_arguments_are_vetted_run_and_logged(deployment, deploy, shipped):
    task, approval = await ask_once(deployment, deploy)
    client = deployment.client

    with pytest.raises(OutlastError, match="target: Input should be a valid string"):
        await client.approve(task, approval.id, arguments={"target": 7})
    with pytest.raises(OutlastError, match="never there"):
        await client.approve(task, approval.id, arguments={"target": "forbidden"})
    await client.approve(task, approval.id, by="ops", reason="not yet", arguments={"target": "staging"})
    status = await client.wait(task)

    assert shipped == ["staging"]
    assert 'edited its arguments to {"target": "staging"}' in status.result
    [decision] = [entry.call.decision for entry in await client.log(task) if entry.call]
    assert (decision.by, decision.reason, decision.arguments) == ("ops", "not yet", {"target": "staging"})
    assert decision.at >= approval.opened_at


async def test_an_expired_approval_is_rejected(deployment, deploy, shipped):
    deployment.script([call("deploy", target="prod"), lambda request: request.last_result])
    await deployment.serve(Agent("coder", tools=[deploy], approval_timeout_s=0.2))

    status = await deployment.client.run("Ship it.")

    assert (status.result, shipped) == ("Not run: the approval expired before a person decided.", [])


async def test_a_predicate_gates_some_calls_and_a_broken_one_gates_all(deployment):
    @tool(needs_approval=lambda status: {"review": False, "done": True}[status])
    def move(status: str) -> str:
        return status

    deployment.script([call("move", status="review"), call("move", status="odd"), "Done."])
    await deployment.serve(Agent("coder", tools=[move]))
    task = await deployment.client.start("Move it.")

    [approval] = await deployment.approvals(task)

    assert approval.arguments == {"status": "odd"}
    assert [result.text for result in await deployment.results(task)] == ["review"]


async def test_a_wait_releases_the_sandbox_and_a_gated_shell_starts_none(deployment):
    deployment.configure(release_after_s=0.2)
    deployment.script(
        [
            call("shell", command="echo a > kept; touch /dev/shm/lost"),
            call("shell", command="ls . /dev/shm"),
            "Done.",
        ]
    )
    await deployment.serve(Agent("coder", tools=[shell.with_options(needs_approval=True)]))
    client = deployment.client
    task = await client.start("Work.")

    [first] = await deployment.approvals(task)
    assert deployment.sandboxes() == []
    await client.approve(task, first.id)
    status = await deployment.until(
        task, lambda status: status.sandbox and status.sandbox.state == "released"
    )
    assert deployment.sandboxes() == []
    await client.approve(task, status.approvals[0].id)
    await client.wait(task)

    listing = deployment.model.requests[-1].last_result
    assert "kept" in listing and "lost" not in listing
    assert "This is a new sandbox" in listing


async def test_a_gate_on_the_shell_covers_code_blocks(deployment):
    deployment.script(["```python\nprint(6 * 7)\n```", lambda request: f"{request.last_text} TERMINATE"])
    gated = shell.with_options(needs_approval=True)
    await deployment.serve(Agent("coder", code=CodeConversation(), tools=[gated]))
    task = await deployment.client.start("Multiply.")

    [approval] = await deployment.approvals(task)
    assert "print(6 * 7)" in approval.arguments["command"]
    await deployment.client.approve(task, approval.id)

    assert "42" in (await deployment.client.wait(task)).result


async def test_the_inbox_shows_long_arguments_whole_without_a_worker(deployment, deploy):
    target = "x" * 3_000_000
    deployment.script(lambda request: call("deploy", target=target if request.prompt == "long" else "short"))
    client = deployment.client
    async with deployment.serving(Agent("coder", tools=[deploy])):
        tasks = [await client.start(prompt) for prompt in ("short", "long")]
        for task in tasks:
            await deployment.approvals(task)
        [in_temporal] = (await (await deployment.handle(tasks[1])).query("status"))["approvals"]

    async def both():
        inbox = await client.approvals()
        return len(inbox) == 2 and inbox

    inbox = {approval.task: approval.arguments["target"] for approval in await until_async(both)}
    assert inbox == {tasks[0]: "short", tasks[1]: target}
    assert in_temporal["truncated"] and len(json.dumps(in_temporal)) < 2000


async def test_tools_changed_during_a_wait_replay_and_the_approval_covers_one_call(
    deployment, deploy, shipped
):
    @tool
    def tidy() -> str:
        shipped.append("tidied")
        return "tidied"

    deployment.script([call("deploy", target="prod") + call("tidy"), "Done."])
    client = deployment.client
    async with deployment.serving(Agent("coder", tools=[deploy, tidy])):
        task = await client.start("Ship it.")
        [approval] = await deployment.approvals(task)

    async with deployment.serving(Agent("coder", tools=[tidy.with_options(needs_approval=True), deploy])):
        await client.approve(task, approval.id)
        status = await deployment.until(task, lambda s: s.approvals and s.approvals[0].tool == "tidy")
        assert shipped == ["prod"]
        await client.approve(task, status.approvals[0].id)
        assert (await client.wait(task)).state == "completed"
    await deployment.replay(task)


async def test_more_gated_calls_than_are_asked_at_once(deployment, deploy, shipped):
    deployment.script([sum((call("deploy", target=str(n)) for n in range(40)), say()), "Done."])
    await deployment.serve(Agent("coder", tools=[deploy]))
    task = await deployment.client.start("Ship everywhere.")
    handle = await deployment.handle(task)

    for count, step in [(32, 1), (8, 33)]:
        status = await deployment.until(task, lambda s, at=(count, step): (len(s.approvals), s.step) == at)
        for approval in status.approvals:
            await handle.signal("decide", {"approval": approval.id, "approved": True})
    await handle.result()

    assert shipped == [str(n) for n in range(40)]


async def test_an_edit_that_cannot_be_checked_is_pending_and_holds_up_no_other_decision(
    deployment, deploy, shipped, monkeypatch
):
    monkeypatch.setattr("outlast.client.decisions.ANSWER_TIMEOUT_S", 2)

    def guardrail(target):
        if target == "staging":
            raise Outage("policy_down", "The policy server is away.")

    task, approval = await ask_once(deployment, deploy.with_options(guardrails=[guardrail]))

    assert await deployment.client.approve(task, approval.id, arguments={"target": "staging"}) is None

    await deployment.client.reject(task, approval.id)
    assert "refused this call" in (await deployment.client.wait(task)).result
    assert shipped == []


async def test_an_edit_sent_by_signal_rides_out_an_outage(deployment, deploy, shipped):
    outages = [Outage("policy_down", "The policy server is away.")] * (VET_ACTIVITY_ATTEMPTS + 1)

    def guardrail(target):
        if target == "staging" and outages:
            raise outages.pop()

    task, approval = await ask_once(deployment, deploy.with_options(guardrails=[guardrail]))

    edit = {"approval": approval.id, "approved": True, "arguments": {"target": "staging"}}
    await (await deployment.handle(task)).signal("decide", edit)

    await deployment.client.wait(task)
    assert (shipped, outages) == (["staging"], [])
    await deployment.replay(task)


async def test_a_failed_code_block_closes_the_approvals_of_those_after_it(deployment):
    deployment.script(["```sh\nfalse\n```\n```sh\ntrue\n```", "```sh\necho again\n```"])
    await deployment.serve(
        Agent("coder", code=CodeConversation(), tools=[shell.with_options(needs_approval=True)])
    )
    task = await deployment.client.start("Work.")
    first, _ = await deployment.approvals(task, 2)

    await deployment.client.approve(task, first.id)

    status = await deployment.until(
        task, lambda status: status.approvals and status.approvals[-1].call == "3.0"
    )
    assert [approval.arguments for approval in status.approvals] == [{"command": "echo again"}]
