"""What a worker remembers of each task's sandbox. Losing it costs only a new connection."""

import asyncio
import time
from dataclasses import dataclass, field
from datetime import datetime

from outlast.sandboxes.guest_client import Guest
from outlast.sandboxes.provider import Provider


@dataclass
class SandboxHandle:
    task: str
    provider: str
    name: str
    started_at: datetime
    idle_guest: Guest | None = None
    warnings: tuple[str, ...] = ()
    """From removing the sandbox that this one replaces."""
    losses: tuple[int, int] = (0, 0)
    """A step, and how often a sandbox died under its command."""
    in_use: int = 0
    used_at: float = field(default_factory=time.monotonic)

    @property
    def idle_s(self) -> float:
        return time.monotonic() - self.used_at


class Connections:
    def __init__(self) -> None:
        self._handle: dict[str, SandboxHandle] = {}

    def get(self, task: str) -> SandboxHandle | None:
        return self._handle.get(task)

    async def take(self, provider: Provider, sandbox: SandboxHandle) -> tuple[SandboxHandle, Guest]:
        """The connection is the caller's alone until it is given back."""
        handle = self.get(sandbox.task)
        if handle and handle.name == sandbox.name and handle.idle_guest:
            guest, handle.idle_guest = handle.idle_guest, None
            return handle, guest
        guest = await Guest.connect(await provider.connect(sandbox.name))
        if not handle or handle.name != sandbox.name:
            await self.disconnect(sandbox.task)
            sandbox.losses = handle.losses if handle else sandbox.losses
            handle = self._handle[sandbox.task] = sandbox
        return handle, guest

    async def give_back(self, handle: SandboxHandle, guest: Guest) -> None:
        handle.used_at = time.monotonic()
        if handle.idle_guest or self.get(handle.task) is not handle:
            await guest.close()
        else:
            handle.idle_guest = guest

    async def disconnect(self, task: str) -> None:
        if (handle := self.get(task)) and handle.idle_guest:
            guest, handle.idle_guest = handle.idle_guest, None
            await guest.close()

    async def forget(self, task: str) -> SandboxHandle | None:
        await self.disconnect(task)
        return self._handle.pop(task, None)

    async def forget_idle(self, idle_s: float) -> None:
        for task, handle in list(self._handle.items()):
            if not handle.in_use and handle.idle_s > idle_s:
                await self.forget(task)

    async def close(self) -> None:
        await asyncio.gather(*map(self.forget, list(self._handle)))
