"""Drives a provider's sandboxes as a task would, with a list of changes in place of a store."""

import shlex
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from outlast.core.settings import Settings
from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.guest_client import Guest
from outlast.sandboxes.operations import Environment, Outcome, Shell
from outlast.sandboxes.provider import BucketMount, Provider, SandboxSpec
from outlast.sandboxes.registry import Providers
from outlast.storage.snapshots.changes import Change


class Fleet:
    """The sandboxes of one new deployment."""

    def __init__(self, config: Sandbox, deployment: str | None = None) -> None:
        self.config = config
        self.deployment = deployment or _unique("test")
        self.provider = self.another_worker()
        self.connected: list[Box] = []

    def another_worker(self) -> Provider:
        """The provider as a second process would have it, with nothing in memory."""
        return Providers(Settings(), self.deployment, [self.config]).validated(self.config)

    def plan(
        self,
        *,
        name: str | None = None,
        mounts: Sequence[BucketMount] = (),
        programs: tuple[Path, ...] = (),
        **options: Any,
    ) -> "Box":
        config = self.config.model_copy(update=options)
        self.provider.validate(config)
        return Box(
            self, SandboxSpec(name or _unique("box"), "Task/1 é", config, tuple(mounts), programs=programs)
        )

    async def start(self, changes: Iterable[Change] = (), **options: Any) -> "Box":
        box = self.plan(**options)
        await box.start(changes)
        return box

    async def names(self) -> list[str]:
        return sorted(listed.name for listed in await self.provider.list())

    async def disconnect(self) -> None:
        for box in self.connected:
            await box.disconnect()

    async def aclose(self) -> None:
        await self.disconnect()
        for name in await self.names():
            await self.provider.destroy(name)


class Box:
    """One sandbox, and the step that it has reached."""

    def __init__(self, fleet: Fleet, spec: SandboxSpec) -> None:
        self.fleet = fleet
        self.spec = spec
        self.name = spec.name
        self.step = 0
        self.workspace_token = "0" * 32
        self.changes: list[Change] = []
        """What the last command changed."""
        self.overlays: dict[str, list[Change]] = {}
        """The same for the overlays that it was asked for. A new start restores these."""
        self._guest: Guest | None = None

    async def start(self, changes: Iterable[Change] = ()) -> None:
        await self.disconnect()
        await self.fleet.provider.create(self.spec)
        mounts = tuple(mount.path for mount in self.spec.mounts)
        environment = Environment(mounts=mounts, max_files=10**5, max_bytes=2**30)
        guest = await self.guest()
        await guest.load(
            step=self.step,
            workspace_token=self.workspace_token,
            changes=lambda: changes,
            overlays={name: changed.copy for name, changed in self.overlays.items()},
            environment=environment,
        )

    async def guest(self) -> Guest:
        if not self._guest:
            self._guest = await Guest.connect(await self.fleet.provider.connect(self.name))
            self.fleet.connected.append(self)
        return self._guest

    async def disconnect(self) -> None:
        guest, self._guest = self._guest, None
        if guest:
            await guest.close()

    async def run(
        self,
        script: str,
        *,
        timeout_s: float = 60,
        language: Literal["shell", "python"] = "shell",
        on_output: Callable[[str], None] = lambda text: None,
        overlays: Sequence[str] = (),
    ) -> Outcome:
        guest = await self.guest()
        script = f"exec python3 -c {shlex.quote(script)}" if language == "python" else script
        operation = Shell(script=script, timeout_s=timeout_s)
        ran = await guest.run(
            step=self.step + 1,
            holds=self.workspace_token,
            operation=operation,
            store=_keep,
            overlays=dict.fromkeys(overlays, _keep),
            on_output=on_output,
        )
        self.step, self.workspace_token, self.changes = self.step + 1, ran.workspace_token, ran.stored
        self.overlays = ran.overlays
        return ran.outcome

    async def output(self, script: str, **options: Any) -> str:
        """What a command printed. It must succeed."""
        outcome = await self.run(script, **options)
        assert outcome.ok, outcome.text
        return outcome.text.strip()

    async def python(self, script: str) -> str:
        return await self.output(script, language="python")


def _unique(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex[:12]}"


def _keep(changes: Iterable[Change]) -> list[Change]:
    """The changes with their content read, since it is gone once the stream moves on."""
    return [change._replace(content=[_read(change)]) for change in changes]


def _read(change: Change) -> bytes:
    return b"".join(chunk for chunk in change.content if isinstance(chunk, bytes))
