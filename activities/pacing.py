"""Keeps a busy worker's backlog inside its activities, where waiting cannot time out.

A finished step starts a workflow task, which times out if it waits too long for the worker. So only a few
tasks may be between two steps at once. The others delay their results, and go on sending heartbeats.

Those heartbeats are work too, and so is each sandbox that waits. So a burst of new tasks joins the line a few
at a time, which keeps the line short for the tasks that have begun.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

from cachetools import LRUCache

from outlast.core.protocol import StepResult
from outlast.core.turnstile import Turnstile

MOST_BETWEEN_STEPS = 16
MOST_NEW_IN_LINE = 3
BESIDE_A_STEP = ("hold_next_step", "start_sandbox", "restore_workspace")
_LAST_FOR_NOW = ("release_sandbox", "end_task")


class Pacing:
    def __init__(self, longest_s: float = 2) -> None:
        """A task that is paused or moves to another worker gives up its place after `longest_s`."""
        self._turnstile = Turnstile(MOST_BETWEEN_STEPS, longest_s)
        self._new_in_line = asyncio.Semaphore(MOST_NEW_IN_LINE)
        self._between_steps: LRUCache[str, Callable[[], None]] = LRUCache(1000)

    async def run(self, task: str, activity: str, step: Callable[[], Awaitable[Any]]) -> Any:
        self._leave(task)
        result = await step()
        self._leave(task)  # Calls that run side by side share one place.
        async with self._new_in_line if activity == "begin_task" else nullcontext():
            self._between_steps[task] = await self._turnstile.enter()
        if activity in _LAST_FOR_NOW or (isinstance(result, StepResult) and _waits(result)):
            self._leave(task)
        return result

    def _leave(self, task: str) -> None:
        if leave := self._between_steps.pop(task, None):
            leave()


def _waits(result: StepResult) -> bool:
    return bool(result.asks or result.wait) or result.next == "input"
