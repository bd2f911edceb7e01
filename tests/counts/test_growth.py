"""What must not grow with time, with the number of workers, or faster than the work itself."""

import asyncio
import functools
import operator
from datetime import timedelta

import pytest

from outlast import Agent, OutlastError, tool
from outlast.client import watch
from outlast.client.maintenance import check, gc
from outlast.engine import sweep
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.records import End, Origin, Request, now
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Use
from outlast.testing import call
from tests.support.waiting import until_async

deploy = tool(lambda: "ok", name="deploy", needs_approval=True)


async def test_watching_a_waiting_task_asks_nothing_of_the_store(deployment, meter, monkeypatch):
    deployment.configure(sweep_every_s=3600)
    deployment.script([call("deploy"), "Done."])
    await deployment.serve(Agent("coder", tools=[deploy]))
    task = await deployment.client.start("Ship it.")
    [approval] = await deployment.approvals(task)
    polls, next_event = [], watch._next_event
    monkeypatch.setattr(watch, "STATUS_EVERY_S", 0)
    monkeypatch.setattr(watch, "_next_event", lambda *given: polls.append(given) or next_event(*given))

    async def watched():
        return [update async for update in deployment.client.watch(task)]

    watching = asyncio.create_task(watched())
    await until_async(lambda: polls)
    meter.clear()
    await asyncio.wait([watching], timeout=0.5)  # Ten rounds, if it polled.
    assert (meter.requests, len(polls)) == (0, 1)
    await deployment.client.approve(task, approval.id)
    assert (await watching)[-1].status.result == "Done."


async def test_an_unknown_approval_costs_the_same_however_long_the_task(deployment, meter):
    async def requests_for(steps):
        task, state = (
            TaskStore(deployment.client.store, f"long-{steps}"),
            TaskState(agent="a", next="done", nonce=""),
        )
        task.add_request(Request(task=task.task, prompt="Work."))
        for step in range(steps):
            task.add_checkpoint(
                Checkpoint(task=task.task, step=step, kind="tool", agent="a", summary="", state=state)
            )
        meter.clear()
        with pytest.raises(OutlastError, match="no open approval"):
            await deployment.client.approve(task.task, "0" * 16)
        return meter.requests

    assert await requests_for(50) == await requests_for(1) == 2


async def test_sweeping_a_sandbox_in_use_asks_nothing_of_the_store_and_ever_less_of_temporal(
    deployment, meter, monkeypatch
):
    deployment.configure(sweep_every_s=3600, release_after_s=3600)
    deployment.script([call("shell", command="touch f"), call("deploy"), "Done."])
    sweepers, init = [], sweep.Sweeper.__init__
    monkeypatch.setattr(sweep.Sweeper, "__init__", lambda *given: sweepers.append(given[0]) or init(*given))
    await deployment.serve(Agent("coder", tools=[deploy]))
    task = await deployment.client.start("Ship it.")
    await deployment.approvals(task)

    [its_own], asked = sweepers, []
    await its_own._runtime.close_session(task)  # As any other worker sees it.
    another = sweep.Sweeper(its_own._runtime, lambda task: asked.append(task) or its_own._status_of(task))
    meter.clear()
    for seconds in range(3600, 4800, 15):
        monkeypatch.setattr(sweep, "now", lambda seconds=seconds: now() + timedelta(seconds=seconds))
        await another.sweep("local")
    assert (meter.requests, asked) == (0, [task] * 10)
    assert len(deployment.sandboxes()) == 1


async def test_gc_over_deep_forks_takes_requests_in_proportion(deployment, meter):
    async def requests_for(depth):
        store, origin = deployment.client.store, None
        for step in range(depth):
            task = TaskStore(store, f"{depth}-{step}")
            if origin:
                TaskStore(store, origin.task).uses.add(Use(kind="fork", of=task.task))
            task.add_request(Request(task=task.task, prompt="Work.", forked_from=origin))
            state = TaskState(agent="coder", next="done", nonce="")
            task.add_checkpoint(
                Checkpoint(task=task.task, step=step, kind="resume", agent="coder", summary="", state=state)
            )
            task.put_end(step, End(state="completed", at=now() - timedelta(days=2)))
            origin = Origin(task=task.task, step=step)
        meter.clear()
        assert len((await gc(deployment.client, timedelta(0), dry_run=False)).tasks) == depth
        return meter.requests

    assert await requests_for(50) <= 11 * await requests_for(5)


async def test_checkpoints_grow_in_proportion_to_the_calls_of_a_reply(deployment):
    def script(request):
        calls = (call("note", text=f"{hash(str(n)):x}") for n in range(int(request.prompt)))
        return "Done." if request.turn else functools.reduce(operator.add, calls)

    async def stored_for(calls):
        task = TaskStore(deployment.client.store, (await deployment.client.run(str(calls))).id)
        assert [len(checkpoint.state.pending) for checkpoint in task.between(1, calls + 1)] == [
            *range(calls, -1, -1)
        ]
        assert len(TaskStore(task.store, task.task).at(2).state.pending) == calls - 1
        return sum(found.size for found in task.store.list(task.prefix + "steps/"))

    @tool
    def note(text: str) -> str:
        """Take a note."""
        return "noted"

    deployment.script(script)
    await deployment.serve(Agent("coder", tools=[note]))
    assert await stored_for(100) < 10 * await stored_for(10)


async def test_a_small_layer_is_stored_once_in_the_checkpoint_of_its_step(deployment):
    write = "for path in {0} ~/{0}; do head -c 20000 /dev/urandom > $path; done"
    commands = [write.format("a"), "true", write.format("b"), "true"]
    deployment.script(
        [
            *(call("shell", command=command) for command in commands),
            "Done.",
            call("shell", command="cat ? ~/? | wc -c"),
            lambda request: request.last_result.split()[-1],
        ]
    )
    await deployment.serve(Agent("coder"))
    client = deployment.client
    task = TaskStore(client.store, (await client.run("Work.")).id)
    sizes = {found.key: found.size for found in client.store.list(task.prefix)}
    assert {key: size // 40_000 for key, size in sizes.items() if size > 3000} == {
        task.step_key(2): 1,
        task.step_key(6): 1,
    }
    assert not any("/layers/" in key for key in sizes)

    fork = await client.fork(task.task, task.latest().step, say="Count them.")
    assert (await client.wait(fork)).result == "80000"
    assert (await check(client)).problems == []
