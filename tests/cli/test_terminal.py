"""`run` with a person at the terminal."""

import threading
from datetime import UTC, datetime

import pytest
from rich.console import Console

from outlast import Agent, ask_user, tool, wait_for_event
from outlast.cli import views
from outlast.core.contracts import Approval
from outlast.testing import call, say
from tests.cli.support import AtTerminal, outlast, read_json, refusal
from tests.cli.test_tasks import HOSTILE, deploy
from tests.support.waiting import until_async


async def test_run_streams_and_asks(deployment, task):
    go_on = threading.Event()
    long_target = "".join(f"{number:04}" for number in range(500))
    calls = call("deploy", target=long_target) + call("deploy", target=HOSTILE) + call("deploy", target="c")
    deployment.script([say("Thinking", " aloud.").paced(go_on) + calls, "Anything else?", "Bye."])
    await deployment.serve(Agent("coder", tools=[deploy], human_input="before_finishing"))

    with AtTerminal("run", "Ship it", "--id", task) as terminal:
        await terminal.shows("Thinking")
        terminal.type("y\n")  # Before any question, so it approves nothing.
        await terminal.shows("y\n")
        go_on.set()

        await terminal.shows("Approve? [y/n]")
        assert long_target in terminal.text.replace("\n     │ ", "")
        terminal.type("\n")
        await terminal.shows("Approve? [y/n]")
        terminal.type("n\n")
        await terminal.shows("Why not?")
        terminal.type("wrong folder\n")

        await terminal.shows(r"\u001b]0;title")
        await terminal.shows("Approve? [y/n]")
        terminal.type("y\n")

        await terminal.shows("target: c")
        await terminal.shows("Approve? [y/n]")
        [last] = await deployment.approvals(task)
        await outlast("approve", task, last.id, "--by", "ops")
        await terminal.shows("settled elsewhere")
        await terminal.shows("approved by ops")

        await terminal.shows("Your message")
        terminal.type("No, thanks\n")
        await terminal.shows("Bye.")
        await terminal.shows("Your message")
        terminal.type("\n")
        assert await terminal.exit_code() == 0

    rejected, *shipped = await deployment.results(task)
    assert "wrong folder" in rejected.text
    assert [result.text for result in shipped] == [f"shipped to {HOSTILE}", "shipped to c"]
    assert deployment.model.requests[-1].last_text.endswith("No, thanks")
    assert terminal.text.replace("\n", "").isprintable()


async def test_the_general_agent_asks_only_at_a_terminal(deployment, task):
    ask = call("ask_user", question=f"Which? {HOSTILE}", choices=["Redis", "Postgres"])
    model = deployment.script([ask, "Done."])
    await deployment.serve()

    with AtTerminal("run", "Pick one", "--id", task) as terminal:
        await terminal.shows("2. Postgres")
        await terminal.shows("Your answer")
        terminal.type("\n")
        await terminal.shows("Your answer")
        terminal.type("2\n")
        assert await terminal.exit_code() == 0
    assert model.requests[-1].last_result.endswith("Postgres")
    assert terminal.text.replace("\n", "").isprintable()

    assert (await outlast("run", "Pick one", "--id", task)).stdout == "Done.\n"
    await outlast("run", "Pick one")
    assert ["ask_user" in request.tools for request in model.requests] == [True, True, False, False]


async def test_a_sub_agents_request_for_the_network_takes_one_key(deployment, task):
    @tool(needs_approval=True)
    def request_network(hosts: list[str]) -> str:
        """Ask for hosts."""
        return "Granted."

    def script(request):
        if request.results:
            return "Done."
        is_lead = "delegate" in request.tools
        return (
            call("delegate", agent="coder", task="Install") if is_lead else call("request_network", hosts=[])
        )

    deployment.script(script)
    coder = Agent("coder", tools=[request_network], sandbox_tools=False)
    await deployment.serve(Agent("lead", subagents=[coder], sandbox_tools=False))

    with AtTerminal("run", "Ship it", "--id", task) as terminal:
        await terminal.shows("coder, in coder-")
        await terminal.shows("Approve? [y/n]")
        [child] = (await deployment.client.status(task)).children
        assert f"{child.id}  coder" in (await outlast("status", task)).stdout
        assert [each["task"] for each in await until_async(lambda: read_json("approvals", task))] == [
            child.id
        ]
        terminal.type("y")
        assert await terminal.exit_code() == 0
    assert f"{child.id}  coder  completed: Install" in terminal.text
    assert [result.text for result in await deployment.results(child.id)] == ["Granted."]


async def test_labels_events_and_questions_without_a_terminal(deployment, task):
    model = deployment.script(
        [call("ask_user", question="When?"), call("wait_for_event", name="ci"), "Done."]
    )
    await deployment.serve(Agent("waiter", tools=[ask_user, wait_for_event], sandbox_tools=False))
    await outlast("start", "Wait", "--id", task, "--label", "team=a=b", "--label", "kind=")

    question = (await deployment.until(task, lambda status: status.question)).question
    how = f"outlast say {task} TEXT --reply-to {question.id}"
    assert how in (await outlast("status", task)).stdout

    async def is_in_the_inbox():
        shown = (await outlast("approvals", "--label", "team=a=b")).stdout
        return "When?" in shown and how in shown

    await until_async(is_in_the_inbox)
    [listed] = await read_json("approvals", task)
    assert (listed["type"], listed["id"], listed["text"]) == ("question", question.id, "When?")
    assert [each["id"] for each in await read_json("list", "--label", "team=a=b")] == [task]
    assert await read_json("list", "--label", "team=a") == []
    assert "KEY=VALUE" in await refusal("list", "--label", "team")
    assert "not JSON" in await refusal("send", task, "ci", "passed")
    assert "no open question" in await refusal("say", task, "Never", "--reply-to", "old")

    await outlast("send", task, "ci", "-", input='\ufeff{"passed":\r\n true}')
    await outlast("say", task, "Now", "--reply-to", question.id)
    assert (await deployment.client.wait(task)).state == "completed"
    answer, event = model.requests[-1].results
    assert answer.endswith("Now")
    assert '"passed":true' in event.replace(" ", "")
    assert "need a `verify`" in await refusal("start", "Try", "--attempts", 2)


@pytest.mark.acceptance
async def test_run_shows_its_attempts(deployment, task):
    deployment.script([call("shell", command="touch fixed"), "Done."])
    await deployment.serve()

    run = await outlast("run", "Fix it", "--id", task, "--attempts", 2, "--verify", "test -e fixed")
    assert run.stdout == "Done.\n"
    children = (await deployment.client.status(task)).children
    assert [child.id in run.stderr for child in children] == [True, True]
    assert "kept " in run.stderr


def test_an_approvals_notice_is_shown_as_text():
    fields = {"id": "1", "tool": "shell", "arguments": {}, "agent": "coder", "call": "1.0"}
    asked = Approval(**fields, opened_at=datetime.now(UTC), notice=f"Jobs were stopped. {HOSTILE}")
    *_, notice = views.approval(Console(), "task", asked)
    assert notice.plain.startswith("   ! Jobs were stopped.")
    assert notice.plain.isprintable()
