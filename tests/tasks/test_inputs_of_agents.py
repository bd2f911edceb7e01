"""What an agent is given: its instructions, its files after a handoff, and what people say."""

import subprocess

import pytest

from outlast import Agent, File, Git, Manifest, Model, OutlastError, ask_user, tool
from outlast.testing import call
from tests.cli.support import outlast, read_json, refusal
from tests.support.waiting import until_async
from tests.tasks.support import question_at


async def test_instructions_may_be_a_function_of_the_task(deployment):
    async def forgets_to_return(ctx):
        pass

    model = deployment.script(["Done."])
    await deployment.serve(
        Agent(
            "clerk", lambda ctx, agent: f"You are {agent.name} of {ctx.context['shop']}.", sandbox_tools=False
        ),
        Agent("mute", forgets_to_return, sandbox_tools=False),
    )

    assert (await outlast("run", "Hello", "--context", '{"shop": "Acme"}')).stdout == "Done.\n"
    assert "--context is not JSON" in await refusal("start", "Hello", "--context", "shop=Acme")
    assert "cloneable" in await refusal("start", "Hello", "--git", "file:///absent/shop")
    for agent, cause in [("clerk", "TypeError"), ("mute", "returned NoneType")]:
        error = (await deployment.client.run("Hello", agent=agent)).error
        assert error.kind == "bad_instructions" and cause in error.message
    assert [request.instructions for request in model.requests] == ["You are clerk of Acme."]


async def test_a_prompt_that_is_not_text_is_refused(deployment):
    with pytest.raises(OutlastError, match="must be text, not list"):
        await deployment.client.start([{"role": "user", "content": "Hello"}])


async def test_the_model_reads_nothing_that_an_input_guardrail_refuses(deployment):
    def no_cards(text):
        return "It holds a card number." if "4242" in text else None

    model = deployment.script([call("ask_user", question="Which order?"), "Done.", "Still done."])
    await deployment.serve(
        Agent("clerk", input_guardrails=[no_cards], tools=[ask_user], sandbox_tools=False),
        Agent("open", sandbox_tools=False),
    )
    client = deployment.client

    refused = await client.run("Charge 4242")
    await client.resume(refused.id)
    for status in (refused, await client.wait(refused.id)):
        assert status.error.kind == "input_refused" and "card number" in status.error.message
    assert not model.requests

    task = await client.start("Refund my order")
    await deployment.until(task, lambda status: status.question)
    await client.say(task, "The one paid with 4242")
    await client.wait(task)
    await client.resume(task, "I said 4242")
    status = await client.wait(task)
    assert (
        status.result == "Still done." and ["card number" in each for each in status.warnings] == [True] * 2
    )
    assert "4242" not in str(model.requests[-1].body)

    unguarded = await client.run("Charge 4242", agent="open")
    fork = await client.wait(await client.fork(unguarded.id, 0, agent="clerk"))
    assert fork.error.kind == "input_refused"


async def test_the_first_agents_input_guardrails_hold_after_a_handoff(deployment):
    def no_cards(text, ctx):
        return "It holds a card number." if ctx.deps in text else None

    model = deployment.script(
        [call("handoff", agent="clerk"), call("ask_user", question="Which order?"), "Done.", "Still done."]
    )
    await deployment.serve(
        Agent("triage", input_guardrails=[no_cards], deps="4242", handoffs=["clerk"], sandbox_tools=False),
        Agent("clerk", tools=[ask_user], sandbox_tools=False),
    )
    client = deployment.client

    task = await client.start("Refund my order")
    await deployment.until(task, lambda status: status.question)
    await client.say(task, "The one paid with 4242")
    await client.wait(task)
    await client.resume(task, "I said 4242")
    status = await client.wait(task)

    assert "4242" not in str(model.requests[-1].body)
    assert status.result == "Still done."
    assert ["card number" in each for each in status.warnings] == [True] * 2


