"""What gc does with sub-agents, attempts, and tasks that start from other tasks' files."""

import asyncio

import pytest

from outlast import Agent, tool
from outlast.client.maintenance import check
from outlast.core.errors import OutlastError
from outlast.storage.checkpoints.uses import Uses
from outlast.storage.snapshots import Snapshots
from outlast.testing import call
from tests.operations.test_gc import collect, keys

WRITE = call("shell", command="head -c 300000 /dev/urandom > big; echo small > small; echo home > ~/h")
SCRIPTS = {
    "write": [WRITE],
    "wait": [call("ship")],
    "merge, then wait": [call("delegate", agent="coder", task="write"), call("ship")],
    "wait for one": [
        call("delegate", agent="coder", task="wait") + call("delegate", agent="coder", task="write")
    ],
}


@pytest.fixture
def coder(deployment):
    def script(request):
        turns = SCRIPTS.get(request.prompt, [])
        return turns[request.turn] if request.turn < len(turns) else "Done."

    deployment.script(script)
    return Agent("coder", tools=[tool(lambda: "ok", name="ship", needs_approval=True)], subagents=["coder"])


async def assert_whole(client, task):
    snapshot = await client._workspace(task, None)
    Snapshots(client.store).verify(snapshot)
    assert (snapshot.bytes, await client.read_file(task, "small")) == (300_006, b"small\n")
    assert (await check(client)).problems == []


async def cancelled_with_a_finished_child(deployment, client):
    """Its second child has finished, and cannot be merged before the first."""
    parent = await client.start("wait for one")
    status = await deployment.until(
        parent, lambda status: status.approvals and "completed" in [child.state for child in status.children]
    )
    assert await collect(client) == []
    await client.cancel(parent)
    await client.wait(parent)
    return parent, [child.id for child in status.children]


async def test_a_merged_child_goes_while_its_parent_stays(deployment, client):
    parent = await client.start("merge, then wait")
    await deployment.approvals(parent)
    assert await collect(client) == [child.id for child in (await client.status(parent)).children] != []
    await assert_whole(client, parent)


async def test_an_unmerged_child_stays_for_a_resume_that_beats_the_seal(deployment, client, monkeypatch):
    parent, children = await cancelled_with_a_finished_child(deployment, client)
    loop, seal, once = asyncio.get_running_loop(), Uses.seal, [client.resume(parent)]

    def late(*given):
        if once:
            asyncio.run_coroutine_threadsafe(once.pop(), loop).result()
        return seal(*given)

    monkeypatch.setattr(Uses, "seal", late)
    assert await collect(client) == []
    [approval] = await deployment.approvals(parent)
    await client.approve(parent, approval.id)
    assert (await client.wait(parent)).state == "completed"
    await assert_whole(client, parent)
    assert await collect(client) == sorted([parent, *children])


async def test_unmerged_children_go_together_with_their_parent_or_not_at_all(deployment, client):
    parent, children = await cancelled_with_a_finished_child(deployment, client)
    fork = await client.fork(children[0], 1)
    await deployment.approvals(fork)
    assert await collect(client) == []
    await client.cancel(fork)
    await client.wait(fork)
    assert await collect(client) == sorted([parent, fork, *children])
    assert keys(client, "tasks/") + keys(client, "content/") == []
    with pytest.raises(OutlastError, match="removed"):
        await client.resume(parent)


async def test_attempts_go_once_one_is_adopted(deployment, coder):
    client = deployment.client
    async with deployment.serving(coder):
        status = await client.run("write", attempts=2, verify="test -s big")
    await client.resume(status.id, "No worker is there to hear this.")
    assert await collect(client) == sorted(child.id for child in status.children) != []
    await assert_whole(client, status.id)
    async with deployment.serving(coder):
        await client.wait(status.id)
    reply = [entry.step for entry in await client.log(status.id) if entry.kind == "model"][-1]
    assert await client.model_request(status.id, reply)


async def test_a_task_keeps_its_source_only_until_it_has_taken_the_files(deployment, coder):
    client = deployment.client
    async with deployment.serving(coder):
        source = await client.run("write")
    copy = await client.start("wait", workspace=source.workspace)
    assert await collect(client) == []
    async with deployment.serving(coder):
        await deployment.approvals(copy)
    assert await collect(client) == [source.id]
    await assert_whole(client, copy)


@pytest.mark.parametrize("wins", [True, False])
async def test_attempts_that_never_began_go_with_their_task(deployment, client, wins):
    """Only eight run at a time, so the last two are still waiting for their turn when the task ends."""
    task = await client.start("wait", attempts=10, verify="true")
    approvals = await deployment.approvals(task, 8)
    assert await collect(client) == []
    await (client.approve(task, approvals[0].id) if wins else client.cancel(task))
    await client.wait(task)

    assert len(await collect(client)) == 11
    assert list(client.store.list("tasks/")) == []
