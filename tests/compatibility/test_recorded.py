"""What a release has stored or left in flight still works. Never record over a released file."""

import base64
import json
import lzma
from datetime import timedelta

import pytest
from temporalio.client import WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner
from temporalio.workflow import NondeterminismError

from outlast import Limits, maintenance
from outlast.service.plugin import WORKFLOWS
from outlast.temporal.history import is_from_first_release
from tests.compatibility.app import AGENTS, script
from tests.compatibility.record import RECORDED
from tests.support.deployment import replay, replay_since
from tests.support.servers import Temporal

MIGRATED = "format-1.json.xz"
"""Its runs are moved to new ones, as test_upgrade.py shows, and never replayed."""
ALL = sorted(path.name for path in RECORDED.iterdir())
REPLAYED = [name for name in ALL if name != MIGRATED]


def load(name):
    with lzma.open(RECORDED / name) as file:
        return json.load(file)


def histories(name):
    return [WorkflowHistory.from_json(*each) for each in load(name)["histories"]]


def workflow_type(history):
    return history.events[0].workflow_execution_started_event_attributes.workflow_type.name


@pytest.mark.parametrize("name", REPLAYED)
async def test_recorded_histories_replay(name):
    recorded = histories(name)
    assert set(map(workflow_type, recorded)) == {"AgentTask", "AgentHandoff", "AgentWebhook"}

    await replay(recorded, pydantic_data_converter)


async def test_replay_notices_a_changed_loop(monkeypatch):
    async def nothing(self):
        pass

    monkeypatch.setattr("outlast.workflows.steps.Steps.release_sandbox", nothing)
    replayer = Replayer(
        workflows=WORKFLOWS,
        data_converter=pydantic_data_converter,
        workflow_runner=UnsandboxedWorkflowRunner(),  # The sandbox would import the unchanged code.
    )

    with pytest.raises(NondeterminismError):
        for history in histories(REPLAYED[-1]):
            await replayer.replay_workflow(history)


@pytest.mark.parametrize("name", ALL)
def test_only_the_first_releases_runs_are_migrated(name):
    tasks = [history for history in histories(name) if workflow_type(history) == "AgentTask"]

    assert {is_from_first_release(history.events) for history in tasks} == {name == MIGRATED}


async def test_the_first_releases_webhooks_go_on():
    webhooks = [history for history in histories(MIGRATED) if workflow_type(history) == "AgentWebhook"]
    assert webhooks

    await replay(webhooks, pydantic_data_converter)


def stored(deployment, name):
    for key, data in load(name)["store"].items():
        deployment.client.store.put(key, base64.b64decode(data))
    return deployment.client


@pytest.mark.parametrize("name", ALL)
async def test_stored_tasks_open_whole(name, deployment, tmp_path):
    client = stored(deployment, name)

    assert (await maintenance.check(client)).problems == []
    states = [(await client.status(task)).state for task in ("completed", "cancelled", "failed")]
    assert states == ["completed", "cancelled", "failed"]
    assert "hello\nab5000000" in (await client.status("completed")).result
    log = await client.log("completed")
    decisions = [entry.call.decision for entry in log if entry.call and entry.call.decision]
    assert [(d.approved, d.arguments) for d in decisions] == [(True, {"target": "staging"}), (False, None)]
    assert [entry.step for entry in log] == [*range(len(log))]
    await assert_files(client, "in-flight", tmp_path / "out")
    patches = {change.path: change.patch for change in await client.diff("in-flight", since=2)}
    assert sorted(patches) == ["notes/a.txt", "notes/b.txt"] and "\n+a\n" in patches["notes/a.txt"]


@pytest.mark.acceptance
@pytest.mark.parametrize("name", ALL)
async def test_stored_tasks_are_resumed_forked_and_collected(name, deployment, tmp_path):
    with Temporal(tmp_path / "temporal") as temporal:  # The shared one must not hear of these ids.
        deployment.setenv(**temporal.env)
        deployment.script(script)
        client = stored(deployment, name)
        async with deployment.serving(*AGENTS):
            await client.resume("failed", limits=Limits(turns=50))
            await client.resume("in-flight")
            fork = await client.fork("completed", 4)
            [approval] = await deployment.approvals("in-flight")
            await client.approve("in-flight", approval.id)
            assert "hello\nab5000000" in (await client.wait("in-flight")).result
            for task in ("failed", fork):
                assert (await deployment.approvals(task))[0].tool == "deploy"
            await client.cancel("failed")
            await client.wait("failed")

            removed = (await maintenance.gc(client, timedelta(0), dry_run=False)).tasks
            assert {"failed", "in-flight"} <= set(removed) and not {"completed", fork} & set(removed)
            assert (await maintenance.check(client)).problems == []
            await assert_files(client, fork, tmp_path / "out")
        await replay_since(temporal, deployment.started)


async def assert_files(client, task, directory):
    await client.files(task, directory)
    program = (directory / "run.sh").stat()
    assert (program.st_mode & 0o777, program.st_mtime) == (0o755, 1_700_000_000)
    assert (directory / "packed-2").read_text() == "2\n" * 100_000
    assert (directory / "large").read_bytes() == bytes(5_000_000)
    assert (directory / "empty").is_dir() and (directory / "link").is_symlink()
