"""What looks at every task, through each interface, in a usual store and in one ten times larger."""

import asyncio
from datetime import timedelta

from benchmarks.interfaces import Feature, Interfaces, Rows, side_by_side
from benchmarks.model import Job
from benchmarks.results import Result
from benchmarks.rig import Rig
from outlast.maintenance import check, gc

FEATURES = {
    "`list`": Feature(lambda client: client.list(), "list", "tasks"),
    "`approvals`": Feature(lambda client: client.approvals(), "approvals", "approvals"),
    "`usage`": Feature(lambda client: client.usage("person"), "usage --by person", "usage?by=person"),
    "`check`": Feature(check, "check"),
    "`gc --dry-run`": Feature(lambda client: gc(client, timedelta(0), True), "gc --older-than 0s --dry-run"),
}


async def run(rig: Rig) -> Result:
    interfaces, usual, larger = await Interfaces.start(rig), rig.scale(20, quick=2), rig.scale(10, quick=2)

    async def after_adding(tasks: int) -> Rows:
        await asyncio.gather(*(interfaces.outlast.run(Job(pairs=2)) for _ in range(tasks)))
        return {name: await interfaces.time(feature) for name, feature in FEATURES.items()}

    return side_by_side(await after_adding(usual), await after_adding(usual * (larger - 1)), larger)
