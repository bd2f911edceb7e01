"""From a request to the result of its first command, in a project with its dependencies."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Awaitable
from pathlib import Path
from statistics import median

from benchmarks.contenders import Outlast
from benchmarks.model import ANSWER, DEPLOY, Job
from benchmarks.processes import shell, timed, until
from benchmarks.project import copy_s, files_for, make_project
from benchmarks.results import Result, duration, target, times
from benchmarks.rig import Rig
from benchmarks.rows.transfer import pack, unpack

COLD = "A cold worker"
WARM = APPROVAL, FOLLOW_UP, FORK, SECOND = "After an approval", "A follow-up", "A fork", "A second task"
COPY, UNTAR = "`cp -a`", "`tar --zstd -x` and its transfer"
EDIT = "echo {n} >> project/main.js"


async def one_round(rig: Rig, project: Path) -> dict[str, float]:
    outlast = await Outlast.warmed_up(rig, OUTLAST_RELEASE_AFTER_S="0")
    client, seconds = outlast.client, {}
    first, second = Job(pairs=5, commands=[EDIT, DEPLOY, EDIT, ANSWER, EDIT]), Job(pairs=1, commands=[EDIT])

    async def measure(name: str, job: Job, requests: int, request: Awaitable[object]) -> None:
        """The command's result is in the last of that many further requests to the model."""
        await until(lambda: not any(outlast.directory.glob("sandboxes/*")))
        os.sync()
        last, began = len(rig.arrivals.of(job)) + requests, time.monotonic()
        await request
        if name in (COLD, SECOND):  # Attaching is not counted: `start` returns when that is over.
            began = time.monotonic()
        await until(lambda: len(rig.arrivals.of(job)) >= last)
        seconds[name] = rig.arrivals.of(job)[last - 1] - began

    await measure(COLD, first, 2, client.start(first.prompt, id=first.id, files=[project]))
    while not (approvals := (await client.status(first.id)).approvals):
        await asyncio.sleep(0.05)
    await measure(APPROVAL, first, 2, client.approve(first.id, approvals[0].id))
    await client.wait(first.id)
    await measure(FOLLOW_UP, first, 2, client.resume(first.id, "Go on."))
    await client.wait(first.id)
    await measure(FORK, first, 2, client.fork(first.id, 7, say="Go on.", id=f"{first.id}-fork"))
    await client.wait(f"{first.id}-fork")
    await shell("echo >> vendor/package1/part1/module10.js", project)
    await measure(SECOND, second, 2, client.start(second.prompt, id=second.id, files=[project]))
    await client.wait(second.id)
    outlast.worker.kill()

    archive = rig.directory / "project.tar.zst"
    await pack(project, archive, client.store)
    os.sync()
    seconds[UNTAR] = await timed(unpack(client.store, archive, rig.new_directory()))
    os.sync()
    return seconds | {COPY: await copy_s(rig, project)}


async def run(rig: Rig) -> Result:
    files = files_for(rig)
    project, rounds = make_project(rig.directory / "project", files), defaultdict(list)
    for _ in range(rig.scale(1, quick=1, long=3)):
        for name, took in (await one_round(rig, project)).items():
            rounds[name].append(took)
    seconds = {name: median(each) for name, each in rounds.items()}
    warm, cold = max(seconds[name] for name in WARM) / seconds[COPY], seconds[COLD] / seconds[UNTAR]
    return Result(
        table=[
            [f"{files:,} files", "To the first command's result"],
            *([name, duration(took)] for name, took in seconds.items()),
        ],
        targets=[
            target(
                f"{files:,} files, on a worker that has held them", "0.25x `cp -a`", times(warm), warm <= 0.25
            ),
            target("The same on a cold worker", "1.5x untarring", times(cold), cold <= 1.5),
        ],
    )
