"""From starting a task to the result of its first command, on a running worker."""

import time
from pathlib import Path
from statistics import median

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.results import Result, duration, target
from benchmarks.rig import Rig
from tests.support.django_source import django_source

THINK_S = 1.0


async def first_result(rig: Rig, outlast: Outlast, files: list[Path], think_s: float) -> tuple[float, float]:
    """How long `start` takes, which stores the files, and how long the first result then takes."""
    job, called = Job(pairs=1, think_s=think_s), time.monotonic()
    await outlast.client.start(job.prompt, id=job.id, files=files)
    started = time.monotonic()
    await outlast.client.wait(job.id)
    return started - called, rig.arrivals.of(job)[1] - started


async def run(rig: Rig) -> Result:
    outlast, table = (
        await Outlast.warmed_up(rig),
        [["Workspace", "The model", "`start`", "Then, to the first result"]],
    )
    for name, files, think_s in [("Empty", [], 0.0), ("Django", [django_source().root], THINK_S)]:
        rounds = [await first_result(rig, outlast, files, think_s) for _ in range(rig.scale(3, quick=1))]
        starting, first = map(median, zip(*rounds, strict=True))
        table.append([name, duration(think_s), duration(starting), duration(first)])
    added, work = first - THINK_S, "Start to the first command's result, in Django"
    return Result(
        table=table,
        targets=[target(work, "the model's time and 100 ms", f"+{duration(added)}", added <= 0.1)],
    )
