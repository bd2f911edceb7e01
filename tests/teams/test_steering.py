"""The root is the team's one address."""

import threading

import pytest

from outlast import delegate
from outlast.testing import call
from outlast.workflows.children import MAX_REPORTED_WAITS
from tests.support.waiting import until_async
from tests.tasks.support import in_model_call
from tests.teams.support import by_prompt, delegating, files_of, member, states, write


@pytest.mark.parametrize("handed_off", [False, True])
async def test_the_root_takes_the_decisions_of_every_level(deployment, handed_off):
    lead = [call("handoff", agent="coder")] * handed_off + [delegating("middle", "refused")]
    deployment.script(
        by_prompt(lead=lead, middle=[delegating("approved")], approved=[call("ship")], refused=[call("ship")])
    )
    await deployment.serve(member(), member("first", handoffs=["coder"]))
    client = deployment.client
    task = await client.start("lead", agent="first" if handed_off else "coder")

    deep, near = await deployment.approvals(task, 2)
    status = await client.status(task)
    assert status.state == "waiting" and near.task == status.children[1].id
    assert (await client.status(deep.task)).root == task
    await client.approve(task, deep.id, by="ann")
    await client.reject(near.task, near.id, reason="Not today")

    await client.wait(task)
    *_, approved, refused = await deployment.results(task)
    assert approved.text.startswith("shipped") and "Not today" in refused.text
    assert (await client.reject(task, deep.id)).by == "ann"


async def test_a_delegation_can_need_approval(deployment):
    deployment.script(by_prompt(lead=[delegating("one", "two")]))
    await deployment.serve(member(tools=[delegate.with_options(needs_approval=True)]))
    client = deployment.client
    task = await client.start("lead")

    one, two = await deployment.approvals(task, 2)
    await client.reject(task, two.id)
    await client.approve(task, one.id, arguments={"agent": "coder", "task": "edited"})

    assert [child.title for child in (await client.wait(task)).children] == ["edited"]


async def test_hooks_run_once_for_a_call_that_waits(deployment):
    before, after = [], []
    deployment.script(by_prompt(lead=[delegating("one", "two") + call("wait_for_event", name="ci")]))
    hooks = {"before_tool": lambda tool: before.append(tool), "after_tool": lambda tool: after.append(tool)}
    await deployment.serve(member(**hooks))
    client = deployment.client
    task = await client.start("lead")

    await deployment.until(task, lambda status: status.waiting_for)
    await client.send(task, "ci")

    await client.wait(task)
    assert before == after == ["delegate", "delegate", "wait_for_event"]


async def test_a_child_that_is_resumed_by_itself_takes_its_childrens_decisions(deployment):
    middle = ["Done.", delegating("leaf")]
    deployment.script(by_prompt(lead=[delegating("middle")], middle=middle, leaf=[call("ship")]))
    await deployment.serve(member())
    client = deployment.client
    [child] = (await client.run("lead")).children

    await client.resume(child.id, "Ship it too.")
    [approval] = await deployment.approvals(child.id)
    await client.approve(approval.task, approval.id)

    assert (await client.wait(child.id)).result.startswith("shipped")


async def test_a_pause_reaches_every_level(deployment):
    go = threading.Event()
    model = deployment.script(
        by_prompt(lead=[delegating("middle")], middle=[delegating("leaf")], leaf=[write("a", "1").after(go)])
    )
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead")
    await until_async(lambda: model.request_count == 3)
    [middle] = (await client.status(task)).children
    [leaf] = (await client.status(middle.id)).children
    await in_model_call(deployment, leaf.id)

    await client.pause(task)

    async def leaf_was_told():
        events = (await (await deployment.handle(leaf.id)).fetch_history()).events
        return any(event.HasField("workflow_execution_signaled_event_attributes") for event in events)

    await until_async(leaf_was_told)
    go.set()
    assert (await deployment.until(leaf.id, lambda status: status.state == "paused")).step == 1
    await deployment.until(task, lambda status: [status.state, *states(status)] == ["paused"] * 2)
    await client.resume(task)
    assert (await client.wait(task)).state == "completed"
    assert await files_of(client, task) == {"a": "1"}


