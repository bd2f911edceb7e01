"""200 tasks at once on one worker, with a model that takes a second."""

import asyncio
from typing import Any

from benchmarks.contenders import Floor, Outlast, Plugin
from benchmarks.model import Job
from benchmarks.processes import timed
from benchmarks.results import Result, duration, target, times
from benchmarks.rig import Rig

MISHAPS = [
    f"{task}_task_{ending}_event_attributes"
    for task in ("activity", "workflow")
    for ending in ("timed_out", "failed")
]


def mishaps(event: Any) -> int:
    """Timeouts, failures and retries. An activity's retries show only in the number of its last attempt."""
    retries = max(0, event.activity_task_started_event_attributes.attempt - 1)
    return retries + (event.WhichOneof("attributes") in MISHAPS)


async def run(rig: Rig) -> Result:
    tasks, pairs = rig.scale((200, 10), quick=(4, 1))
    table, seconds, counts = (
        [[f"{tasks} tasks of {pairs} pairs", "All done after", "Steps a second", "Timeouts and retries"]],
        {},
        {},
    )
    for kind in (Outlast, Plugin, Floor):
        contender, jobs = await kind.warmed_up(rig), [Job(pairs=pairs, think_s=1) for _ in range(tasks)]
        seconds[kind] = took = await timed(asyncio.gather(*map(contender.run, jobs)))
        contender.worker.kill()
        counts[kind] = sum([mishaps(event) for job in jobs for event in await contender.history(job)])
        table.append([kind.name, duration(took), f"{tasks * (2 * pairs + 1) / took:.0f}", str(counts[kind])])
    lead, goal = seconds[Plugin] / seconds[Outlast], "2x the plugin; no timeouts or retries"
    measured, met = f"{times(lead)}; {counts[Outlast]}", lead >= 2 and not counts[Outlast]
    return Result(table=table, targets=[target(f"{tasks} tasks at once", goal, measured, met)])
