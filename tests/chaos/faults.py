"""The faults of a chaos run, and the workers that they strike."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import get_args

from temporalio.service import RPCError

from outlast.core.errors import Error
from outlast.core.faults import FaultPoint
from outlast.core.settings import Settings
from outlast.engine.sandboxes.commands import MAX_LOSSES
from outlast.sandboxes.providers.local import LocalProvider
from tests.chaos.people import patiently
from tests.chaos.plans import FLOOD
from tests.recovery.rig import HEARTBEAT_TIMEOUT_S, eventually
from tests.support.sandboxes import live_sandboxes
from tests.support.waiting import until_async

HOMES = ("home", "home", "other-home")
WEIGHTS = {
    "kill_worker": 12,
    "stop_worker": 4,
    "freeze_worker": 8,
    "destroy_sandbox": 24,
    "restart_temporal": 1,
    "restart_minio": 2,
    "stall_temporal": 2,
    "stall_minio": 3,
    "terminate_and_resume": 10,
    "cancel_and_resume": 6,
    "pause_and_resume": 8,
    "slow_answer": 8,
    "doubled_answer": 12,
    "full_disk": 2,
    "worker_of_another_app": 2,
    "worker_of_another_store": 1,
    "worker_of_older_release": 2,
}
OUTAGES = ("restart_temporal", "restart_minio")
VISITS = {kind for kind in WEIGHTS if kind.startswith("worker_of_")}
POINTS = [point for point in get_args(FaultPoint) if point != "request.stored"]
"""The client stores the requests here."""
OVERLAP = 0.3
"""The share of faults that do not wait for the tasks to get further since the one before."""


class Faults:
    def __init__(self, rig, app, temporal, minio, shop, people, chance):
        self._rig, self._app, self._temporal, self._minio = rig, app, temporal, minio
        self._shop, self._people, self._chance = shop, people, chance
        self._workers = {}
        self._striking = False
        self._under_way = set()
        self._frozen = set()
        self._destroyed = Counter()
        self.dealt = Counter()
        self.floods = []
        """The tasks that have filled their disks."""

    async def keep_worker(self, slot):
        """Replace the worker whenever it dies. Many of the new ones die or freeze at a fault point."""
        while True:
            await eventually(lambda: self._under_way.isdisjoint(OUTAGES))  # Or it would refuse to start.
            action = self._chance.choice(["", "crash", "freeze"]) if self._striking else ""
            fault = f"{self._chance.choice(POINTS)}:{action}" if action else ""
            worker = await self._rig.launch(self._app, home=HOMES[slot], fault=fault)
            self._workers[slot] = worker
            while worker.alive:
                if worker.frozen and worker not in self._frozen:
                    await self._thaw_later(worker)
                    self._count("freeze_at_fault_point")
                await asyncio.sleep(0.1)
            if self._workers.pop(slot, None) and action == "crash" and worker.serving:
                self._count("crash_at_fault_point")

    async def ready(self):
        await eventually(lambda: len(self._serving()) == len(HOMES))

    async def strike(self, count, kinds, minutes):
        """Paced by the tasks' progress, since a fault proves little against tasks that stand still."""
        self._striking = True
        deadline = time.monotonic() + 60 * minutes
        async with asyncio.TaskGroup() as faults:
            # Every kind comes once before chance takes over, so that a short run has them all.
            while (due := [kind for kind in kinds if not self.dealt[kind]]) or self.dealt.total() < count:
                if time.monotonic() > deadline:
                    break
                if self._chance.random() > OVERLAP:
                    await self._progress()
                await asyncio.sleep(self._chance.uniform(0.02, 0.3))
                if free := [kind for kind in due or kinds if self._may_begin(kind)]:
                    [kind] = self._chance.choices(free, [WEIGHTS[kind] for kind in free])
                    self._under_way.add(kind)
                    faults.create_task(self._deal(kind))
            self._striking = False

    def _may_begin(self, kind):
        """A restarted Temporal lists no workers, and a wrong worker that seems alone fails new tasks."""
        at_once = self._under_way | {kind}
        return kind not in self._under_way and not ("restart_temporal" in at_once and at_once & VISITS)

    async def _progress(self):
        """Until the model is next called. Tasks that never get there are reported as stuck in the end."""
        model = self._rig.model
        before = model.request_count
        with suppress(TimeoutError):
            await until_async(lambda: model.request_count > before, timeout=8, every=0.05)

    async def _deal(self, kind):
        """One that finds nothing to strike does not count."""
        if await getattr(self, kind)():
            self._count(kind)
        self._under_way.remove(kind)

    def _count(self, kind):
        self.dealt[kind] += 1
        if self.dealt.total() % 100 == 0:
            print(f"{self.dealt.total()} faults so far", flush=True)

    async def kill_worker(self):
        return await self._end_worker(lambda worker: worker.kill())

    async def stop_worker(self):
        return await self._end_worker(lambda worker: worker.terminate())

    async def freeze_worker(self):
        if slots := [slot for slot in self._serving() if not self._workers[slot].frozen]:
            worker = self._workers[self._chance.choice(slots)]
            worker.freeze()
            await self._thaw_later(worker)
        return bool(slots)

    async def destroy_sandbox(self):
        """Not so often under one command that it is given up. All its sandboxes have the same name."""
        live = [(home, name) for home in sorted(self._rig.homes) for name in live_sandboxes(home)]
        if live := [(home, name) for home, name in live if self._destroyed[name] < MAX_LOSSES - 2]:
            home, name = self._chance.choice(live)
            self._destroyed[name] += 1
            await LocalProvider(Settings(home=home), "any").destroy(name)
        return bool(live)

    async def restart_temporal(self):
        return await self._restart(self._temporal)

    async def restart_minio(self):
        return await self._restart(self._minio)

    async def stall_temporal(self):
        return await self._stall(self._temporal, once="GET /prices")

    async def stall_minio(self):
        return await self._stall(self._minio, once="GET /basket")

    async def terminate_and_resume(self):
        """Its person resumes it."""

        async def terminate(task):
            await (await self._rig.handle(task)).terminate()

        return await self._on_a_task(terminate)

    async def cancel_and_resume(self):
        return await self._on_a_task(self._rig.client.cancel)

    async def pause_and_resume(self):
        async def pause(task):
            try:
                await self._rig.client.pause(task)
                await asyncio.sleep(self._chance.uniform(0, 1.5))
            finally:  # A pause whose answer was lost may have arrived.
                await patiently(lambda: self._rig.client.resume(task))

        return await self._on_a_task(pause)

    async def slow_answer(self):
        return await self._with_habit("slow_answer")

    async def doubled_answer(self):
        return await self._with_habit("doubled_answer")

    async def full_disk(self):
        self.floods.append(await self._people.see_through(FLOOD, "flooder"))
        return True

    async def worker_of_another_app(self):
        return await self._visit("tests.chaos.wrong_app", home="strangers-home")

    async def worker_of_another_store(self):
        store = str(self._rig.directory / "another-store")
        return await self._visit(self._app, home="strangers-home", OUTLAST_STORE=store)

    async def worker_of_older_release(self):
        return await self._visit("tests.chaos.older_app", home="home")

    async def _thaw_later(self, worker):
        self._frozen.add(worker)
        await asyncio.sleep(self._chance.uniform(0.5, 3) * HEARTBEAT_TIMEOUT_S)
        worker.thaw()
        self._frozen.discard(worker)

    async def _visit(self, app, **options):
        """A wrong worker either refuses to start, or serves for a while."""
        await eventually(lambda: patiently(self._rig.client.has_worker))
        worker = await self._rig.launch(app, **options)
        await eventually(lambda: worker.serving or not worker.alive)
        if worker.alive:
            await asyncio.sleep(self._chance.uniform(0.5, 2) * HEARTBEAT_TIMEOUT_S)
            worker.kill()
        return worker.serving or "another store" in worker.log.read_text()

    async def _on_a_task(self, act):
        with suppress(Error, RPCError):
            if self._people.open:
                await act(self._chance.choice(sorted(self._people.open)))
                return True
        return False

    async def _with_habit(self, habit):
        habits = self._people.habits
        habits[habit] += 1
        while habits[habit] and self._striking:
            await asyncio.sleep(0.1)
        return not habits.pop(habit)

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

    async def _stall(self, server, once):
        """Where it can, the stall begins at the request that tells that an order is about to be sent."""
        before = self._shop.requests.count(once)
        with suppress(TimeoutError):
            await until_async(lambda: self._shop.requests.count(once) > before, timeout=15, every=0.02)
        with server.stalled():
            await asyncio.sleep(self._chance.uniform(1.5, 4))
        return True

    def _serving(self):
        return [slot for slot, worker in sorted(self._workers.items()) if worker.alive and worker.serving]
