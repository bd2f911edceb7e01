"""Ids by their prefix, the exact request of a step, and `outlast shell`."""

import json

import pytest

from outlast import Agent, Model, ToolContext, tool
from outlast.agents.app import App
from outlast.core.contracts import TASK_WORKFLOW
from outlast.testing import call
from tests.cli.support import AtTerminal, outlast, read_json, refusal
from tests.support import docker


async def test_a_unique_prefix_serves_as_an_id(deployment, task):
    client = deployment.client
    for ending in ("Ab/1", "Ab/10", "ab-2", "c"):
        await client.start("Wait", id=f"{task}.{ending}")
    # Only Temporal knows this one, since no worker has begun it.
    await (await client.temporal()).start_workflow(
        TASK_WORKFLOW, {"prompt": "Wait"}, id=f"{task}.ab", task_queue=client.settings.task_queue
    )

    for given, meant in [("Ab/1", "Ab/1"), ("a", "ab-2"), ("ab", "ab")]:
        assert (await read_json("status", f"{task}.{given}"))["id"] == f"{task}.{meant}"
    assert f"{task}.Ab/1, {task}.Ab/10" in await refusal("cancel", f"{task}.A")
    assert "There is no task" in await refusal("log", f"{task}.d")
    assert f"{task}.ab-2 pauses" in (await outlast("pause", f"{task}.ab-")).stderr


@pytest.mark.parametrize(
    "api", ["responses", *(pytest.param(api, marks=pytest.mark.acceptance) for api in ("chat", "messages"))]
)
async def test_the_request_of_each_step_is_the_one_that_was_sent(deployment, task, api):
    @tool(enabled=lambda ctx: not ctx.files.exists("used"))
    def once(ctx: ToolContext) -> None:
        """Is offered until it has been used."""
        ctx.files.write_text("used", "")

    model = deployment.script([call("once"), call("handoff", agent="second"), "", "Done.", "Forked."])
    config = {"model": Model("some-model", api=api, options={"temperature": 0.5}), "sandbox_tools": False}
    await deployment.serve(
        Agent("first", "One.", tools=[once], handoffs=[Agent("second", "Two.", **config)], **config)
    )
    client = deployment.client
    status = await client.run("Go", id=task)
    fork = (await client.wait(await client.fork(task, status.step, say="Again"))).id

    steps = [entry.step for entry in await client.log(fork) if entry.kind == "model"]
    assert [await client.model_request(fork, step) for step in steps] == [
        each.body for each in model.requests
    ]
    assert json.loads((await outlast("request", task)).stdout) == model.requests[-2].body
    assert "Step 2 is not a reply" in await refusal("request", task, "--step", 2)


async def test_shell_is_a_throwaway_sandbox_at_a_step(deployment, task):
    deployment.setenv(DEPLOY_KEY="0123456789abcdef")
    deployment.script([call("shell", command="echo one > f"), call("shell", command="echo two > f"), "Done."])
    app = deployment.write_app("""
        from outlast import Agent, Sandbox
        coder = Agent("coder", secrets=["DEPLOY_KEY"], sandbox=Sandbox(setup=["echo set up > /tmp/s"]))
    """)
    await deployment.serve(*App.load(str(app)).agents.values())
    await deployment.client.run("Go", id=task)

    script = 'cat f /tmp/s -; echo "key=$DEPLOY_KEY" >&2; rm f; exit 5'
    ran = await outlast("shell", task, "--step", 2, "--app", app, "--", script, input="typed\n", code=5)
    assert (ran.stdout, ran.stderr) == ("one\nset up\ntyped\n", "key=\n")
    ran = await outlast("shell", task, "--", "cat", "-n", "f")
    assert ran.stdout.split() == ["1", "two"]
    assert "--app" in ran.stderr
    assert "no step 99" in await refusal("shell", task, "--step", 99)

    with AtTerminal("shell", task, "--app", app) as terminal:
        await terminal.shows("$ ")
        terminal.type("echo $(cat f) $(stty size)\r")
        await terminal.shows("two 40 100")
        terminal.type("exit 3\r")
        assert await terminal.exit_code() == 3
    assert deployment.sandboxes() == []


@pytest.mark.acceptance
async def test_on_docker_the_first_result_lists_the_programs_and_shell_works(deployment, task):
    deployment.configure(sandbox="docker", docker_image=docker.image())
    model = deployment.script(
        [call("shell", command="echo one > f") + call("shell", command="true"), "Done."]
    )
    await deployment.serve()
    await deployment.client.run("Go", id=task)

    assert "Installed" not in model.requests[0].instructions
    first, second = model.requests[1].results
    assert "python3" in first.partition("Installed: ")[2]
    assert "Installed" not in second
    assert (await outlast("shell", task, "--", "cat", "f")).stdout == "one\n"
