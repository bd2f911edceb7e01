"""A message that was accepted is read once, and an answer releases only what its sender saw."""

import asyncio
import threading

import pytest
from pydantic import BaseModel
from temporalio.api.history.v1 import HistoryEvent

from outlast import Agent, Client, OutlastError, ask_user, tool, wait_for_event
from outlast.engine import signals
from outlast.storage.stores.directory import DirectoryStore
from outlast.testing import call, say
from tests.cli.support import outlast, refusal
from tests.support.waiting import until_async
from tests.tasks.support import heard, in_model_call, new_id, question_at, start
from tests.web import support as web

deploy = tool(lambda: "shipped", name="deploy", needs_approval=True)


async def refused(sending):
    with pytest.raises(OutlastError) as error:
        await sending
    return error.value.kind


async def test_what_was_sent_with_no_worker_outlasts_a_terminate_and_a_cancel(deployment):
    deployment.script("Done.")
    client = deployment.client
    task = await client.start("Work.")
    handle = await deployment.handle(task)

    await client.say(task, "one")
    await handle.signal("say", {"text": "two"})
    await handle.terminate()
    await client.resume(task, "three")
    await handle.signal("say", {"text": "four"})
    await client.cancel(task)
    await client.resume(task, "five")
    await client.say(task, "six")
    await handle.terminate()

    sent = ["one", "two", "three", "four", "five", "six"]
    assert [action.text for action in await client.pending(task)] == sent
    await client.resume(task)
    await deployment.serve(Agent("coder"))
    await client.wait(task)
    assert await heard(deployment, task) == sent
    assert deployment.model.requests[-1].user_texts == ["Work.", *sent]


async def test_the_message_of_a_resume_outlasts_a_cancel_that_a_worker_carries_out(deployment):
    deployment.script([call("deploy"), "Done."])
    agent, client = Agent("coder", tools=[deploy]), deployment.client
    async with deployment.serving(agent):
        task = await client.start("Work.")
        await deployment.approvals(task)
    await (await deployment.handle(task)).terminate()
    await client.resume(task, "Do not ship.")
    await client.cancel(task)

    await deployment.serve(agent)
    assert (await client.wait(task)).state == "cancelled"
    await client.resume(task)

    assert (await client.wait(task)).result == "Done."
    assert await heard(deployment, task) == ["Do not ship."]
    assert [result.text[:7] for result in await deployment.results(task)] == ["Not run"]


async def test_a_services_task_that_no_worker_has_begun_can_be_resumed(deployment):
    deployment.script("Done.")
    client = deployment.client
    handle = await start(deployment, {"prompt": "Work.", "files": {"a.txt": "kept"}})
    await client.say(handle.id, "x" * 5000)
    await handle.terminate()

    await client.resume(handle.id)
    await deployment.serve(Agent("coder"))

    await client.wait(handle.id)
    assert await heard(deployment, handle.id) == ["x" * 5000]
    assert await deployment.text(handle.id, "a.txt") == "kept"


async def test_a_service_that_starts_a_terminated_task_again_loses_no_signal(deployment):
    deployment.script([call("wait_for_event", name="built"), "Done."])
    agent, given = Agent("coder", tools=[wait_for_event]), {"prompt": "Work."}
    async with deployment.serving(agent):
        handle = await start(deployment, given)
        await deployment.until(handle.id, lambda status: status.waiting_for)
    await handle.signal("event", {"name": "built", "data": 7})
    await handle.signal("say", {"text": "one"})
    await handle.terminate()
    second = await start(
        deployment, given, id=handle.id, start_signal="say", start_signal_args=[{"text": "two"}]
    )
    await second.terminate()
    temporal = await deployment.client.temporal()

    async def both_are_listed():
        return (await temporal.count_workflows(f"WorkflowId='{handle.id}'")).count == 2

    await until_async(both_are_listed)
    await deployment.serve(agent)
    await (await start(deployment, given, id=handle.id)).result()

    assert await heard(deployment, handle.id) == ["one", "two"]
    assert [result.text for result in await deployment.results(handle.id)] == ["7"]


async def test_a_message_is_heard_though_the_store_refuses_as_it_arrives(deployment, monkeypatch):
    deployment.script(["A draft.", lambda request: request.last_text])
    await deployment.serve(Agent("coder", human_input="before_finishing"))
    client, refusals = deployment.client, []
    task = await client.start("Write.")
    await question_at(deployment, task, 1)

    def refuse(*_, **__):
        refusals.append(1)
        raise OutlastError("store_refused", "403 Forbidden")

    with monkeypatch.context() as patch:
        for name in ("get", "create", "list"):
            patch.setattr(DirectoryStore, name, refuse)
        await client.say(task, "Shorter.")
        await until_async(lambda: len(refusals) >= 3)  # The client's one try, and the worker's.

    assert (await question_at(deployment, task, 2)).text == "Shorter."


