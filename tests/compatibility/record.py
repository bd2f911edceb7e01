"""Records histories and a store for later releases: `python -m tests.compatibility.record NAME`.

It replaces a recording of that name, so use the name of one that has not been released.
"""

import asyncio
import base64
import json
import lzma
import os
import sys
import tempfile
from pathlib import Path

import pytest

from outlast import Limits
from tests.compatibility.app import AGENTS, script
from tests.conftest import ACCOUNT_PREFIXES, QUIET
from tests.support.deployment import Deployment
from tests.support.servers import Temporal, free_port

RECORDED = Path(__file__).parent / "recorded"


async def until_second_approval(deployment, task):
    """Leaves the task in flight, waiting in its child."""
    client = deployment.client
    await client.start("Build, note, ship and hand off.", id=task)
    await deployment.until(task, lambda status: status.sandbox and status.sandbox.state == "released")
    [approval] = await deployment.approvals(task)
    await client.say(task, "Go to staging. " * 100, by="ops")
    await client.approve(task, approval.id, by="ops", arguments={"target": "staging"})
    return await deployment.until(task, lambda status: status.agent == "reviewer" and status.approvals)


async def run_team(deployment):
    client = deployment.client
    await client.start("team", id="team", agent="lead")
    [approval] = await deployment.approvals("team")
    await client.approve("team", approval.id)
    await deployment.until("team", lambda status: status.question)
    await client.say("team", "Yes.")
    await deployment.until("team", lambda status: "event" in (status.waiting_for or ""))
    await client.send("team", "ci", {"passed": True})
    assert (await client.wait("team")).state == "completed"
    best = await client.run("write", id="attempts", agent="lead", attempts=2, verify="test -s file")
    assert best.state == "completed"


async def run_tasks(deployment):
    client = deployment.client
    async with deployment.serving(*AGENTS):
        await until_second_approval(deployment, "in-flight")
        await client.wait(await client.fork("in-flight", 2, id="failed", limits=Limits(turns=1)))

        await until_second_approval(deployment, "cancelled")
        await client.pause("cancelled")
        await deployment.until("cancelled", lambda status: status.state == "paused")
        await client.cancel("cancelled")
        await client.wait("cancelled")
        await run_team(deployment)

    deployment.configure(
        max_history_events=40, webhook_url=f"http://127.0.0.1:{free_port()}", webhook_secret="c2VjcmV0"
    )
    async with deployment.serving(*AGENTS):
        [approval] = (await until_second_approval(deployment, "completed")).approvals
        await client.reject("completed", approval.id, reason="Once is enough.")
        await client.wait("completed")
    return ["in-flight", "failed", "cancelled", "completed", "team", "attempts"]


def anonymous(value):
    """Without the recording machine's name and paths."""
    if isinstance(value, list):
        return [anonymous(item) for item in value]
    if not isinstance(value, dict):
        return value
    hidden = ("identity", "stackTrace", "binaryChecksum", "workerVersion")
    if value.get("kind") == "TASK_QUEUE_KIND_STICKY":
        value = {**value, "name": "sticky"}
    return {key: anonymous(item) for key, item in value.items() if key not in hidden}


async def record(target, directory):
    with Temporal(directory / "temporal") as temporal, pytest.MonkeyPatch.context() as patch:
        deployment = Deployment(temporal, directory, patch)
        try:
            deployment.configure(task_queue="outlast", release_after_s=0.1)
            deployment.script(script)
            histories = [
                history
                for task in await run_tasks(deployment)
                for history in await deployment.histories(task)
            ]
            store = deployment.client.store
            recording = {
                "histories": [
                    [history.workflow_id, anonymous(history.to_json_dict())] for history in histories
                ],
                "store": {
                    found.key: base64.b64encode(store.get(found.key)).decode() for found in store.list("")
                },
            }
        finally:
            await deployment.close()
    with lzma.open(target, "wt") as file:
        json.dump(recording, file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in [name for name in os.environ if name.startswith(ACCOUNT_PREFIXES)]:
            del os.environ[name]
        os.environ.update(QUIET, OUTLAST_HOME=f"{scratch}/home")
        asyncio.run(record(RECORDED / f"{sys.argv[1]}.json.xz", Path(scratch)))
