"""100 pairs of a model call and a command that edits a file and prints 4 KB."""

import asyncio
from statistics import median

from benchmarks.contenders import Dbos, Floor, LangGraph, Outlast, Plugin
from benchmarks.model import Job
from benchmarks.processes import timed
from benchmarks.results import Result, duration, size, target, times
from benchmarks.rig import Rig


async def run(rig: Rig) -> Result:
    pairs, rounds = rig.scale((100, 3), quick=(10, 1))
    contenders = await asyncio.gather(
        *(kind.warmed_up(rig) for kind in (Outlast, Plugin, Dbos, LangGraph, Floor))
    )
    wall: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    cpu: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    kept: dict[str, int] = {}
    for round in range(rounds):  # In turns, so that a busy moment does not fall on one contender alone.
        for contender in contenders:
            if round and isinstance(contender, Plugin) and rig.size != "long":
                continue  # It takes longer than all the others together.
            job, cpu_before = Job(pairs=pairs), contender.worker.cpu_s
            wall[contender.name].append(await timed(contender.run(job)) / pairs)
            cpu[contender.name].append((contender.worker.cpu_s - cpu_before) / pairs)
            kept.setdefault(contender.name, await contender.kept_bytes(job))

    pair = {name: median(seconds) for name, seconds in wall.items()}
    ours = pair[Outlast.name]
    lead, overhead = pair[Plugin.name] / ours, ours / pair[Floor.name]
    return Result(
        table=[
            ["", "A pair", "Relative to Outlast", "Worker's CPU for a pair", "History or database"],
            *(
                [
                    name,
                    duration(seconds),
                    times(seconds / ours),
                    duration(median(cpu[name])),
                    size(kept[name]),
                ]
                for name, seconds in pair.items()
            ),
        ],
        targets=[
            target(f"{pairs} pairs", "1.6x two empty activities", times(overhead), overhead <= 1.6),
            target("The same", "5x faster than Temporal's plugin", times(lead), lead >= 5),
        ],
    )
