"""A local sandbox and a store with nothing of Temporal between them, for timing snapshots alone."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from benchmarks.rig import Rig
from outlast.core.settings import Settings
from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.guest_client import Guest
from outlast.sandboxes.operations import Environment, Shell
from outlast.sandboxes.provider import SandboxSpec
from outlast.sandboxes.providers.local import LocalProvider
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.stores import open_store
from tests.support.metering import Meter

TASK = "bench"


class Workbench:
    def __init__(self, guest: Guest, settings: Settings, name: str) -> None:
        self._guest, self._settings = guest, settings
        self._step, self._workspace_token = 1, "loaded"
        self.workspace = settings.home / "sandboxes" / name / "workspace"
        self.snapshot = Snapshot()
        self.snapshots = Snapshots(open_store(settings.store_url))
        self.snapshots.store.exists("connect")
        self.meter = Meter().attach(self.snapshots.store)

    async def load(self, snapshot: Snapshot) -> None:
        limits = Environment(max_files=self._settings.max_files, max_bytes=self._settings.max_workspace_bytes)
        changes = partial(self.snapshots.changes, snapshot)
        await self._guest.load(
            step=self._step, workspace_token=self._workspace_token, changes=changes, environment=limits
        )
        self.snapshot = snapshot

    async def run(self, script: str) -> None:
        """Run a command and store what has changed."""
        ran = await self._guest.run(
            step=self._step,
            holds=self._workspace_token,
            operation=Shell(script=script, timeout_s=600),
            store=partial(self.snapshots.extend, TASK, self.snapshot),
            on_output=lambda text: None,
        )
        assert ran.outcome.ok, ran.outcome.text
        self._step, self._workspace_token, self.snapshot = self._step + 1, ran.workspace_token, ran.stored


@asynccontextmanager
async def workbench(rig: Rig, store: str) -> AsyncIterator[Workbench]:
    """With cold caches."""
    settings, name = Settings(home=rig.new_directory(), store=store), uuid.uuid4().hex
    provider = LocalProvider(settings, TASK)
    await provider.create(SandboxSpec(name, TASK, Sandbox()))
    try:
        guest = await Guest.connect(await provider.connect(name))
        yield Workbench(guest, settings, name)
        await guest.close()
    finally:
        await provider.destroy(name)