async def test_a_message_with_an_id_is_heard_once_by_every_way_in(deployment):
    deployment.configure(tokens=web.NAMED_TOKENS)
    deployment.script([call("deploy"), "Done.", "Done again."])
    await deployment.serve(Agent("coder", tools=[deploy]))
    client, text = deployment.client, "Mind the tests. " * 100
    task = await client.start("Work.")
    [approval] = await deployment.approvals(task)

    await asyncio.gather(*(client.say(task, text, id="m1") for _ in range(3)))
    await (await deployment.handle(task)).signal("say", {"text": text, "id": "m1"})
    await outlast("say", task, text, "--id", "m1")
    assert "other content" in await refusal("say", task, "Other.", "--id", "m1")
    async with web.Desk() as desk:
        assert (await desk.post("say", task, text=text, id="m1")).status_code == 204
        assert web.refusal(await desk.post("say", task, text="Other.", id="m1")) == (409, "id_reused")
    await client.approve(task, approval.id)
    await client.wait(task)

    await client.say(task, text, id="m1")  # No error: the sender learns that it was accepted.
    assert await refused(client.resume(task, "Other.", message_id="m1")) == "id_reused"
    await client.resume(task, "More.", message_id="m2")
    await client.wait(task)
    await outlast("resume", task, "More.", "--message-id", "m2")
    assert (await client.wait(task)).result == "Done again."
    assert await heard(deployment, task) == [text, "More."]


async def test_of_two_racing_messages_with_one_id_the_loser_is_told(deployment):
    client = deployment.client
    task = await client.start("Work.")

    outcomes = await asyncio.gather(
        *(client.say(task, text, id="m") for text in "ab"), return_exceptions=True
    )

    [stands] = [action.text for action in await client.pending(task) if action.action == "say"]
    kinds = {text: outcome and outcome.kind for text, outcome in zip("ab", outcomes, strict=True)}
    assert (kinds.pop(stands), *kinds.values()) == (None, "id_reused")


async def test_a_resume_whose_task_ends_meanwhile_starts_it_again(deployment, gate, monkeypatch):
    deployment.script([say("Done.").after(gate), lambda request: request.last_text])
    await deployment.serve(Agent("coder"))
    client = deployment.client
    task, signal = await client.start("Work."), client._signal
    await in_model_call(deployment, task)

    async def slowly(task, name, *body):
        if name == "resume":
            gate.set()
            await client.wait(task)
        return await signal(task, name, *body)

    monkeypatch.setattr(client, "_signal", slowly)
    await client.resume(task, "More.")

    assert (await client.wait(task)).result == "More."
    assert await heard(deployment, task) == ["More."]


@pytest.mark.parametrize("opening", [[], [call("handoff", agent="b")]], ids=["root", "child"])
async def test_a_second_go_on_releases_nothing(deployment, opening):
    ran, may_finish = [], threading.Event()

    @tool
    def step(name: str) -> None:
        ran.append(name)
        may_finish.wait(60)

    deployment.script([*opening, call("step", name="seen"), call("step", name="unseen"), "Done."])
    asking = Agent("b", tools=[step], human_input="always")
    agents, client = (Agent("a", handoffs=["b"]), asking) if opening else (asking,), deployment.client
    async with deployment.serving(*agents):
        task = await client.start("Work.")
        first = await question_at(deployment, task, len(opening) + 1)
    handle = await deployment.handle(task)

    await client.say(task, "", by="one")
    await client.say(task, " ", by="with no worker")
    await deployment.serve(*agents)
    await until_async(lambda: ran)
    await handle.signal("say", {"text": "", "by": "during the call"})
    may_finish.set()
    second = await question_at(deployment, task, len(opening) + 2)
    assert await refused(client.say(task, "", reply_to=first.id)) == "question_closed"
    assert await client.pending(task) == []
    await handle.signal("say", {"text": "", "by": "late", "reply_to": first.id})
    await client.say(task, "Not that one.", reply_to=second.id)

    await question_at(deployment, task, len(opening) + 3)
    assert (first.kind, first.text, second.text, ran) == ("go_on", "step: seen", "step: unseen", ["seen"])


def test_a_signal_that_came_during_a_workflow_task_answers_what_was_shown_before_it():
    def shown(at, question):
        event = HistoryEvent(event_time={"seconds": at})
        event.workflow_properties_modified_event_attributes.upserted_memo.fields["status"].data = question
        return event

    def said(at):
        return HistoryEvent(
            event_time={"seconds": at}, workflow_execution_signaled_event_attributes={"signal_name": "say"}
        )

    found = signals._signals([HistoryEvent(), shown(1, b"first"), shown(3, b"second"), said(2), said(4)])

    assert [signal.status.data for signal in found] == [b"first", b"second"]


async def test_a_new_run_shows_the_open_question_from_its_start(deployment):
    """Or an answer that comes between two runs would answer nothing."""
    deployment.configure(max_history_events=20)
    deployment.script([call("ask_user", question="Which?"), lambda request: request.last_result])
    await deployment.serve(Agent("coder", tools=[ask_user]))
    client = deployment.client
    task = (await start(deployment, {"prompt": "Work.", "labels": {"team": "web"}})).id
    question = await question_at(deployment, task, 1)
    handle = await deployment.handle(task)
    asking = (await handle.describe()).run_id

    async def has_continued():
        await handle.signal("resume")
        return (await handle.describe()).run_id != asking

    await until_async(has_continued)

    started = (await handle.fetch_history()).events[0].workflow_execution_started_event_attributes
    assert question.id.encode() in started.memo.fields["status"].data
    assert (await (await handle.describe()).memo()).items() >= {
        "title": "Work.",
        "labels": {"team": "web"},
    }.items()
    await client.say(task, "That one.")
    assert (await client.wait(task)).result == "That one."


