"""The faults of a chaos run, and the workers that they strike."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import get_args

from outlast.core.faults import FaultPoint
from tests.recovery.rig import HEARTBEAT_TIMEOUT_S, eventually
from tests.support.sandboxes import destroy_sandboxes, live_sandboxes
from tests.support.waiting import until_async

HOMES = ("home", "home", "other-home")
WEIGHTS = {
    "kill_worker": 8,
    "stop_worker": 3,
    "freeze_worker": 8,
    "destroy_sandboxes": 16,
    "restart_temporal": 1,
    "restart_minio": 2,
}
OUTAGES = ("restart_temporal", "restart_minio")
OVERLAP = 0.4
"""The share of faults that do not wait for the tasks to get further since the one before."""


class Faults:
    def __init__(self, rig, app, temporal, minio, chance):
        self._rig, self._app, self._temporal, self._minio, self._chance = rig, app, temporal, minio, chance
        self._workers = {}
        self._striking = False
        self.dealt = Counter()
        self.under_way = set()
        self.temporal_is_up = asyncio.Lock()

    async def keep_worker(self, slot):
        """Replace the worker whenever it dies. Some of the new ones die by themselves at a fault point."""
        while True:
            await eventually(lambda: self.under_way.isdisjoint(OUTAGES))  # Or it would refuse to start.
            armed = self._striking and self._chance.random() < 0.3
            point = self._chance.choice(get_args(FaultPoint)) if armed else ""
            worker = await self._rig.launch(self._app, home=HOMES[slot], fault=point)
            self._workers[slot] = worker
            while worker.alive:
                await asyncio.sleep(0.1)
            if self._workers.pop(slot, None) and armed and worker.serving:
                self.dealt["crash_at_fault_point"] += 1

    async def ready(self):
        await eventually(lambda: len(self._serving()) == len(HOMES))

    async def strike(self, count, kinds, minutes):
        """Paced by the tasks' progress, since a fault proves little against tasks that stand still."""
        self._striking = True
        deadline = time.monotonic() + 60 * minutes
        async with asyncio.TaskGroup() as faults:
            while self.dealt.total() < count and time.monotonic() < deadline:
                if self._chance.random() > OVERLAP:
                    await self._progress()
                await asyncio.sleep(self._chance.uniform(0.05, 0.6))
                # Every kind comes once before chance takes over, so that a short run has them all.
                due = [kind for kind in kinds if not self.dealt[kind]] or kinds
                [kind] = self._chance.choices(due, [WEIGHTS[kind] for kind in due])
                if kind not in self.under_way:
                    faults.create_task(self._deal(kind))
        self._striking = False

    async def _progress(self):
        """Until the model is next called. Tasks that never get there are reported as stuck in the end."""
        model = self._rig.model
        before = model.request_count
        with suppress(TimeoutError):
            await until_async(lambda: model.request_count > before, timeout=8, every=0.1)

    async def _deal(self, kind):
        """One that finds nothing to strike does not count."""
        self.under_way.add(kind)
        if await getattr(self, kind)():
            self.dealt[kind] += 1
            if self.dealt.total() % 25 == 0:
                print(f"{self.dealt.total()} faults so far", flush=True)
        self.under_way.remove(kind)

    async def kill_worker(self):
        return await self._end_worker(lambda worker: worker.kill())

    async def stop_worker(self):
        return await self._end_worker(lambda worker: worker.terminate())

    async def freeze_worker(self):
        if slots := self._serving():
            worker = self._workers[self._chance.choice(slots)]
            worker.freeze()
            await asyncio.sleep(self._chance.uniform(0.5, 4) * HEARTBEAT_TIMEOUT_S)
            worker.thaw()
        return bool(slots)

    async def destroy_sandboxes(self):
        if homes := [home for home in sorted(self._rig.homes) if live_sandboxes(home)]:
            await asyncio.to_thread(destroy_sandboxes, self._chance.choice(homes))
        return bool(homes)

    async def restart_temporal(self):
        async with self.temporal_is_up:
            return await self._restart(self._temporal)

    async def restart_minio(self):
        return await self._restart(self._minio)

    async def _end_worker(self, end):
        if slots := self._serving():
            worker = self._workers.pop(self._chance.choice(slots))
            end(worker)
            await eventually(lambda: not worker.alive)
        return bool(slots)

    async def _restart(self, server):
        server.kill()
        await asyncio.sleep(self._chance.uniform(0, 1.5) * HEARTBEAT_TIMEOUT_S)
        await asyncio.to_thread(server.start)
        return True

    def _serving(self):
        return [slot for slot, worker in sorted(self._workers.items()) if worker.alive and worker.serving]
