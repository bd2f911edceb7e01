"""The wait between a model's reply and the next request to it, with the servers near and far."""

import asyncio
from statistics import median

from benchmarks.contenders import Bare, Contender, Dbos, LangGraph, LangGraphInBackground, Outlast, Plugin
from benchmarks.model import Job
from benchmarks.results import Result, duration, target, times
from benchmarks.rig import FAR, NEAR, Rig

THINK_S = 0.5
COMMIT_FIRST = (Plugin, Dbos, LangGraph)


class OutlastWithHosts(Outlast):
    name = "Outlast, with a list of hosts"
    hosts = "api.example.com"
    """No command reaches it."""


AT = {
    FAR: (Outlast, OutlastWithHosts, *COMMIT_FIRST, LangGraphInBackground),
    NEAR: (Outlast, Dbos, LangGraph, Bare),
}


async def wait_of(rig: Rig, contender: Contender) -> float:
    job = Job(pairs=rig.scale(20, quick=3), think_s=THINK_S)
    await contender.run(job)
    contender.worker.kill()
    return median(rig.arrivals.gaps(job)) - THINK_S


async def run(rig: Rig) -> Result:
    waits = {}
    for distance, kinds in AT.items():
        contenders = await asyncio.gather(*(kind.warmed_up(rig, distance) for kind in kinds))
        waits[distance] = {type(contender): await wait_of(rig, contender) for contender in contenders}
    far, near = waits[FAR], waits[NEAR]

    best = min(COMMIT_FIRST, key=far.__getitem__)
    goal, to_dbos = "a third of the best peer that commits first", near[Outlast] / near[Dbos]
    return Result(
        table=[
            ["", "Far", "On loopback"],
            *(
                [kind.name, *(duration(at[kind]) if kind in at else "" for at in (far, near))]
                for kind in far | near
            ),
        ],
        targets=[
            *(
                target(work, goal, times(far[kind] / far[best]), far[kind] <= far[best] / 3)
                for work, kind in [
                    ("The wait, far", Outlast),
                    ("The same with a list of hosts", OutlastWithHosts),
                ]
            ),
            target("The wait, on loopback", "1.5x DBOS", times(to_dbos), to_dbos <= 1.5),
        ],
        headline=(
            f"With Temporal {FAR.database_ms} ms away and the store {FAR.store_ms} ms away, a task waits "
            f"**{duration(far[Outlast])}** between a model's reply and its next request, and that includes "
            f"its command. The best peer that commits each step, {best.name}, waits {duration(far[best])}."
        ),
        bars={kind.name: far[kind] * 1000 for kind in far if kind is not OutlastWithHosts},
    )
