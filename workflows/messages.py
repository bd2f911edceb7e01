"""The signal `say`: each message is numbered and moved to the store, so the workflow only keeps a count."""

import asyncio
from itertools import accumulate

from temporalio import workflow
from temporalio.exceptions import ActivityError

from outlast.core.contracts import Say
from outlast.core.protocol import Inbox, Messages, RunState
from outlast.workflows.dispatch import call

with workflow.unsafe.imports_passed_through():
    from outlast.activities.lifecycle import LifecycleActivities

MAX_BATCH_CHARACTERS = 100_000
_OVERHEAD = 300


class Mailbox:
    def __init__(self, progress: RunState, inbox: Inbox) -> None:
        self._progress, self._inbox = progress, inbox
        self._unstored: list[Say] = []
        self._in_order = asyncio.Lock()

    def accept(self, say: Say) -> None:
        """Count it at once, so that the next model call waits for it."""
        self._unstored.append(say)
        self._inbox.said += 1

    async def store(self) -> None:
        async with self._in_order:
            while self._unstored:
                batch = self._next_batch()
                first = self._inbox.said - len(self._unstored) + 1
                messages = Messages(task=self._progress.task, first=first, messages=batch)
                try:
                    await call(
                        LifecycleActivities.keep_messages, messages, "message: store", self._progress.options
                    )
                except ActivityError as error:
                    # The store refuses writes for good, so the next step ends the task with that cause.
                    workflow.logger.error("%d messages could not be stored: %s", len(batch), error.cause)
                    self._inbox.said -= len(batch)
                del self._unstored[: len(batch)]

    def _next_batch(self) -> list[Say]:
        sizes = accumulate(len(say.text) + _OVERHEAD for say in self._unstored)
        return self._unstored[: max(1, sum(size <= MAX_BATCH_CHARACTERS for size in sizes))]
