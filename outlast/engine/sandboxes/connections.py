"""What a worker remembers of each task's sandbox. Losing it costs only a new connection."""

import asyncio
import time
from dataclasses import dataclass, field
from datetime import datetime

from outlast.core.settings import ProviderName
from outlast.sandboxes.guest_client import Guest
from outlast.sandboxes.provider import Provider


@dataclass
class Known:
    task: str
    provider: ProviderName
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
        self._known: dict[str, Known] = {}

    def get(self, task: str) -> Known | None:
        return self._known.get(task)

    async def take(self, provider: Provider, sandbox: Known) -> tuple[Known, Guest]:
        """The connection is the caller's alone until it is given back."""
        known = self.get(sandbox.task)
        if known and known.name == sandbox.name and known.idle_guest:
            guest, known.idle_guest = known.idle_guest, None
            return known, guest
        guest = await Guest.connect(await provider.connect(sandbox.name))
        if not known or known.name != sandbox.name:
            await self.disconnect(sandbox.task)
            sandbox.losses = known.losses if known else sandbox.losses
            known = self._known[sandbox.task] = sandbox
        return known, guest

    async def give_back(self, known: Known, guest: Guest) -> None:
        known.used_at = time.monotonic()
        if known.idle_guest or self.get(known.task) is not known:
            await guest.close()
        else:
            known.idle_guest = guest

    async def disconnect(self, task: str) -> None:
        if (known := self.get(task)) and known.idle_guest:
            guest, known.idle_guest = known.idle_guest, None
            await guest.close()

    async def forget(self, task: str) -> Known | None:
        await self.disconnect(task)
        return self._known.pop(task, None)

    async def forget_idle(self, idle_s: float) -> None:
        for task, known in list(self._known.items()):
            if not known.in_use and known.idle_s > idle_s:
                await self.forget(task)

    async def close(self) -> None:
        await asyncio.gather(*map(self.forget, list(self._known)))