async def test_only_the_first_answer_is_the_answer(deployment, gate):
    ask = call("ask_user", question="Which?", choices=["a", "b"])
    deployment.script([ask.after(gate), call("ask_user", question="Sure?"), "Done."])
    agent, client = Agent("coder", tools=[ask_user]), deployment.client
    async with deployment.serving(agent):
        task = await client.start("Work.")
        await in_model_call(deployment, task)
        await client.say(task, "too early")
        gate.set()
        first = await question_at(deployment, task, 1)

    await client.say(task, "a")
    await client.say(task, "b", reply_to=first.id)
    await deployment.serve(agent)
    assert (await question_at(deployment, task, 2)).text == "Sure?"
    await client.say(task, "yes")

    await client.wait(task)
    assert (first.kind, first.choices) == ("question", ["a", "b"])
    assert [result.text for result in await deployment.results(task)] == ["a", "yes"]
    assert await heard(deployment, task) == ["too early", "b"]


async def test_whoever_is_asked_to_accept_an_answer_sees_it(deployment):
    class Report(BaseModel):
        text: str

    long = "word " * 2000
    deployment.script([call("handoff", agent="b"), Report(text=long).model_dump_json()])
    await deployment.serve(
        Agent("a", handoffs=["b"]), Agent("b", output=Report, human_input="before_finishing")
    )
    client = deployment.client
    task = await client.start("Write.")

    question = await question_at(deployment, task, 2)

    status, queried = await client.status(task), await (await deployment.handle(task)).query("status")
    assert (question.kind, status.answer, status.result) == ("accept", {"text": long}, None)
    assert queried["answer"].startswith('{"text":"word word')
    assert "word word" in (await outlast("status", task)).stdout
    await client.say(task, "", reply_to=question.id)
    assert (await client.wait(task)).result == {"text": long}


async def test_a_follow_up_gets_the_whole_turn_limit(deployment):
    note = tool(lambda: "noted", name="note")
    deployment.script(lambda request: "Done." if request.turn % 2 else call("note"))
    await deployment.serve(Agent("coder", tools=[note], max_turns=2, human_input="before_finishing"))
    client = deployment.client
    task = await client.start("Work.")

    await question_at(deployment, task, 2)
    await client.say(task, "While it waits.")
    await question_at(deployment, task, 4)
    await client.cancel(task)
    await client.resume(task, "After a cancel.")
    await question_at(deployment, task, 6)
    await client.say(task, "")
    await client.wait(task)
    await client.resume(task, "After its end.")

    await question_at(deployment, task, 8)


async def test_another_agent_goes_on_with_a_completed_task(deployment):
    deployment.script(lambda request: "By b." if "You are b." in request.instructions else "By a.")
    await deployment.serve(Agent("a", max_turns=1), Agent("b", "You are b."))
    client = deployment.client
    task = (await client.run("Work.")).id

    for _ in range(2):  # The second finds nothing left to do.
        await client.resume(task, agent="b")
        status = await client.wait(task)
        assert (status.agent, status.result, status.usage.turns) == ("b", "By b.", 2)
    await outlast("resume", task, "--agent", "a")

    assert (await client.wait(task)).result == "By a."


async def test_a_client_with_another_store_is_told_and_cuts_nothing(deployment, tmp_path):
    deployment.script([call("deploy"), "Done."])
    await deployment.serve(Agent("coder", tools=[deploy]))
    client, other = deployment.client, Client(store=str(tmp_path / "another"))
    task = await client.start("Work.")
    [approval] = await deployment.approvals(task)

    assert await refused(other.say(task, "x" * 5000)) == "wrong_store"
    assert await refused(other.resume(task, "x" * 5000)) == "wrong_store"
    await other.say(task, "Short ones need no store.")
    await other.approve(task, approval.id)
    await client.wait(task)

    assert await refused(other.resume(task, "More.")) == "wrong_store"
    assert await heard(deployment, task) == ["Short ones need no store."]
    assert list(other.store.list("tasks/")) == []


async def test_what_is_not_json_is_refused_with_its_cause(deployment):
    client, circular = deployment.client, []
    circular.append(circular)
    task = await client.start("Work.")

    for bad in (object(), float("nan"), "\ud800", circular):
        assert await refused(client.send(task, "built", {"x": bad})) == "bad_input"
        assert await refused(client.approve(task, "0" * 16, arguments={"x": bad})) == "bad_input"
        assert await refused(client.start("Work.", context={"x": bad})) == "bad_input"
    assert await refused(client.say(task, "Hello.", id="x" * 201)) == "bad_input"
    assert await refused(client.say(new_id(), "Hello.")) == "unknown_task"
    assert [action.action for action in await client.pending(task)] == ["start"]
