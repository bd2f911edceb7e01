"""Eight sub-agents with one command each, in a project with its dependencies, beside eight copies of it."""

import asyncio
import os

from benchmarks.model import Job
from benchmarks.processes import timed
from benchmarks.project import copy_s, files_for, make_project
from benchmarks.results import Result, duration, target, times
from benchmarks.rig import Rig
from benchmarks.rows.subagents import Team

CHILDREN = 8


async def run(rig: Rig) -> Result:
    files = files_for(rig)
    project, team = make_project(rig.directory / "project", files), await Team.warmed_up(rig)
    cores = asyncio.Semaphore(len(os.sched_getaffinity(0)))

    async def fan_out() -> float:
        edits = [Job(pairs=1, commands=[f"touch project/by-{number}"]) for number in range(CHILDREN)]
        job = Job(pairs=1, delegates=edits, commands=["ls project/by-* | wc -l"])
        os.sync()
        assert await team.run(job, files=[project]) == str(CHILDREN)
        return rig.arrivals.gaps(job)[0]

    async def copy() -> None:
        async with cores:
            await copy_s(rig, project)

    os.sync()
    copies = await timed(asyncio.gather(*(copy() for _ in range(CHILDREN))))
    cold, again = await fan_out(), await fan_out()
    ratio = cold / copies
    return Result(
        table=[
            [f"{files:,} files", "All eight"],
            ["Sub-agents, on a cold worker", duration(cold)],
            ["Those of the next task", duration(again)],
            ["`cp -a`, one to a core", duration(copies)],
        ],
        targets=[
            target(f"Eight sub-agents on {files:,} files", "1.3x eight `cp -a`", times(ratio), ratio <= 1.3)
        ],
    )
