"""Keeping within a server's limit on visibility calls, however many callers there are."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable

PATIENCE_S = 0.3
MAX_STALE_S = 15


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
    """Runs one `refresh` at a time. Callers share it, or skip it if the last one is recent enough."""

    def __init__(self, refresh: Callable[[], Awaitable[None]]) -> None:
        self._refresh = refresh
        self._running: asyncio.Task[None] | None = None
        # When the last successful refresh started and ended.
        self._started = self._ended = -math.inf

    async def ensure(self, max_age_s: float = 0) -> None:
        """Make sure that the result is at most `max_age_s` old. With 0, wait for a refresh that begins now.

        A caller that allows some age is polling, so it keeps the last result if a refresh is slow.
        """
        asked = time.monotonic()
        if not max_age_s:
            while self._started < asked:
                await asyncio.shield(self._run())
        elif (age := asked - self._ended) > max_age_s:
            done, _ = await asyncio.wait([self._run()], timeout=PATIENCE_S if age < MAX_STALE_S else None)
            for task in done:
                task.result()

    def _run(self) -> asyncio.Task[None]:
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._timed())
            # A refresh can fail with nobody waiting, so its error is read here. The next caller retries.
            self._running.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._running

    async def _timed(self) -> None:
        started = time.monotonic()
        await self._refresh()
        self._started, self._ended = started, time.monotonic()
