"""The signals `say` and `event`. The workflow only counts them; an activity copies them to the store."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import ActivityError

from outlast.activities.signals import SignalActivities
from outlast.core.protocol import Inbox, Run, RunState
from outlast.workflows.dispatch import call

LONGEST_PAUSE_S = 60


class SignalStore:
    def __init__(self, state: RunState, inbox: Inbox, has_ended: Callable[[], bool]) -> None:
        self._state, self._inbox, self._has_ended = state, inbox, has_ended
        self._in_order = asyncio.Lock()

    async def store(self) -> None:
        """Copy the received signals to the store, and retry until that works.

        If the task ends first, the signals are still in its history, where a resume finds them.
        """
        inbox, options = self._inbox, self._state.options
        run = Run(task=self._state.task, run=workflow.info().run_id, store=options.store)
        async with self._in_order:
            pause_s = 0.5
            while inbox.stored < inbox.received and not self._has_ended():
                waiting = inbox.received - inbox.stored
                try:
                    await call(
                        SignalActivities.store_signals, run, "message: store", options, activity_attempts=10
                    )
                    inbox.stored += waiting
                except ActivityError as error:
                    workflow.logger.warning("Messages could not be stored yet: %s", error.cause)
                    with suppress(TimeoutError):
                        await workflow.wait_condition(self._has_ended, timeout=pause_s)
                    pause_s = min(LONGEST_PAUSE_S, pause_s * 1.5)
