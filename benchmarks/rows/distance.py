"""Pairs with the store and the sandbox each 50 ms away. The sandbox is Modal's client on a stand-in."""

from statistics import median

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.results import Result, duration
from benchmarks.rig import Distance, Rig
from tests.support.modal_server import ModalServer

ROUND_TRIP_MS = 50


async def run(rig: Rig) -> Result:
    modal = rig.cleanup.enter_context(ModalServer())
    table, near = [["Store", "Sandbox", "A pair", "Round trips added"]], 0.0
    for store_ms, sandbox_ms in [(0, 0), (0, ROUND_TRIP_MS), (ROUND_TRIP_MS,) * 2]:
        modal.latency_ms = sandbox_ms
        outlast = await Outlast.warmed_up(
            rig,
            Distance(0, store_ms),
            OUTLAST_SANDBOX="modal",
            **modal.variables(rig.directory),
        )
        job = Job(pairs=rig.scale(20, quick=3))
        await outlast.run(job)
        outlast.worker.kill()
        pair = median(rig.arrivals.gaps(job))
        near = near or pair
        added = (pair - near) * 1000 / ROUND_TRIP_MS
        table.append([f"+{store_ms} ms", f"+{sandbox_ms} ms", duration(pair), f"{added:.1f}"])
    return Result(table=table)
