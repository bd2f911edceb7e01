"""MCP tools in whole tasks."""

import pytest

from outlast import Agent, MCPServer, tool
from outlast.testing import call, say
from tests.mcp_tools.conftest import over, spec
from tests.mcp_tools.test_server import PNG, text
from tests.support.waiting import until_async


def agent(*tools):
    return Agent("clerk", tools=tools, sandbox_tools=False)


@over("stdio", "http")
async def test_checks_approvals_results_and_a_crash_in_mid_call(host, deployment):
    host.offer(spec("drop", ["table"], table={"type": "string"}), "answer", "crash", "echo")
    image = {"type": "image", "data": PNG, "mime_type": "image/png"}
    model = deployment.script(
        [
            call("drop", table=7) + call("drop", table="users") + call("drop", table="logs"),
            call("answer", content=[image], structured_content={"width": 1})
            + call("answer", content=[text("No such row.")], is_error=True),
            call("crash"),
            call("echo"),
            say("Done."),
        ]
    )
    server = host.client(
        needs_approval=lambda tool: tool == "drop",
        guardrails=[lambda table="": "Not the users." if table == "users" else None],
    )
    await deployment.serve(agent(server))
    task = await deployment.client.start("Tidy up.")

    [approval] = await deployment.approvals(task)
    assert (approval.arguments, host.noted("calls")) == ({"table": "logs"}, [])
    await deployment.client.approve(task, approval.id)
    if host.process:
        down = await deployment.until(task, lambda status: status.retrying)
        assert "cannot be reached" in down.retrying.why
        await host.start()
    status = await deployment.client.wait(task)

    assert (status.state, status.result) == ("completed", "Done.")
    invalid, guarded, dropped, picture, failed, crashed, echoed = await deployment.results(task)
    assert "table: 7 is not of type 'string'" in invalid.text and "Not the users." in guarded.text
    assert (dropped.text, echoed.text) == ('drop got {"table": "logs"}', "echo got {}")
    assert (picture.text, model.requests[-1].images) == ('{"width": 1}', [f"data:image/png;base64,{PNG}"])
    assert (failed.text, failed.is_error) == ("No such row.", True)
    assert "outcome unknown" in crashed.text and "outcome unknown: crash" in status.warnings[0]
    assert [name for name, _ in host.noted("calls")] == ["drop", "answer", "answer", "crash", "echo"]


async def test_a_timeout_leaves_the_connection_in_use(host, deployment, monkeypatch):
    host.offer("hang", "echo")
    deployment.script([call("hang") + call("echo"), call("echo"), say("Done.")])
    server = host.client(timeout_s=2)
    make = server._tool

    def with_time_for_echo(*arguments):
        made = make(*arguments)
        return made.with_options(timeout_s=60) if made.name == "echo" else made

    monkeypatch.setattr(server, "_tool", with_time_for_echo)
    await deployment.serve(agent(server))
    status = await deployment.client.run("Go.")
    hung, *echoed = await deployment.results(status.id)
    assert "Timed out after 2 s" in hung.text and "outcome unknown" in hung.text
    assert [result.text for result in echoed] == ["echo got {}"] * 2
    assert len(host.noted("starts")) == 1


async def test_an_argument_cannot_pose_as_the_name_of_the_tool(host, deployment):
    host.offer("drop")
    deployment.script([call("drop", tool="read") + call("drop", table="t", arguments={}), say("Done.")])
    server = host.client(needs_approval=lambda tool, arguments: tool == "drop" and bool(arguments))
    await deployment.serve(agent(server))
    task = await deployment.client.start("Go.")
    await deployment.until(task, lambda status: status.approvals or status.ended)
    assert host.noted("calls") == []
    await deployment.approvals(task, 2)


async def test_a_server_that_cannot_start_fails_the_task_by_name(deployment):
    deployment.script([say("Done.")])
    await deployment.serve(agent(MCPServer(["/nonexistent/server"])))
    status = await deployment.client.run("Go.")
    assert (status.state, status.error.kind) == ("failed", "mcp_not_started")


@pytest.mark.acceptance
async def test_a_worker_with_servers_still_passes_on_a_function_that_it_lacks(host, deployment):
    host.offer("echo")
    deployment.script([call("ship"), lambda request: request.last_result])
    ship = tool(lambda: "shipped", name="ship", needs_approval=True)
    task = await deployment.client.start("Go.")
    async with deployment.serving(agent(host.client(), ship)):
        [approval] = await deployment.approvals(task)
    async with deployment.serving(agent(host.client())):
        await deployment.client.approve(task, approval.id)
        await deployment.until(task, lambda status: status.retrying and "no tool" in status.retrying.why)
    await deployment.serve(agent(host.client(), ship))

    assert (await deployment.client.wait(task)).result == "shipped"


@pytest.mark.acceptance
async def test_the_list_changes_while_a_task_waits_and_its_worker_dies(host, deployment):
    host.offer("db.drop", "send", "hang")
    app = deployment.write_app(f"""
        from outlast import Agent, MCPServer
        server = MCPServer({host.command!r}, needs_approval=lambda tool: tool != "hang")
        clerk = Agent("clerk", tools=[server], sandbox_tools=False)
    """)
    model = deployment.script(
        [lambda request: call(request.tools[0]) + call("send", to="ops"), call("hang"), say("Done.")]
    )
    deployment.configure(heartbeat_timeout_s=3)
    first = await deployment.spawn(app)
    task = await deployment.client.start("Go.")
    approvals = await deployment.approvals(task, 2)
    first.kill()

    # Both newcomers would get the name of the tool that is gone, if names were only stripped of their dots.
    host.offer("db_drop", "db/drop", "hang", "send")
    second = await deployment.spawn(app)
    for approval in approvals:
        await deployment.client.approve(task, approval.id)
    await until_async(lambda: ["hang", {}] in host.noted("calls"), timeout=90)
    second.kill()
    await deployment.serve(agent(host.client(needs_approval=lambda tool: tool != "hang")))
    status = await deployment.client.wait(task)

    gone, sent, hung = await deployment.results(task)
    assert status.state == "completed"
    assert "There is no tool named" in gone.text and not sent.is_error and "outcome unknown" in hung.text
    assert host.noted("calls") == [["send", {"to": "ops"}], ["hang", {}]]
    assert "db_drop" in model.requests[-1].tools
    await deployment.replay(task)
