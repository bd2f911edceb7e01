"""A real worker of release 0.2.0 hands its tasks to a worker of this release, and shares a queue with one."""

import asyncio

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetStickyTaskQueueRequest

from outlast import maintenance
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call
from tests.compatibility import releases
from tests.compatibility.releases import old_client
from tests.support.deployment import WorkerProcess
from tests.support.waiting import until_async
from tests.support.web_server import WebServer

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(600)]

APP = releases.ROOT / "tests/compatibility/shared_app.py"


def shell(command):
    return call("shell", command=command)


def append(line):
    return shell(f"echo {line} >> lines")


def play(deployment, turns):
    """A task's prompt is its key in `turns`. Its answer is its last result."""

    def script(request):
        lines = turns[request.prompt]
        return lines[request.turn] if request.turn < len(lines) else request.last_result

    deployment.script(script)


@pytest.fixture
def web(deployment, tmp_path):
    with WebServer(tmp_path / "web", respond=lambda request: b"ok") as server:
        deployment.setenv(WEB_HOST=server.host, DEPLOYS=tmp_path / "deploys", SLEEP_S="0.000001")
        yield server


@pytest.fixture
def spawn(deployment, last_release, web):
    """Starts an "old" or a "new" worker. All have one home, so each meets the sandboxes of the others."""

    async def spawn(which, **variables):
        root = last_release if which == "old" else releases.ROOT
        log = deployment.directory / f"{which}-{len(deployment.workers)}.log"
        deployment.workers.append(
            worker := WorkerProcess(APP, releases.environment(root, **variables), log, root=root)
        )
        await asyncio.to_thread(worker.wait_until_serving)
        return worker

    return spawn


async def waits_for(deployment, task, target):
    """The open approval of the call that deploys to `target`."""
    status = await deployment.until(
        task, lambda status: [each.arguments["target"] for each in status.approvals] == [target], timeout=180
    )
    return status.approvals[0]


async def assert_both_releases_read(deployment, last_release, tasks):
    assert (await maintenance.check(deployment.client)).problems == []
    await old_client(
        last_release,
        "from outlast import maintenance",
        "problems = (await maintenance.check(client)).problems",
        "assert problems == [], problems",
        *(f"await client.log({task!r}), await client.diff({task!r})" for task in tasks),
    )


async def test_its_tasks_in_flight_go_on(deployment, last_release, spawn, web, tmp_path):
    read = shell("cat lines")
    turns = {
        "old-gated": [append(1), call("deploy", target="gated"), append(2), read],
        "old-handed": [
            *(append(1), call("handoff", agent="reviewer", note="Go."), call("deploy", target="handed")),
            *(append(2), read),
        ],
        "old-lead": [append(1), call("delegate", agent="coder", task="child"), read],
        "child": [append(2), call("deploy", target="child")],
        "old-question": [append(1), call("ask_user", question="Go on?"), append(2), read],
        "old-event": [append(1), call("wait_for_event", name="ci", timeout_s=3600), append(2), read],
        "old-online": [
            shell(f"curl -fsS -d x {web.url}/old && echo 1 >> lines"),
            call("deploy", target="online"),
            shell(f"curl -fsS -d x {web.url}/new && echo 2 >> lines"),
            read,
        ],
        "old-slow": [append(1), shell("echo 2 >> lines; echo started; sleep $SLEEP_S"), read],
    }
    play(deployment, turns)
    client, tasks = deployment.client, [task for task in turns if task != "child"]
    agents = {"old-online": "online", "old-slow": "slow"}
    old = await spawn("old", SLEEP_S="86400.00")
    await old_client(
        last_release,
        *(
            f"await client.start({task!r}, id={task!r}, agent={agents.get(task, 'coder')!r})"
            for task in tasks
        ),
    )
    targets = {"old-gated": "gated", "old-handed": "handed", "old-lead": "child", "old-online": "online"}
    approvals = {task: await waits_for(deployment, task, target) for task, target in targets.items()}
    await deployment.until("old-question", lambda status: status.question)
    await deployment.until("old-event", lambda status: status.state == "waiting")
    live = TaskStore(client.store, "old-slow").live
    await until_async(lambda: (output := live()) and "started" in output.text, 120)
    assert deployment.sandboxes()
    old.kill()

    await spawn("new")
    for task, approval in approvals.items():
        await client.approve(task, approval.id)
    await client.say("old-question", "Yes.")
    await client.send("old-event", "ci", "green")

    for task in tasks:
        status = await client.wait(task)
        assert status.state == "completed", status
        assert await deployment.text(task, "lines") == "1\n2\n", task
    assert sorted((tmp_path / "deploys").read_text().split()) == sorted(targets.values())
    assert web.requests == ["POST /old", "POST /new"]
    await assert_both_releases_read(deployment, last_release, tasks)


