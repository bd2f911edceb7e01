"""One task of many pairs, whose conversation is compacted when it nears the context window."""

import asyncio
from bisect import bisect
from itertools import pairwise
from time import monotonic

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.processes import sampling
from benchmarks.results import Result, duration, size, target, times
from benchmarks.rig import Rig
from outlast.storage.checkpoints.task_store import TaskStore

# The file keeps its length, so that growth in the store is Outlast's and not the workspace's.
EDIT_AND_PRINT = "printf '%06d\\n' {n} > notes.txt; printf '%04095d\\n' {n}"
QUARTERS = 4


def stored_by_quarter(outlast: Outlast, job: Job, ends: list[float]) -> list[int]:
    task_store = TaskStore(outlast.client.store, job.id)
    objects = list(task_store.store.list(task_store.prefix))
    to_monotonic = ends[0] - min(stored.modified for stored in objects).timestamp()
    sizes = [0] * QUARTERS
    for stored in objects:
        sizes[bisect(ends[1:-1], stored.modified.timestamp() + to_monotonic)] += stored.size
    return sizes


async def run(rig: Rig) -> Result:
    outlast = await Outlast.warmed_up(rig)
    job, began = Job(pairs=rig.scale(800, quick=40, long=10_000), commands=[EDIT_AND_PRINT]), monotonic()
    async with sampling(lambda: outlast.worker.memory, 1) as samples:
        await outlast.run(job)

    at = rig.arrivals.of(job)
    ends = at[:: job.pairs // QUARTERS]
    stored = await asyncio.to_thread(stored_by_quarter, outlast, job, ends)
    memory = [max(samples[int(start - began) : int(end - began) + 1]) for start, end in pairwise(ends)]
    window = min(100, job.pairs // QUARTERS)
    slowing = (at[-1] - at[-1 - window]) / (at[2 * window] - at[window])
    swelling, growth = memory[-1] / memory[0], stored[-1] / stored[0]
    quarters = zip(pairwise(ends), memory, stored, strict=True)
    return Result(
        table=[
            ["Quarter", "A pair", "Worker's peak memory", "Added to the store"],
            *(
                [str(n), duration((end - start) * QUARTERS / job.pairs), size(peak), size(added)]
                for n, ((start, end), peak, added) in enumerate(quarters, 1)
            ),
        ],
        targets=[
            target(
                f"{job.pairs:,} pairs",
                f"last {window} at most 1.5x the second",
                times(slowing),
                slowing <= 1.5,
            ),
            target("Its memory, last quarter to first", "flat", times(swelling), swelling <= 1.1),
            target("What it stores, last quarter to first", "linear growth", times(growth), growth <= 1.1),
        ],
    )
