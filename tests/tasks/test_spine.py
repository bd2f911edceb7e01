"""One task through every part: sandbox, snapshot, model, tools, approval and handoff."""

import pytest

from outlast import Agent, tool
from outlast.testing import call, say


@pytest.mark.usefixtures("patient_decisions")
async def test_edit_hand_off_approve_and_finish(deployment, tmp_path):
    shipped = []

    @tool(needs_approval=True)
    def deploy(target: str) -> str:
        """Ship the build."""
        shipped.append(target)
        return "shipped"

    (tmp_path / "notes.txt").write_text("one\n")
    deployment.script(
        [
            call("shell", command="echo two >> notes.txt"),
            call("handoff", agent="reviewer", note="Check it."),
            call("read_file", path="notes.txt"),
            call("deploy", target="prod"),
            say("All done."),
        ]
    )
    await deployment.serve(Agent("coder", handoffs=["reviewer"]), Agent("reviewer", tools=[deploy]))
    client = deployment.client

    task = await client.start("Add a line.", files=[tmp_path / "notes.txt"])
    [approval] = await deployment.approvals(task)
    waiting = await client.status(task)
    assert (waiting.state, waiting.agent, shipped) == ("waiting", "reviewer", [])
    assert (approval.tool, approval.arguments) == ("deploy", {"target": "prod"})

    assert (await client.approve(task, approval.id, by="ops")).approved
    status = await client.wait(task)

    assert (status.state, status.result, status.step, shipped) == ("completed", "All done.", 9, ["prod"])
    assert await deployment.text(task, "notes.txt") == "one\ntwo\n"
    assert "two" in (await deployment.results(task))[2].text
    assert [change.path for change in await client.diff(task)] == ["notes.txt"]
    assert deployment.sandboxes() == []
    await deployment.replay(task)
