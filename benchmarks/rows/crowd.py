"""200 tasks at once on one worker, with a model that takes a second."""

import asyncio
from typing import Any

from benchmarks.contenders import Floor, Outlast, Plugin
from benchmarks.model import Job
from benchmarks.processes import detached_cpu_s, timed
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
    heading = [
        "All done after",
        "Steps a second",
        "CPU for a task, with its commands",
        "Timeouts and retries",
    ]
    table, seconds, cpu, counts = [[f"{tasks} tasks of {pairs} pairs", *heading]], {}, {}, {}
    for kind in (Outlast, Plugin, Floor):
        contender, jobs = await kind.warmed_up(rig), [Job(pairs=pairs, think_s=1) for _ in range(tasks)]
        worker = contender.worker
        before = worker.cpu_s + worker.childrens_cpu_s
        async with detached_cpu_s() as sandboxes:
            seconds[kind] = took = await timed(asyncio.gather(*map(contender.run, jobs)))
        cpu[kind] = (worker.cpu_s + worker.childrens_cpu_s - before + sum(sandboxes)) / tasks
        worker.kill()
        counts[kind] = sum([mishaps(event) for job in jobs for event in await contender.history(job)])
        rate = f"{tasks * (2 * pairs + 1) / took:.0f}"
        table.append([kind.name, duration(took), rate, duration(cpu[kind]), str(counts[kind])])
    lead, share = seconds[Plugin] / seconds[Outlast], cpu[Outlast] / cpu[Plugin]
    measured, met = f"{times(lead)}; {counts[Outlast]}", lead >= 1.5 and not counts[Outlast]
    return Result(
        table=table,
        targets=[
            target(
                f"{tasks} tasks at once", "1.5x as fast as the plugin; no timeouts or retries", measured, met
            ),
            target(
                "CPU of the worker and its sandboxes", "a third of the plugin's", times(share), share <= 1 / 3
            ),
        ],
    )
