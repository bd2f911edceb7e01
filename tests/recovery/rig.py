"""A deployment of worker processes that keeps its settings to itself, so that many can run side by side."""

import asyncio
import json
import os
import shutil
import uuid
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from outlast import Client
from outlast.agents.prompts import NEW_SANDBOX
from outlast.core.settings import Settings
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import ScriptedModel, call
from tests.recovery.processes import Worker
from tests.support.deployment import Deployment
from tests.support.waiting import until_async

APP = "tests.recovery.app"
HEARTBEAT_TIMEOUT_S = 2
PATIENCE_S = 120

needs_mounts = pytest.mark.skipif(
    not (os.access("/dev/fuse", os.W_OK) and shutil.which("fusermount3")),
    reason="mounts need /dev/fuse and the fuse3 package",
)


def shell(command, **arguments):
    return call("shell", command=command, **arguments)


HELD = shell("echo $RANDOM$RANDOM >> runs; until [ -e /tmp/go ]; do sleep 0.05; done; cat runs")
"""Runs until `Rig.let_go`. Each start appends a number of its own."""


class Rig(Deployment):
    """Temporal's and the store's addresses come from the environment."""

    def __init__(self, directory, script, **settings):
        self.directory, self.home = directory, directory / "home"
        self.outside = directory / "outside"
        self.outside.mkdir(parents=True)
        (self.outside / "effects").touch()
        self.workers, self.variables, self.cleanup = [], {}, AsyncExitStack()
        self.setenv(OUTSIDE=self.outside)
        self.configure(task_queue=f"test-{uuid.uuid4().hex[:8]}", store=directory / "store")
        self.configure(**{"heartbeat_timeout_s": HEARTBEAT_TIMEOUT_S, "sweep_every_s": 1, **settings})
        self.model = self.cleanup.enter_context(ScriptedModel(script))
        self.setenv(**self.model.env)

    async def __aenter__(self):
        return self

    async def __aexit__(self, kind, *_):
        for worker in self.workers:
            worker.kill()
        await until_async(lambda: not any(worker.alive for worker in self.workers))
        for worker in self.workers[-4:] if kind else ():
            print(f"--- {worker.log}\n{worker.log.read_text()[-3000:]}")
        await self.destroy_sandboxes()
        await self.cleanup.aclose()

    def setenv(self, **variables):
        """None leaves a setting at its default."""
        self.variables |= {name: "" if value is None else str(value) for name, value in variables.items()}
        self._client = None

    @property
    def client(self):
        store, queue = self.variables["OUTLAST_STORE"], self.variables["OUTLAST_TASK_QUEUE"]
        self._client = self._client or Client(Settings(home=self.home, store=store, task_queue=queue))
        return self._client

    async def launch(self, app=APP, *, home="home", fault="", **variables):
        env = {**os.environ, **self.variables, **variables}
        env |= {"OUTLAST_HOME": str(self.directory / home), "OUTLAST_FAULT": fault}
        log = self.directory / f"worker-{len(self.workers)}-{uuid.uuid4().hex[:4]}.log"
        return await asyncio.to_thread(lambda: self._keep(Worker(app, env, log)))

    def _keep(self, worker):
        self.workers.append(worker)
        return worker

    async def spawn(self, app=APP, **options):
        """A worker that is serving. Those of one `home` share their sandboxes."""
        worker = await self.launch(app, **options)
        await eventually(lambda: worker.serving or not worker.alive)
        assert worker.serving, worker.log.read_text()
        return worker

    async def until(self, task, condition, timeout=PATIENCE_S):
        async def met():
            status = await self.client.status(task)
            assert condition(status) or not status.ended, f"The task ended first: {status!r}"
            return status if condition(status) else None

        return await until_async(met, timeout, every=0.25)  # Many rigs ask at once.

    async def finish(self, task, state="completed"):
        status = await asyncio.wait_for(self.client.wait(task), PATIENCE_S)
        assert status.state == state, status
        return status

    async def approve(self, task):
        [approval] = await self.approvals(task)
        await self.client.approve(task, approval.id)

    def task_store(self, task):
        return TaskStore(self.client.store, task)

    def effects(self, task=None):
        effects = map(json.loads, (self.outside / "effects").read_text().splitlines())
        return [effect for effect in effects if task in (None, effect["task"])]

    def labels(self):
        return [effect["label"] for effect in self.effects()]

    def hold(self, label):
        """The function call with this label has its effect, and then waits for `release`."""
        (self.outside / f"hold-{label}").touch()

    def release(self, label):
        (self.outside / f"hold-{label}").unlink()

    def requests(self):
        """How often each reply was asked for, in order."""
        counts = Counter(request.turn for request in self.model.requests)
        return [counts[turn] for turn in range(len(counts))]

    def remains(self):
        """The directories of local sandboxes, dead or alive."""
        return [path for home in self.homes for path in home.glob("sandboxes/outlast-*")]

    async def running(self, other_than=None):
        """The number that `HELD` has written, once it has."""

        def started():
            for sandbox in self.remains():
                try:
                    runs = (sandbox / "workspace/runs").read_text()
                except FileNotFoundError:
                    continue
                if runs not in ("", other_than):
                    return runs
            return None

        return await eventually(started)

    def let_go(self):
        for sandbox in self.remains():
            (sandbox / "tmp/go").touch()

    async def new_sandboxes(self, task):
        """For each tool result, whether the model was told that the sandbox is a new one."""
        return [NEW_SANDBOX in "".join(result.notices) for result in await self.results(task)]

    async def events(self, task, kind):
        """The attributes of one kind of event, such as `activity_task_started`, with each one's time."""
        field = f"{kind}_event_attributes"
        events = [event for history in await self.histories(task) for event in history.events]
        return [
            (getattr(event, field), event.event_time.ToNanoseconds() / 1e9)
            for event in events
            if event.HasField(field)
        ]


async def eventually(condition):
    return await until_async(condition, PATIENCE_S, every=0.1)


async def side_by_side(cases, at_once=5):
    """Run named coroutines together, since each mostly waits for a timeout. Fails with all that failed."""
    slots, failures = asyncio.Semaphore(at_once), []

    async def run(name, case):
        async with slots:
            try:
                await case
            except Exception as error:
                error.add_note(f"In the case {name}")
                failures.append(error)

    await asyncio.gather(*(run(name, case) for name, case in cases.items()))
    if failures:
        raise ExceptionGroup(f"{len(failures)} of {len(cases)} cases failed", failures)
