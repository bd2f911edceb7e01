"""`say` with `interrupt` stops the reply or the command under way."""

import asyncio

from outlast import Agent, Sandbox, ask_user, tool
from outlast.testing import call, error, say
from tests.support.waiting import until_async
from tests.support.web_server import WebServer

LONG = "echo begun > kept; echo begun; sleep 600; touch never"


async def until_it_prints(deployment, task, text):
    async for update in deployment.client.watch(task):
        if update.type == "output" and text in update.text:
            return


async def test_a_command_is_stopped_and_what_it_did_is_kept(deployment):
    shipped = []
    ship = tool(lambda: shipped.append(1), name="ship")
    gated = tool(lambda: shipped.append(2), name="gated", needs_approval=True)
    later = call("shell", command="touch later") + call("ship") + call("gated")
    model = deployment.script([call("shell", command=LONG) + later, call("shell", command="ls"), "Done."])
    await deployment.serve(Agent("a", tools=[ship, gated]))
    task = await deployment.client.start("Go.")
    await until_it_prints(deployment, task, "begun")
    await deployment.client.say(task, "Stop that.", interrupt=True)

    assert (await deployment.client.wait(task)).result == "Done."
    stopped, *not_run, listing = await deployment.results(task)
    assert stopped.text.startswith("begun\n[a person interrupted the command")
    assert [each.text[:8] for each in not_run] == ["Not run:"] * 3 and shipped == []
    assert (listing.text, listing.notices) == ("kept\n", ())  # The sandbox is the same one.
    assert model.requests[1].last_text.endswith("Stop that.")
    await deployment.replay(task)


async def test_a_reply_is_stopped_and_counted(deployment, gate):
    replies = iter([say("Let me ", "think").paced(gate), "Done."])
    model = deployment.script(lambda request: next(replies))
    await deployment.serve(Agent("a", sandbox_tools=False))
    task = await deployment.client.start("Go.")
    await until_async(lambda: model.requests)
    await (await deployment.handle(task)).signal("say", {"text": "Just finish.", "interrupt": True})

    status = await deployment.client.wait(task)
    assert (status.result, status.usage.turns) == ("Done.", 1)
    assert status.usage.input_tokens > model.requests[1].tokens
    assert model.requests[1].last_text.endswith("Just finish.")


async def test_a_step_that_waits_for_its_next_retry_is_stopped(deployment):
    replies = iter([error(429, headers={"retry-after": "100"}), "Done."])
    deployment.script(lambda request: next(replies))
    await deployment.serve(Agent("a", sandbox_tools=False))
    task = await deployment.client.start("Go.")
    await deployment.until(task, lambda status: status.retrying)
    await deployment.client.say(task, "Try again now.", interrupt=True)

    assert (await deployment.until(task, lambda status: status.ended)).result == "Done."


async def test_with_no_text_the_task_waits_after_a_handoff_too_and_a_check_has_not_failed(deployment):
    check = "test -e ready || { echo checking; sleep 600; }"
    script = [call("handoff", agent="b"), "Done?", call("shell", command="touch ready"), "Done."]
    model = deployment.script(script)
    await deployment.serve(Agent("a", handoffs=["b"]), Agent("b", verify=check, verify_rounds=1))
    task = await deployment.client.start("Go.")
    await until_it_prints(deployment, task, "checking")
    await deployment.client.say(task, "", interrupt=True)

    assert (await deployment.until(task, lambda status: status.awaiting_input)).question.kind == "go_on"
    await deployment.client.say(task, "Make it ready.")
    assert (await deployment.client.wait(task)).result == "Done."
    told = "\n".join(model.requests[2].user_texts)
    assert f"A person interrupted `{check}`" in told and "It failed" not in told


async def test_two_stops_with_no_reply_between_them_are_two_questions(deployment, gate):
    replies = iter([say("Let me ", "think").paced(gate)] * 2 + ["Done."])
    model, client, asked = deployment.script(lambda request: next(replies)), deployment.client, []
    await deployment.serve(Agent("a", sandbox_tools=False))
    task = await client.start("Go.")
    for stop in (1, 2):
        await until_async(lambda stop=stop: len(model.requests) == stop)
        await client.say(task, "", interrupt=True)
        asked.append((await deployment.until(task, lambda status: status.awaiting_input)).question.id)
        await client.say(task, "", reply_to=asked[-1])

    assert (await client.wait(task)).result == "Done." and len(set(asked)) == 2


