"""Keeping within a server's limit on visibility calls, however many callers there are."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable


class RateLimit:
    """At most `per_second` calls in any second. A burst of that many does not wait."""

    def __init__(self, per_second: int) -> None:
        self._calls = deque([-math.inf] * per_second, maxlen=per_second)

    async def wait(self) -> None:
        now = time.monotonic()
        turn = max(now, self._calls[0] + 1)
        self._calls.append(turn)
        await asyncio.sleep(turn - now)


class SharedRefresh:
    """Runs `refresh` once for all callers that are content with the same result."""

    def __init__(self, refresh: Callable[[], Awaitable[None]]) -> None:
        self._refresh = refresh
        self._lock = asyncio.Lock()
        self.started = -math.inf
        """When the last refresh that succeeded began, on the monotonic clock."""

    async def since(self, moment: float) -> None:
        """Return once a refresh that began at `moment` or later has ended."""
        if self.started >= moment:
            return
        async with self._lock:
            if self.started < moment:
                started = time.monotonic()
                await self._refresh()
                self.started = started
