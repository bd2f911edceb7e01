"""Turns a burst of work into a queue, so that it cannot starve the tasks that are under way."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache, lru_cache


class Turnstile:
    """Lets `width` callers work at once. After `longest_s`, a caller goes on but gives up its place."""

    def __init__(self, width: int, longest_s: float = 1) -> None:
        self._longest_s = longest_s
        # A semaphore belongs to one loop, and a script may use one `Client` in several.
        self._places = lru_cache(1)(lambda _loop: asyncio.Semaphore(width))

    async def enter(self) -> Callable[[], None]:
        """Wait for a turn. Returns the function that ends it."""
        loop = asyncio.get_running_loop()
        places = self._places(loop)
        await places.acquire()
        leave = cache(places.release)  # Only the first call counts.
        loop.call_later(self._longest_s, leave)
        return leave

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        leave = await self.enter()
        try:
            yield
        finally:
            leave()
