"""Tasks that a real worker of release 0.1.0 left in flight go on under a worker of this release."""

import asyncio

import pytest
from temporalio import workflow
from temporalio.client import WorkflowExecutionStatus
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from outlast import OutlastError, maintenance
from outlast.core.protocol import PROTOCOL_MEMO
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.temporal import workers
from outlast.testing import call
from tests.compatibility import releases
from tests.compatibility.releases import old_client
from tests.support.deployment import WorkerProcess
from tests.support.waiting import until_async

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(600)]

APP = releases.ROOT / "tests/compatibility/upgraded_app.py"
MAX_HISTORY_EVENTS = 150
LONG = "long " * 300

WRITE, READ = call("shell", command="echo kept > file"), call("shell", command="cat file")
COMMAND = call("shell", command="echo once >> lines; echo started; sleep $SLEEP_S; cat lines")
TURNS = {
    "approval": [WRITE, call("deploy", target="approval"), READ],
    "handoff": [WRITE, call("handoff", agent="reviewer", note="Go."), call("deploy", target="handoff"), READ],
    "command": [WRITE, COMMAND, READ],
    "first-command": [COMMAND],
    "continued": [call("deploy", target="first") + call("deploy", target="second")],
    "input": [],
    **{
        task: [call("deploy", target=task)]
        for task in ("paused", "unread", "decided", "edited", "cancelled", "child")
    },
}
AT_AN_APPROVAL = [task for task in TURNS if task not in ("command", "first-command", "input")]


def script(request):
    """A task's prompt is its id. Its answer is its results, and then what people have said."""
    turns = TURNS[request.prompt]
    if request.turn < len(turns):
        return turns[request.turn]
    return "|".join(["done", *request.results, *request.user_texts[1:]])


@workflow.defn
class Parent:
    @workflow.run
    async def run(self, task_queue: str) -> str:
        status = await workflow.execute_child_workflow(
            "AgentTask", {"prompt": "child"}, id="child", task_queue=task_queue
        )
        return status["result"]


async def leave_in_flight(deployment, release):
    """Returns the ids of each task's open approvals."""
    client, log = deployment.client, deployment.directory / "old-worker.log"
    env = releases.environment(
        release, SLEEP_S="86400.00", OUTLAST_MAX_HISTORY_EVENTS=str(MAX_HISTORY_EVENTS)
    )
    deployment.workers.append(worker := WorkerProcess(APP, env, log, root=release))
    await asyncio.to_thread(worker.wait_until_serving)
    await old_client(
        release,
        *(
            f"await client.start({task!r}, id={task!r}, agent={'talker' if task == 'input' else 'coder'!r})"
            for task in TURNS
            if task != "child"
        ),
    )
    ids = {}
    for task in AT_AN_APPROVAL:
        waiting = await deployment.until(task, lambda status: status.approvals, timeout=180)
        ids[task] = [approval.id for approval in waiting.approvals]
    await deployment.until("input", lambda status: status.awaiting_input)
    for task in ("command", "first-command"):
        live = TaskStore(client.store, task).live
        await until_async(lambda: (output := live()) and "started" in output.text, 120)  # noqa: B023

    await old_client(
        release,
        "await client.pause('paused')",
        "await client.say('unread', 'stored')",
        "await client.say('continued', 'before')",
        "edited = {'target': 'second, edited'}",
        f"await client.approve('continued', {ids['continued'][1]!r}, arguments=edited)",
    )
    await deployment.until("paused", lambda status: status.state == "paused")
    continued = await deployment.handle("continued")
    first_run = (await continued.describe()).run_id
    while (await continued.describe()).run_id == first_run:
        await continued.signal("resume")  # Changes nothing but the length of the history.
    await continued.signal("say", {"text": "after"})
    await until_async(lambda: TaskStore(client.store, "continued").highest("said") == 2)

    with pytest.raises(OutlastError, match=r"of release 0\.1\.0 .* stop it first"):
        async with deployment.serving():
            pass
    worker.kill()

    await old_client(
        release,
        f"await client.say('unread', {LONG!r})",
        f"await client.reject('decided', {ids['decided'][0]!r}, reason='Not today.', by='ops')",
        f"await client.approve('edited', {ids['edited'][0]!r}, arguments={{'target': 'elsewhere'}})",
        "await client.cancel('cancelled')",
    )
    await client.say("unread", "from a new client")
    return ids


async def test_tasks_in_flight_go_on(deployment, first_release, monkeypatch):
    monkeypatch.setattr(workers, "ANSWER_TIMEOUT", workers.ANSWER_TIMEOUT * 15)  # For a busy machine.
    deployment.script(script)
    deployment.setenv(DEPLOYS=(deploys := deployment.directory / "deploys"), SLEEP_S="0.000001")
    client = deployment.client
    temporal, queue = await client.temporal(), client.settings.task_queue
    async with Worker(
        temporal, task_queue=f"{queue}-own", workflows=[Parent], workflow_runner=UnsandboxedWorkflowRunner()
    ):
        parent = await temporal.start_workflow(Parent.run, queue, id=queue, task_queue=f"{queue}-own")
        ids = await leave_in_flight(deployment, first_release)
        [old_handoff] = (
            await (await deployment.handle("handoff")).describe()
        ).raw_description.pending_children
        assert deployment.sandboxes()
        waiting = asyncio.ensure_future(client.wait("approval"))

        await asyncio.gather(deployment.spawn(APP), deployment.spawn(APP))

        await client.approve("approval", ids["approval"][0])  # Whether or not it has been moved yet.
        for task in ("handoff", "unread", "continued", "child", "paused"):
            await until_moved(deployment, task)
            await deployment.until(task, lambda status: status.approvals)
            assert [approval.id for approval in (await client.status(task)).approvals] == ids[task][:1]
            await client.approve(task, ids[task][0])
        assert await parent.result() == "done|shipped to child"

    await deployment.until("paused", lambda status: status.state == "paused" and not status.approvals)
    assert "paused" not in deploys.read_text()
    await client.resume("paused")
    await until_moved(deployment, "input")
    await deployment.until("input", lambda status: status.awaiting_input)
    await client.say("input", "")

    ended = {task: await client.wait(task) for task in TURNS}
    assert await waiting == ended["approval"]
    assert ended.pop("cancelled").state == "cancelled"
    assert {task: status.state for task, status in ended.items()} == dict.fromkeys(ended, "completed")
    results = {task: status.result.split("|")[1:] for task, status in ended.items()}
    assert all("kept" in results[task][-1] for task in ("approval", "command"))
    assert ended["handoff"].agent == "reviewer" and "kept" in results["handoff"][3]
    assert [await deployment.text(task, "lines") for task in ("command", "first-command")] == ["once\n"] * 2
    assert results["unread"] == ["shipped to unread", "stored", LONG, "from a new client"]
    assert results["continued"][2:] == ["before", "after"]
    assert "Not today." in results["decided"][0] and results["input"] == []
    assert sorted(deploys.read_text().splitlines()) == [
        *("approval", "child", "elsewhere", "first", "handoff", "paused", "second, edited", "unread")
    ]

    handoff = await (await deployment.handle(old_handoff.workflow_id)).describe()
    assert handoff.status == WorkflowExecutionStatus.TERMINATED
    assert sorted(row.id for row in await client.list()) == sorted(TURNS)
    await until_async(lambda: not deployment.sandboxes(), timeout=120)
    assert (await maintenance.check(client)).problems == []


async def until_moved(deployment, task):
    async def is_moved():
        return PROTOCOL_MEMO in await (await (await deployment.handle(task)).describe()).memo()

    await until_async(is_moved, timeout=120)
