"""Drives a provider's sandboxes as a task would, with a list of changes in place of a store."""

import shlex
import uuid

import pytest

from outlast.core.settings import Settings
from outlast.sandboxes import open_provider
from outlast.sandboxes.guest_client import Guest
from outlast.sandboxes.operations import Environment, Shell
from outlast.sandboxes.provider import SandboxSpec


def on(*providers):
    """Run a test with the `fleet` of each of these."""
    return pytest.mark.parametrize("fleet", providers, indirect=True)


def unique(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:12]}"


def _keep(changes):
    return [change._replace(content=[b"".join(change.content)]) for change in changes]


class Fleet:
    """The sandboxes of one new deployment."""

    def __init__(self, kind, config, deployment=None):
        self.kind = kind
        self.config = config
        self.deployment = deployment or unique("test")
        self.provider = self.another_worker()
        self.connected = []

    def another_worker(self):
        return open_provider(self.kind, Settings(), self.deployment)

    def plan(self, *, name=None, mounts=(), **options):
        config = self.config.model_copy(update=options)
        return Box(self, SandboxSpec(name or unique("box"), "Task/1 é", config, tuple(mounts)))

    async def start(self, changes=(), **options):
        box = self.plan(**options)
        await box.start(changes)
        return box

    async def names(self):
        return sorted(listed.name for listed in await self.provider.list())

    async def disconnect(self):
        for box in self.connected:
            await box.disconnect()

    async def aclose(self):
        await self.disconnect()
        for name in await self.names():
            await self.provider.destroy(name)


class Box:
    def __init__(self, fleet, spec):
        self.fleet = fleet
        self.spec = spec
        self.name = spec.name
        self.step = 0
        self.workspace_token = "0" * 32
        self.changes = []
        """What the last command changed."""
        self._guest = None

    async def start(self, changes=()):
        await self.disconnect()
        await self.fleet.provider.create(self.spec)
        mounts = tuple(mount.path for mount in self.spec.mounts)
        environment = Environment(mounts=mounts, max_files=10**5, max_bytes=2**30)
        guest = await self.guest()
        await guest.load(
            step=self.step,
            workspace_token=self.workspace_token,
            changes=lambda: changes,
            environment=environment,
        )

    async def guest(self):
        if not self._guest:
            self._guest = await Guest.connect(await self.fleet.provider.connect(self.name))
            self.fleet.connected.append(self)
        return self._guest

    async def disconnect(self):
        guest, self._guest = self._guest, None
        if guest:
            await guest.close()

    async def run(self, script, *, timeout_s=60, language="shell", on_output=lambda text: None):
        guest = await self.guest()
        script = f"exec python3 -c {shlex.quote(script)}" if language == "python" else script
        operation = Shell(script=script, timeout_s=timeout_s)
        ran = await guest.run(
            step=self.step + 1,
            holds=self.workspace_token,
            operation=operation,
            store=_keep,
            on_output=on_output,
        )
        self.step, self.workspace_token, self.changes = self.step + 1, ran.workspace_token, ran.stored
        return ran.outcome

    async def output(self, script, **options):
        outcome = await self.run(script, **options)
        assert outcome.ok, outcome.text
        return outcome.text.strip()

    async def python(self, script):
        return await self.output(script, language="python")