async def events_of(deployment, task):
    return (await (await deployment.handle(task)).fetch_history()).events


def is_by(worker, attributes):
    return attributes.identity.startswith(f"{worker.process.pid}@")


async def give_workflow_to(deployment, task, worker):
    """Makes Temporal offer the task's workflow to all workers, until that one has taken it."""
    temporal = await deployment.client.temporal()
    request = ResetStickyTaskQueueRequest(
        namespace=temporal.namespace, execution=WorkflowExecution(workflow_id=task)
    )

    async def has_it():
        last = (await events_of(deployment, task))[-1]
        if last.HasField("workflow_task_scheduled_event_attributes") or last.HasField(
            "workflow_task_started_event_attributes"
        ):
            return False
        if is_by(worker, last.workflow_task_completed_event_attributes):
            return True
        await temporal.workflow_service.reset_sticky_task_queue(request)
        await temporal.get_workflow_handle(task).signal("resume")  # The task is not paused, so it only wakes.
        return False

    await until_async(has_it, timeout=120, every=0.1)


async def test_its_workers_share_a_queue_with_ours(deployment, last_release, spawn, web, tmp_path):
    def round_of(task, number):
        command = f"echo {number} >> lines"
        if task == "shared-online":
            command = f"curl -fsS -d x {web.url}/{number} && {command}"
        return [shell(command), call("note", text=str(number)), call("deploy", target=f"{task}-{number}")]

    tasks = ("shared-coder", "shared-online")
    turns = {task: [each for number in range(5) for each in round_of(task, number)] for task in tasks}
    turns["shared-coder"].insert(6, call("delegate", agent="coder", task="child"))
    turns["shared-coder"] += [call("handoff", agent="reviewer", note="Go."), shell("cat child *.txt")]
    play(deployment, turns | {"child": [shell("echo child > child")]})
    client = deployment.client

    async def finish_round(number, workflows_on=None):
        for task in tasks:
            approval = await waits_for(deployment, task, f"{task}-{number}")
            if workflows_on:
                await give_workflow_to(deployment, task, workflows_on)
            await client.approve(task, approval.id)
        for task in tasks if number < 4 else ():
            await waits_for(deployment, task, f"{task}-{number + 1}")

    async def stop(worker):
        worker.terminate()
        await until_async(lambda: not worker.alive, timeout=60)

    old = await spawn("old")
    for task in tasks:
        await client.start(task, id=task, agent=task.removeprefix("shared-"))
    for task in tasks:
        await waits_for(deployment, task, f"{task}-0")
    new = await spawn("new")
    await finish_round(0, workflows_on=new)  # The old worker holds the sessions, so it takes the steps.
    await stop(old)
    await finish_round(1)  # The new worker meets the old one's sandboxes.
    old_again = await spawn("old")
    await finish_round(2, workflows_on=old_again)
    await stop(new)
    await finish_round(3)  # The old worker meets the new one's sandboxes.
    await finish_round(4)

    for task in tasks:
        status = await client.wait(task)
        assert status.state == "completed", status
        assert await deployment.text(task, "lines") == "0\n1\n2\n3\n4\n"
        events = await events_of(deployment, task)
        for worker in (old, new, old_again):
            assert any(is_by(worker, each.workflow_task_completed_event_attributes) for each in events)
            assert any(is_by(worker, each.activity_task_completed_event_attributes) for each in events)
        failures = [each.workflow_task_failed_event_attributes.failure.message for each in events]
        assert not any(failures), failures
    assert "child\n01234" in (await client.status("shared-coder")).result
    deployed = sorted((tmp_path / "deploys").read_text().split())
    assert deployed == [f"{task}-{number}" for task in tasks for number in range(5)]
    assert web.requests == [f"POST /{number}" for number in range(5)]
    await assert_both_releases_read(deployment, last_release, tasks)


@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
async def test_a_sandbox_that_no_checkpoint_names_yet(deployment, spawn, web, first, second):
    """A retry looks for the sandbox that the dead worker made, which is of the other release."""
    play(deployment, {"Go": [shell(f"curl -fsS -d x {web.url}/once")]})
    dying = await spawn(first, OUTLAST_FAULT="sandbox.created")
    task = f"{first}-then-{second}"
    await deployment.client.start("Go", id=task, agent="online")
    await until_async(lambda: not dying.alive, timeout=120)
    assert deployment.sandboxes()

    await spawn(second)

    status = await deployment.client.wait(task)
    assert status.state == "completed" and "ok" in status.result, status
    assert web.requests == ["POST /once"]
