"""`ask_user`, `sleep` and `wait_for_event`."""

import threading

import pytest

from outlast.agents import prompts
from outlast.testing import call
from tests.cli.support import AtTerminal
from tests.support.waiting import until_async
from tests.tasks.support import in_model_call
from tests.tasks.test_webhooks import events, receiver  # noqa: F401 (a fixture)
from tests.teams.support import by_prompt, delegating, member

ASK = call("ask_user", question="Which one?", choices=["red", "blue"])
EVENT = call("wait_for_event", name="ci")


async def texts(deployment, task):
    assert (await deployment.client.wait(task)).state == "completed"
    return [result.text for result in await deployment.results(task)]


@pytest.mark.acceptance
async def test_waits_hold_no_sandbox_and_survive_workers_and_continue_as_new(deployment):
    deployment.configure(release_after_s=0, max_history_events=30)
    touch = call("shell", command="echo . >> f; wc -l < f")
    deployment.script([touch + ASK, touch + EVENT, touch + call("sleep", seconds=86400), touch, "Done."])
    agent, client = member(sandbox_tools=True), deployment.client
    task = await client.start("Wait.")
    waits = [
        (lambda status: status.question, lambda: client.say(task, "blue")),
        (lambda status: status.waiting_for == "the event ci", lambda: client.send(task, "ci", {"ok": True})),
        (lambda status: (status.waiting_for or "").endswith("UTC"), lambda: client.say(task, "Wake up.")),
    ]

    for is_waiting, end_wait in waits:
        async with deployment.serving(agent):
            await deployment.until(task, is_waiting)
            status = await deployment.until(task, lambda status: status.sandbox.state == "released")
            assert (status.state, deployment.sandboxes()) == ("waiting", [])
            assert not (await (await deployment.handle(task)).describe()).raw_description.pending_activities
        await end_wait()

    async with deployment.serving(agent):
        results = await texts(deployment, task)
    assert results[1::2] == ["blue", '{"ok":true}', prompts.WAIT_INTERRUPTED]
    assert [text.split()[0] for text in results[::2]] == ["1", "2", "3", "4"]
    assert len(await deployment.histories(task)) > 3


@pytest.mark.acceptance
async def test_a_deadline_is_kept_through_continue_as_new(deployment):
    deployment.configure(max_history_events=10)
    deployment.script([call("wait_for_event", name="ci", timeout_s=3600), "Done."])
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("Wait.")
    before = await deployment.until(task, lambda status: status.waiting_for)
    handle = await deployment.handle(task)
    run = (await handle.describe()).run_id

    await client.send(task, "another")

    async def waits_in_a_new_run():
        return (await handle.describe()).run_id != run and (await client.status(task)).waiting_for

    assert await until_async(waits_in_a_new_run) == before.waiting_for
    await client.send(task, "ci", 1)
    assert await texts(deployment, task) == ["1"]


@pytest.mark.parametrize("max_history_events", [pytest.param(10, marks=pytest.mark.acceptance), 2000])
async def test_time_runs_out(deployment, max_history_events):
    deployment.configure(max_history_events=max_history_events)
    deployment.script(
        [call("sleep", seconds=0.3) + call("wait_for_event", name="ci", timeout_s=0.3), "Done."]
    )
    await deployment.serve(member())

    task = await deployment.client.start("Wait.")

    assert await texts(deployment, task) == ["Slept for 0.3 s.", prompts.NO_EVENT]
    _, reply, slept, timed_out, _ = await deployment.client.log(task)
    assert min((slept.at - reply.at).total_seconds(), (timed_out.at - slept.at).total_seconds()) >= 0.3


async def test_early_events_are_kept_in_order_and_each_counts_once(deployment):
    deployment.script([call("handoff", agent="coder"), EVENT + EVENT + EVENT, "Done."])
    client = deployment.client
    task = await client.start("Wait.")
    handle = await deployment.handle(task)
    await client.send(task, "ci", "first", id="1")
    await handle.signal("event", {"name": "ci", "data": "first", "id": "1"})
    await handle.signal("event", {"data": "It has no name."})
    await client.send(task, "other", "unread")
    await handle.signal("event", {"name": "ci", "data": ["second"]})
    await deployment.serve(member("first", handoffs=["coder"]), member())

    await deployment.until(task, lambda status: status.waiting_for and status.step == 5)
    await client.send(task, "ci")

    assert (await texts(deployment, task))[1:] == ['"first"', '["second"]', "null"]


async def test_a_message_from_before_a_question_is_not_its_answer(deployment):
    sent = threading.Event()
    deployment.script([ASK.after(sent), lambda request: request.last_text])
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("Ask.")
    await in_model_call(deployment, task)
    await client.say(task, "Be quick.")
    sent.set()

    question = (await deployment.until(task, lambda status: status.awaiting_input)).question
    await client.say(task, "red", reply_to=question.id)

    assert (question.text, question.choices) == ("Which one?", ["red", "blue"])
    assert await texts(deployment, task) == ["red"]
    assert (await client.status(task)).result == "Be quick."


async def test_the_root_shows_its_childrens_questions_oldest_first(deployment, receiver):  # noqa: F811
    shown = threading.Event()
    late = call("ask_user", question="Late?").after(shown)
    deployment.script(
        by_prompt(lead=[delegating("late", "middle")], middle=[delegating("ask")], ask=[ASK], late=[late])
    )
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead", labels={"team": "web"})
    first = (await deployment.until(task, lambda status: status.question)).question
    shown.set()
    status = await deployment.until(task, lambda status: status.children[0].state == "waiting")

    async def both_are_in_the_inbox():
        inbox = await client.questions(labels={"team": "web"})
        return {(each.text, each.root) for each in inbox} == {("Which one?", task), ("Late?", task)}

    await until_async(both_are_in_the_inbox)
    assert await client.questions(labels={"team": "other"}) == []
    assert status.question == first
    assert (await events(receiver, 1))["question.opened"]["question"]["id"] == first.id
    await client.say(task, "red")
    second = (await deployment.until(task, lambda s: s.question and s.question != first)).question
    await client.say(second.task, "yes", reply_to=second.id)

    assert [text.split()[0] for text in await texts(deployment, task)] == ["yes", "red"]
    assert "message" not in [entry.kind for entry in await client.log(task)]
    assert set(await events(receiver, 5)) == {"question.opened", "question.closed", "task.ended"}


@pytest.mark.acceptance
async def test_a_childs_question_is_answered_at_the_terminal(deployment):
    deployment.script(by_prompt(lead=[delegating("ask")], ask=[ASK]))
    await deployment.serve(member())

    with AtTerminal("run", "lead") as terminal:
        await terminal.shows("2. blue")
        await terminal.shows("Your answer")
        terminal.type("2\n")
        assert await terminal.exit_code() == 0

    assert deployment.model.requests[-1].last_result.startswith("blue")


async def test_a_message_right_after_the_answer_to_a_child_is_for_the_lead(deployment):
    deployment.script(by_prompt(lead=[delegating("ask")], ask=[ASK]))
    await deployment.serve(member())
    client = deployment.client
    task = await client.start("lead")
    await deployment.until(task, lambda status: status.question)
    await client.pause(task)  # So that the question still shows once it is answered.
    await deployment.until(task, lambda status: status.children[0].state == "paused")

    await client.say(task, "red")
    await client.say(task, "Then add tests.")
    await client.resume(task)

    assert await texts(deployment, task) == ["red\n\nIt changed no files."]
    assert (await client.status(task)).result == "Then add tests."
