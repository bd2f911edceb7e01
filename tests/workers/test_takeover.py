"""After `kill -9`, a worker with the same home goes on without waiting for its activities to time out."""

import asyncio
import uuid
from datetime import timedelta
from types import SimpleNamespace

import pytest
from temporalio.api.enums.v1 import EventType

from outlast.service import takeover
from outlast.testing import call
from tests.support.waiting import until_async

APP = "from outlast import Agent; agent = Agent('a', human_input='before_finishing')"
NEVER = timedelta(hours=1)


async def start(deployment):
    temporal, queue = await deployment.client.temporal(), deployment.client.settings.task_queue
    body, task = {"prompt": "Go"}, uuid.uuid4().hex
    await temporal.start_workflow("AgentTask", body, id=task, task_queue=queue)
    return task


def has_noted_a_command(home):
    """A command starts before its activity does, and only an activity that was noted is taken over."""
    lines = b"".join(path.read_bytes() for path in home.glob("workers/*.attempts")).split(b"\n")[:-1]
    return any(b"run_tool" in takeover.NotedAttempt.model_validate_json(line).token for line in lines)


@pytest.mark.acceptance
async def test_in_a_command_and_in_a_workflow_task(deployment):
    command = "echo once >> runs; echo started; until [ -e /tmp/go ]; do sleep 0.05; done; cat runs"
    deployment.script([call("shell", command=command), lambda request: request.last_result, "Heard."])
    deployment.configure(heartbeat_timeout_s=NEVER.total_seconds(), release_after_s=NEVER.total_seconds())
    app = deployment.write_app(APP)
    worker = await deployment.spawn(app)
    task = await start(deployment)
    async for update in deployment.client.watch(task):
        if update.type == "output":
            break
    await until_async(lambda: has_noted_a_command(deployment.home))
    worker.kill()
    [sandbox] = deployment.home.glob("sandboxes/outlast-*")
    (sandbox / "tmp/go").touch()

    worker = await deployment.spawn(app, OUTLAST_CODEC="tests.workers.codec:fatal")
    status = await deployment.until(task, lambda status: status.awaiting_input)
    assert "started\nonce" in status.answer and status.answer.count("once") == 1
    await deployment.client.say(task, "fatal")
    await until_async(lambda: not worker.alive)

    await deployment.spawn(app)
    await deployment.until(task, lambda status: status.answer == "Heard.")
    [history] = await deployment.histories(task)
    events = [event.event_type for event in history.events]
    assert EventType.EVENT_TYPE_ACTIVITY_TASK_TIMED_OUT not in events
    assert EventType.EVENT_TYPE_WORKFLOW_TASK_TIMED_OUT in events


async def test_the_log_keeps_what_is_under_way_and_stays_small(tmp_path, monkeypatch):
    def noting(token):
        info = SimpleNamespace(workflow_id="Task/1 é\n", workflow_run_id="r", task_token=token, attempt=1)
        return log.noting(info, is_step=True)

    monkeypatch.setattr(takeover, "KEEP_FINISHED_S", 0)
    log = takeover.AttemptLog(tmp_path / "attempts")
    with noting(b"\xff\n"):
        for number in range(100):
            with noting(bytes([number])):
                await asyncio.sleep(0)
        with (tmp_path / "attempts").open("ab") as file:
            file.write(b'{"cut short')

        successor = takeover.AttemptLog(tmp_path / "attempts")
        assert [attempt.token for attempt in successor.inherited] == [b"\xff\n", bytes([99])]

    log.close()
    successor.close()
    assert (tmp_path / "attempts").read_bytes() == b""