async def test_a_later_agents_manifest_adds_what_is_missing_once(deployment, tmp_path):
    commit = "git add . && git -c user.name=A -c user.email=a@example.com commit -m First"
    subprocess.run(
        f"git init repo && cd repo && touch old.txt && {commit}", shell=True, cwd=tmp_path, check=True
    )
    url = (tmp_path / "repo").as_uri()
    theirs = {"rules/AGENTS.md": File("Be strict."), "plan.txt": File("theirs"), "repo": Git(url, depth=1)}
    model = deployment.script(
        [
            call("shell", command="rm repo/old.txt gone.txt"),
            call("handoff", agent="reviewer"),
            call("shell", command="cat rules/AGENTS.md plan.txt; ls repo; rm -r rules"),
            call("handoff", agent="coder"),
            call("handoff", agent="reviewer"),
            "Done.",
        ]
    )
    ours = {"plan.txt": File("ours"), "gone.txt": File(""), "repo": Git(url)}
    await deployment.serve(
        Agent("coder", manifest=Manifest(ours), handoffs=["reviewer"]),
        Agent("reviewer", manifest=Manifest(theirs), handoffs=["coder"]),
    )

    status = await deployment.client.run("Fix it.")

    assert status.result == "Done." and "plan.txt" in status.warnings[-1]
    assert "Be strict." in "".join(model.requests[2].user_texts)
    assert (
        "Be strict.ours" in model.requests[3].last_result and "old.txt" not in model.requests[3].last_result
    )
    assert [path for path in await deployment.client.entries(status.id) if path.endswith(("txt", "md"))] == [
        "plan.txt"
    ]
    fork = await deployment.client.fork(status.id, 0, agent="reviewer")
    await deployment.until(fork, lambda status: status.agent == "reviewer")
    assert await deployment.text(fork, "rules/AGENTS.md", step=1) == "Be strict."
    await deployment.client.wait(fork)


async def test_a_sub_agent_has_its_manifest_and_the_lead_gets_only_its_changes(deployment):
    scripts = {
        "Lead": [call("delegate", agent="helper", task="Help"), "Done."],
        "Help": [call("shell", command="cp rules.txt copy.txt"), "Copied."],
    }
    deployment.script(lambda request: scripts[request.prompt][request.turn])
    helper = Agent("helper", manifest=Manifest({"rules.txt": File("Be strict.")}))
    await deployment.serve(Agent("lead", subagents=[helper]))

    status = await deployment.client.run("Lead")

    assert list(await deployment.client.entries(status.id)) == ["copy.txt"]
    assert await deployment.text(status.id, "copy.txt") == "Be strict."


async def test_answers_and_refusals_outlast_compactions(deployment):
    @tool
    def read() -> str:
        return "x" * 3000

    gated = read.with_options(name="deploy", needs_approval=True)
    turns = [call("ask", question="Which port?"), call("deploy"), *[call("read")] * 14, "Done."]
    model = deployment.script(turns, summary="It read much.")
    tools = [ask_user.with_options(name="ask"), gated, read]
    await deployment.serve(Agent("a", tools=tools, sandbox_tools=False, model=Model(context_window=4000)))
    client = deployment.client

    task = await client.start("Set it up.")
    await deployment.until(task, lambda status: status.question)
    await client.say(task, "Use 8443.")
    [approval] = await deployment.approvals(task)
    await client.reject(task, approval.id, reason="Never on a Friday.")

    assert (await client.wait(task)).result == "Done."
    assert sum(request.is_compaction for request in model.requests) > 1
    last = "".join(model.requests[-1].user_texts)
    assert [last.count(words) for words in ("Which port?", "Use 8443.", "Never on a Friday.")] == [1, 1, 1]


@pytest.mark.parametrize("ends_by", ["cancel", "terminate"])
async def test_a_plain_resume_reads_a_waiting_message_before_it_runs_a_command_again(deployment, ends_by):
    model = deployment.script([call("shell", command="echo begun; sleep 600"), "Stopped."])
    await deployment.serve()
    client = deployment.client
    task = await client.start("Wait.")
    await deployment.until(task, lambda status: status.step == 1)

    await client.say(task, "Do not run that.")
    await getattr(await deployment.handle(task), ends_by)()
    await client.wait(task)
    await client.resume(task)

    await until_async(lambda: len(model.requests) == 2, 60)
    assert "Not run" in model.requests[1].last_result and "Do not run that." in model.requests[1].user_texts
    assert (await client.wait(task)).result == "Stopped."


async def test_a_second_empty_message_releases_nothing_that_was_not_shown(deployment):
    ran = []

    @tool
    def step(name: str, note: str = "") -> None:
        ran.append(name)

    deployment.script(
        [call("step", name="first"), call("step", name="second", note="x" * 200 + "!"), "Done."]
    )
    await deployment.serve(Agent("a", tools=[step], sandbox_tools=False, human_input="always"))
    task = await deployment.client.start("Work.")
    await deployment.until(task, lambda status: status.question)

    await outlast("say", task, "")
    await question_at(deployment, task, 2)
    assert "now asks: step" in await refusal("say", task, "")
    assert ran == ["first"]

    assert "x" * 200 + "!" in (await read_json("status", task))["question"]["text"]
    await outlast("say", task, "")
    await until_async(lambda: ran == ["first", "second"])
