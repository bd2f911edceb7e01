"""The worker's CPU for a pair, at the start of a task and once the model's request has grown to 650 KB."""

from bisect import bisect
from statistics import median
from time import monotonic

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.processes import sampling
from benchmarks.results import Result, duration, target, times
from benchmarks.rig import Rig

PAIR_KB = 4.4
"""What a pair adds to the request: 4 KB of output, and the call."""
WARM_UP = 3
"""These pairs also pay for the sandbox's start."""


async def run(rig: Rig) -> Result:
    pairs, window, rounds = rig.scale((165, 30, 7), quick=(16, 5, 1))
    outlast = await Outlast.warmed_up(rig)
    cpu: dict[int, list[float]] = {WARM_UP: [], pairs - window: []}
    for _ in range(rounds):
        job = Job(pairs=pairs)
        async with sampling(lambda: (monotonic(), outlast.worker.cpu_s), 0.005) as samples:
            await outlast.run(job)
        used = [samples[bisect(samples, (at,)) - 1][1] for at in rig.arrivals.of(job)]
        for first in cpu:
            cpu[first].append((used[first + window] - used[first]) / window)

    sizes = [f"{(first + window / 2) * PAIR_KB:.0f} KB" for first in cpu]
    early, late = map(median, cpu.values())
    return Result(
        table=[
            ["The request", "Worker's CPU for a pair"],
            [sizes[0], duration(early)],
            [sizes[1], duration(late)],
        ],
        targets=[
            target(
                f"A pair's CPU at {sizes[1]}",
                "1.3x that at the start",
                times(late / early),
                late <= 1.3 * early,
            )
        ],
    )
