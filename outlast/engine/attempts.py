"""Keeps a worker that was frozen from acting for a step that has since gone to another.

A late checkpoint loses to the first one by itself. Whatever cannot be undone, such as starting a call or
removing a sandbox, comes after `ensure_current()`.
"""

import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Attempt:
    renew: Callable[[], Awaitable[None]]
    """Raises `Outage` unless the step is still this attempt's."""
    safe_for_s: float
    """How long after a renewal the step cannot have been given to another."""
    renewed_at: float = float("-inf")


current: ContextVar[Attempt | None] = ContextVar("attempt", default=None)


async def ensure_current(*, scheduled_after: float = float("-inf")) -> None:
    """Free if the attempt was renewed just now, or its step was scheduled after a recent monotonic time."""
    if attempt := current.get():
        attempt.renewed_at = max(attempt.renewed_at, scheduled_after)
        for _ in range(2):  # The worker may also have been frozen while the answer was on its way.
            if (asked_at := time.monotonic()) - attempt.renewed_at > attempt.safe_for_s:
                await attempt.renew()
                attempt.renewed_at = asked_at
