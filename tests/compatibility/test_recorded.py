"""What an earlier release stored or left in flight still works. Never record over these files."""

import base64
import json
import lzma

import pytest
from temporalio.client import WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from outlast import Limits
from outlast.client import maintenance
from outlast.service.plugin import WORKFLOWS
from tests.compatibility.app import AGENTS, SCRIPT
from tests.compatibility.record import RECORDED
from tests.support.servers import Temporal


@pytest.fixture(params=sorted(path.name for path in RECORDED.iterdir()))
def recording(request):
    with lzma.open(RECORDED / request.param) as file:
        return json.load(file)


async def replay(recording):
    replayer = Replayer(workflows=WORKFLOWS, data_converter=pydantic_data_converter)
    for workflow_id, history in recording["histories"]:
        await replayer.replay_workflow(WorkflowHistory.from_json(workflow_id, history))


async def test_recorded_histories_replay(recording):
    started = [
        history["events"][0]["workflowExecutionStartedEventAttributes"]
        for _, history in recording["histories"]
    ]

    assert {event["workflowType"]["name"] for event in started} == {
        "AgentTask",
        "AgentHandoff",
        "AgentWebhook",
    }
    await replay(recording)


async def test_replay_notices_a_changed_loop(recording, monkeypatch):
    async def nothing(self):
        pass

    monkeypatch.setattr("outlast.workflows.steps.Steps._open_sandbox", nothing)

    with pytest.raises(NondeterminismError):
        await replay(recording)


async def test_stored_tasks_open_whole_and_go_on(recording, deployment, tmp_path):
    with Temporal(tmp_path / "temporal") as temporal:  # One that has never heard of these ids.
        deployment.setenv(**temporal.env)
        deployment.script(SCRIPT)
        client = deployment.client
        for key, data in recording["store"].items():
            client.store.put(key, base64.b64decode(data))

        assert (await maintenance.check(client)).problems == []
        states = [(await client.status(task)).state for task in ("completed", "cancelled", "failed")]
        assert states == ["completed", "cancelled", "failed"]
        decisions = [
            entry.call.decision
            for entry in await client.log("completed")
            if entry.call and entry.call.decision
        ]
        assert [(d.approved, d.arguments) for d in decisions] == [
            (True, {"target": "staging"}),
            (False, None),
        ]
        await client.files("in-flight", tmp_path / "out")
        script = (tmp_path / "out/run.sh").stat()
        assert (script.st_mode & 0o777, script.st_mtime) == (0o755, 1_700_000_000)
        assert (tmp_path / "out/packed-2").read_text() == "2\n" * 100_000 and (
            tmp_path / "out/empty"
        ).is_dir()

        async with deployment.serving(*AGENTS):
            await client.resume("failed", limits=Limits(turns=50))
            await client.resume("in-flight")
            [approval] = await deployment.approvals("in-flight")
            await client.approve("in-flight", approval.id)
            assert "hello\nab5000000" in (await client.wait("in-flight")).result
            assert (await deployment.approvals("failed"))[0].tool == "deploy"
