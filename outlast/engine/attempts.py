"""Keeps a worker that was frozen from acting for a step that Temporal has since given to another.

A late checkpoint loses to the first one by itself. Whatever cannot be undone, such as starting a call or
removing a sandbox, comes after `ensure_current()`.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from outlast.core.errors import Outage


@dataclass(eq=False)
class Attempt:
    """One attempt at an activity."""

    ask_temporal: Callable[[], Awaitable[None]]
    """Raises `Outage` unless the activity is still this attempt's."""
    safe_for_s: float
    """For this long after such a confirmation, Temporal cannot time the attempt out."""
    confirmed_at: float = float("-inf")
    heartbeat_at: float = field(default_factory=time.monotonic)
    in_doubt: bool = False

    async def ensure_current(self) -> None:
        for _ in range(2):  # The worker may also have been frozen while the answer was on its way.
            if (asked_at := time.monotonic()) - self.confirmed_at > self.safe_for_s:
                await self.ask_temporal()
                self.confirmed_at = asked_at

    def note_heartbeat(self) -> None:
        self.in_doubt = not self.seems_current
        self.heartbeat_at = time.monotonic()

    @property
    def seems_current(self) -> bool:
        """Whether the worker has run without a stall. It asks nobody, so it only guards harmless work."""
        return not self.in_doubt and time.monotonic() - self.heartbeat_at <= self.safe_for_s


class JoinedAttempts:
    """The attempts that have joined a session. Its work outlives each, and acts on behalf of the latest."""

    def __init__(self) -> None:
        self._joined: list[Attempt] = []
        self._any = asyncio.Event()
        self._last: Attempt | None = None

    def __len__(self) -> int:
        return len(self._joined)

    @contextmanager
    def joined(self, attempt: Attempt) -> Iterator[None]:
        self._joined.append(attempt)
        self._last = attempt
        self._any.set()
        try:
            yield
        finally:
            self._joined.remove(attempt)
            if not self._joined:
                self._any.clear()

    @property
    def seems_current(self) -> bool:
        return self._last is not None and self._last.seems_current

    async def ensure_current(self) -> None:
        """Between two activities, waits for the next."""
        while True:
            await self._any.wait()
            for attempt in self._joined[-1:]:
                try:
                    return await attempt.ensure_current()
                except Outage:
                    if self._joined[-1:] == [attempt]:
                        raise


current: ContextVar[Attempt | JoinedAttempts | None] = ContextVar("attempt", default=None)


async def ensure_current() -> None:
    """Raise if Temporal gave this activity to another worker. Skips the request after a recent one."""
    if (attempt := current.get()) is not None:
        await attempt.ensure_current()
