"""Finds out whether Temporal still counts an activity as this worker's.

A worker can be frozen or cut off for longer than the heartbeat timeout. Temporal then gives the activity to
another worker, and the first one wakes up knowing nothing of it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from outlast.core.errors import Outage


@dataclass(eq=False)
class ActivityAttempt:
    """One of Temporal's attempts at an activity."""

    ask_temporal: Callable[[], Awaitable[None]]
    """Raises `Outage` unless Temporal still counts this as the activity's current attempt."""
    safe_for_s: float
    """For this long after Temporal has confirmed the attempt, it cannot time the attempt out."""
    confirmed_at: float = float("-inf")
    heartbeat_at: float = field(default_factory=time.monotonic)
    in_doubt: bool = False
    """Whether the worker has stalled or is stopping, so that Temporal may give the activity to another."""

    async def ensure_current(self) -> None:
        """Raise if Temporal has replaced this activity attempt. An answer is trusted for `safe_for_s`."""
        for _ in range(2):  # The worker may also have been frozen while the answer was on its way.
            if (asked_at := time.monotonic()) - self.confirmed_at > self.safe_for_s:
                await self.ask_temporal()
                self.confirmed_at = asked_at

    def note_heartbeat(self) -> None:
        self.in_doubt = not self.seems_current
        self.heartbeat_at = time.monotonic()

    @property
    def seems_current(self) -> bool:
        """Whether the worker has run without a stall. This is a guess, so it only guards harmless work."""
        return not self.in_doubt and time.monotonic() - self.heartbeat_at <= self.safe_for_s


class JoinedActivityAttempts:
    """The activity attempts that have joined a session.

    A step's work outlives them, and acts for the latest.
    """

    def __init__(self) -> None:
        self._joined: list[ActivityAttempt] = []
        self._any = asyncio.Event()
        self._last: ActivityAttempt | None = None

    def __len__(self) -> int:
        return len(self._joined)

    @contextmanager
    def joined(self, attempt: ActivityAttempt) -> Iterator[None]:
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
        """Check the latest activity attempt. Between two activities, wait for the next one."""
        while True:
            await self._any.wait()
            for attempt in self._joined[-1:]:
                try:
                    return await attempt.ensure_current()
                except Outage:
                    if self._joined[-1:] == [attempt]:
                        raise