@pytest.mark.parametrize("how", ["cancel", pytest.param("terminate", marks=pytest.mark.acceptance)])
async def test_the_end_of_the_root_reaches_every_level_and_a_resume_repeats_nothing(deployment, how):
    model = deployment.script(
        by_prompt(
            lead=[delegating("middle")], middle=[delegating("leaf")], leaf=[write("a", "1"), call("ship")]
        )
    )
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead")
    [approval] = await deployment.approvals(task)

    await getattr(await deployment.handle(task), how)()

    assert [(await client.wait(each)).state for each in (task, approval.task)] == ["cancelled"] * 2
    assert states(await client.status(task)) == ["cancelled"]
    await client.resume(task)
    [again] = await deployment.approvals(task)
    assert again.task == approval.task
    await client.approve(task, again.id)
    assert (await client.wait(task)).usage.turns == model.request_count == 7
    assert await files_of(client, task) == {"a": "1"}


async def test_children_that_a_message_cuts_off_are_named_and_still_count(deployment):
    model = deployment.script(by_prompt(lead=[delegating("wait")], wait=[write("a", "1"), call("ship")]))
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead")
    [approval] = await deployment.approvals(task)
    await client.cancel(task)
    await client.wait(task)

    await client.resume(task, "Never mind.")

    assert (await client.wait(task)).usage.turns == model.request_count == 4
    [result] = await deployment.results(task)
    assert f"nothing was merged. Task {approval.task} has its files" in result.text


async def test_one_child_is_cancelled_and_a_message_waits_for_the_lead(deployment):
    deployment.script(by_prompt(lead=[delegating("wait", "fine")], wait=[call("ship")]))
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead")
    [approval] = await deployment.approvals(task)

    await client.say(task, "Skip the first part.")
    await client.cancel(approval.task)

    status = await client.wait(task)
    assert (status.result, states(status)) == ("Skip the first part.", ["cancelled", "completed"])


@pytest.mark.acceptance
async def test_the_root_continues_as_new_between_its_children(deployment):
    deployment.configure(max_history_events=10)
    deployment.script(by_prompt(lead=[delegating("a", "b")], a=[call("ship")], b=[write("b", "1")]))
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead")

    [approval] = await deployment.approvals(task)
    await client.approve(task, approval.id)

    assert states(await client.wait(task)) == ["completed"] * 2
    assert await files_of(client, task) == {"b": "1"}


@pytest.mark.acceptance
async def test_a_cancel_stops_the_childrens_commands_and_removes_their_sandboxes(deployment):
    deployment.script(by_prompt(lead=[delegating("run", "run")], run=[call("shell", command="sleep 600")]))
    await deployment.serve(member(sandbox_tools=True))
    task = await deployment.client.start("lead")
    await until_async(lambda: len(deployment.sandboxes()) == 2, 60)

    await deployment.client.cancel(task)

    assert states(await deployment.client.wait(task)) == ["cancelled"] * 2
    assert deployment.sandboxes() == []


async def test_a_child_that_is_paused_by_its_own_id_stays_paused(deployment):
    deployment.script(by_prompt(lead=[delegating("child")], child=[call("ship")]))
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead")
    [approval] = await deployment.approvals(task)
    await client.pause(approval.task)
    await deployment.until(task, lambda status: states(status) == ["paused"])

    await client.approve(task, approval.id)

    assert (await deployment.until(approval.task, lambda status: not status.approvals)).state == "paused"
    await client.resume(approval.task)
    assert (await client.wait(task)).result.startswith("shipped")


@pytest.mark.parametrize(
    "wait", [call("sleep", seconds=0.01), call("wait_for_event", name="ci", timeout_s=0.01)]
)
async def test_a_childs_waits_do_not_fill_its_leads_history(deployment, wait):
    deployment.script(by_prompt(lead=[delegating("child")], child=[*[wait] * 9, call("ship")]))
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead")

    [approval] = await deployment.approvals(task)
    events = (await (await deployment.handle(task)).fetch_history()).events
    reports = sum(event.HasField("workflow_execution_signaled_event_attributes") for event in events)
    assert reports <= 2 * MAX_REPORTED_WAITS + 3
    await client.approve(task, approval.id)
    assert (await client.wait(task)).state == "completed"
