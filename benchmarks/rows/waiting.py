"""Many tasks that each run a command and then wait for approval."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.processes import timed, until
from benchmarks.results import Result, duration, size, target
from benchmarks.rig import Rig
from tests.support.sandboxes import live_sandboxes

T = TypeVar("T")

AT_ONCE = 10
QUIET_S = 10


async def for_each(jobs: list[Job], action: Callable[[Job], Awaitable[T]]) -> list[T]:
    slots = asyncio.Semaphore(AT_ONCE)

    async def one(job: Job) -> T:
        async with slots:
            return await action(job)

    return await asyncio.gather(*map(one, jobs))


async def run(rig: Rig) -> Result:
    outlast = await Outlast.warmed_up(rig)
    jobs = [Job(pairs=1, then_deploy=True) for _ in range(rig.scale(100, quick=4, long=1000))]
    client, worker, temporal = outlast.client, outlast.worker, await outlast.temporal()

    async def start(job: Job) -> None:
        await client.start(job.prompt, id=job.id)
        await until(lambda: len(rig.arrivals.of(job)) == 2, every_s=0.2)

    async def events(job: Job) -> int:
        return (await temporal.get_workflow_handle(job.id).describe()).history_length

    async def approve(job: Job) -> bool:
        await client.approve(job.id, (await client.status(job.id)).approvals[0].id)
        return (await client.wait(job.id)).state == "completed"

    memory = [worker.memory]
    for half in (jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]):
        await for_each(half, start)
        memory.append(worker.memory)
    await asyncio.sleep(outlast.settings.release_after_s + 3)
    sandboxes = len(live_sandboxes(outlast.directory))

    before, cpu_s = sum(await for_each(jobs, events)), worker.cpu_s
    await asyncio.sleep(QUIET_S)
    cpu_s, new_events = worker.cpu_s - cpu_s, sum(await for_each(jobs, events)) - before

    approving = asyncio.ensure_future(for_each(jobs, approve))
    seconds, completed = await timed(approving), sum(approving.result())
    measured = f"{sandboxes} sandboxes, {new_events} events, {completed:,} finished"
    met = (sandboxes, new_events, completed) == (0, 0, len(jobs))
    return Result(
        table=[
            ["", "Measured"],
            ["Worker's memory with none, half and all waiting", ", ".join(map(size, memory))],
            ["Sandboxes", str(sandboxes)],
            [f"New history events in {QUIET_S} s", str(new_events)],
            [f"Worker's CPU in {QUIET_S} s", duration(cpu_s)],
            ["Approving and finishing all", duration(seconds)],
        ],
        targets=[target(f"{len(jobs):,} tasks waiting", "no sandbox, no polling; all finish", measured, met)],
    )
