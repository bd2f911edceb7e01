"""Every action has an actor."""

import getpass
import logging

from outlast.client import maintenance
from outlast.testing import call
from tests.cli.support import outlast
from tests.support.waiting import until_async
from tests.teams.support import member
from tests.web.support import LEAD

SCRIPT = [call("ask_user", question="Which?"), call("ship"), call("wait_for_event", name="never")]


def told(actions):
    return [(action.kind, action.by, action.verified) for action in actions]


async def test_the_log_says_who_acted_and_whether_the_desk_verified_them(deployment, desk, caplog):
    caplog.set_level(logging.INFO, "outlast.desk")
    deployment.script(lambda request: SCRIPT[min(request.turn, 2)])
    await deployment.serve(member())
    client = deployment.client

    task = (await desk.http.post("/api/tasks", json={"prompt": "Ship."})).json()["id"]
    question = (await deployment.until(task, lambda status: status.question)).question
    await desk.post("answer", task, LEAD, text="This.", question=question.id)
    [approval] = await deployment.approvals(task)
    await desk.post("decide", task, LEAD, approval=approval.id, approved=True)
    await deployment.until(task, lambda status: status.waiting_for)
    await client.pause(task, by="lead")  # The same name, with no token.
    await desk.post("resume", task)
    await client.say(task, "Hurry.")
    await desk.post("cancel", task)
    await client.wait(task)
    await client.resume(task, "Again.", by="ann")
    fork = await client.fork(task, 1, by="bob")

    expected = [
        ("start", "ops", True),
        ("answer", "lead", True),
        ("approve", "lead", True),
        ("pause", "lead", False),
        ("resume", "ops", True),
        ("message", getpass.getuser(), False),
        ("cancel", "ops", True),
        ("resume", "ann", False),
        ("message", "ann", False),
    ]
    assert told(await client.actions(task)) == expected
    assert told(action for entry in await client.log(task) for action in entry.actions) == expected
    assert [action["kind"] for action in await desk.get("task/actions", task)] == [e[0] for e in expected]
    assert told(await client.actions(fork)) == [("fork", "bob", False)]
    shown = (await outlast("log", task)).stdout
    assert "started by ops (verified)" in shown and "paused by lead (claimed)" in shown
    assert (await maintenance.check(client)).problems == []

    await desk.stranger.post("/api/task/cancel", params={"id": "a\nb", "ticket": "sesame"})
    assert f"POST '/api/task/cancel' 204 by='ops' from=127.0.0.1 task='{task}'" in caplog.messages
    assert "POST '/api/task/cancel' 401 by='-' from=127.0.0.1 task='a b'" in caplog.messages


async def test_a_service_that_calls_temporal_is_recorded_as_claimed(deployment):
    deployment.script(lambda request: SCRIPT[min(request.turn + 1, 2)])
    await deployment.serve(member())
    client = deployment.client
    temporal, queue = await client.temporal(), client.settings.task_queue

    handle = await temporal.start_workflow("AgentTask", {"prompt": "Wait."}, id=queue, task_queue=queue)
    [approval] = await deployment.approvals(queue)
    await handle.signal("decide", {"approval": approval.id, "approved": False, "by": "lead"})
    await deployment.until(queue, lambda status: status.waiting_for)
    await handle.signal("say", {"text": "Hello.", "by": "ops"})

    async def is_recorded():
        return len(await client.actions(queue)) == 3

    await until_async(is_recorded)
    await handle.cancel()
    await client.wait(queue)

    assert told(await client.actions(queue)) == [
        ("start", temporal.identity, False),
        ("reject", "lead", False),
        ("message", "ops", False),
        ("cancel", temporal.identity, False),
    ]