async def test_with_no_text_new_attempts_wait_for_the_message_and_all_read_it(deployment, gate):
    model = deployment.script(lambda request: say("Done.").after(gate))
    await deployment.serve(Agent("a", verify="true"))
    task = await deployment.client.start("Go.", attempts=2)
    await until_async(lambda: len(model.requests) == 2)
    await deployment.client.say(task, "", interrupt=True)

    status = await deployment.until(task, lambda status: status.question)
    assert status.question.task == task and [child.state for child in status.children] == ["cancelled"] * 2
    await deployment.client.say(task, "Another way.")
    await until_async(lambda: len(model.requests) == 4)
    gate.set()

    assert (await deployment.client.wait(task)).result == "Done."
    assert all(request.last_text.endswith("Another way.") for request in model.requests[2:])
    await deployment.replay(task)


async def test_an_approval_and_a_question_are_withdrawn(deployment):
    ship = tool(lambda: "shipped", name="ship", needs_approval=True)
    model = deployment.script([call("ship"), call("ask_user", question="Where?"), "Done."])
    await deployment.serve(Agent("a", tools=[ship, ask_user], sandbox_tools=False))
    task = await deployment.client.start("Go.")
    await deployment.approvals(task)
    await deployment.client.say(task, "Ask first.", interrupt=True)
    assert not (await deployment.until(task, lambda status: status.question)).approvals
    await deployment.client.say(task, "Never mind.", interrupt=True)

    assert (await deployment.client.wait(task)).result == "Done."
    assert (await deployment.results(task))[0].text.startswith("Not run")
    assert model.requests[-1].last_text.endswith("Never mind.")


async def test_a_function_that_has_begun_finishes_and_is_reported_truly(deployment):
    has_begun, may_return = asyncio.Event(), asyncio.Event()

    @tool
    async def pay() -> str:
        has_begun.set()
        await may_return.wait()
        return "paid"

    deployment.script([call("pay"), "Done."])
    await deployment.serve(Agent("a", tools=[pay], sandbox_tools=False))
    task = await deployment.client.start("Go.")
    await until_async(has_begun.is_set)
    await deployment.client.say(task, "Do not pay.", interrupt=True)
    may_return.set()

    await deployment.client.wait(task)
    assert [each.text for each in await deployment.results(task)] == ["paid"]


async def test_a_command_that_has_written_outside_says_so(deployment, tmp_path):
    web_server = deployment.cleanup.enter_context(WebServer(tmp_path))
    post = f"curl -s -d x {web_server.url}/; {LONG}"
    deployment.script([call("shell", command=post), "Done."])
    await deployment.serve(Agent("a", sandbox=Sandbox(network=[web_server.host])))
    task = await deployment.client.start("Go.")
    await until_it_prints(deployment, task, "begun")
    await deployment.client.say(task, "Stop.", interrupt=True)

    assert "outcome unknown" in (await deployment.client.wait(task)).warnings[0]
    assert "outside the workspace" in (await deployment.results(task))[0].full_text
    assert await deployment.text(task, "kept") == "begun\n"


async def test_sub_agents_at_work_are_cancelled_and_finished_ones_merged(deployment):
    def reply(request):
        first = {
            "Go.": call("delegate", agent="b", task="Quick.") + call("delegate", agent="b", task="Slow."),
            "Quick.": call("shell", command="touch quick"),
            "Slow.": call("shell", command=LONG),
        }
        return "Done." if request.turn else first[request.prompt]

    deployment.script(reply)
    await deployment.serve(Agent("a", subagents=["b"]), Agent("b"))
    task = await deployment.client.start("Go.")
    await deployment.until(task, lambda status: "completed" in [child.state for child in status.children])
    await deployment.client.say(task, "That is enough.", interrupt=True)

    status = await deployment.client.wait(task)
    assert [child.state for child in status.children] == ["completed", "cancelled"]
    assert await deployment.text(task, "quick") == ""


async def test_the_next_worker_stops_a_command_that_it_has_joined(deployment):
    deployment.script([call("shell", command=f"echo once >> log; {LONG}"), "Done."])
    worker = await deployment.spawn()
    task = await deployment.client.start("Go.")
    await until_it_prints(deployment, task, "begun")
    worker.kill()
    await deployment.client.say(task, "Stop.", interrupt=True)
    await deployment.spawn()

    assert (await deployment.client.wait(task)).result == "Done."
    assert await deployment.text(task, "log") == "once\n"
