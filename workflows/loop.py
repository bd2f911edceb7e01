"""The loop: one agent's work, step by step. The root workflow runs it, and so does each handoff."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from temporalio import workflow

from outlast.core.protocol import Inbox, RunState, next_step
from outlast.workflows.children import Children
from outlast.workflows.state import (
    decision_on_next_call,
    has_sandbox,
    has_unread,
    history_is_full,
    is_interrupted,
    is_over,
)
from outlast.workflows.steps import Steps


class Loop:
    def __init__(self, state: RunState, inbox: Inbox, changed: Callable[[], None]) -> None:
        self._state, self._inbox, self._changed = state, inbox, changed
        self._steps = Steps(state, inbox, changed)
        self._children = Children(state, inbox, changed)

    async def run(self) -> None:
        """Work until the task is over or handed off, or this workflow's history is full."""
        try:
            await self._run()
        except (Exception, asyncio.CancelledError):
            # Not in `finally`, which also runs when a stopped worker drops the workflow.
            await self._stop_background_work()
            raise
        await self._stop_background_work()

    async def _run(self) -> None:
        state, inbox, steps = self._state, self._inbox, self._steps
        handoffs = state.last.handoffs
        while not is_over(state, inbox) and state.last.handoffs == handoffs:
            if is_interrupted(state, inbox):
                await self._stop_children()
            if self._is_blocked():
                await self._wait()
            else:
                # While the attempts of best of N are at work, a message waits for their result.
                await steps.run(next_step(state.last, has_unread(state, inbox) and not state.batch))
            self._children.start_wanted()
            if state.last.leaves_sandbox:
                await steps.save_sandbox()
                await steps.release_sandbox()
            if self._must_continue_as_new():
                return

    def _is_blocked(self) -> bool:
        state, inbox = self._state, self._inbox
        if self._is_paused():
            return True
        if is_interrupted(state, inbox):
            return False
        if self._children.running:
            return True
        if state.last.wait:
            return inbox.received == state.polled and not self._steps.timed_out
        if state.last.next == "tool":
            approval, decision = decision_on_next_call(state, inbox)
            return approval is not None and decision is None
        return state.last.next == "input" and not has_unread(state, inbox)

    async def _wait(self) -> None:
        """Wait for a person, a time, an event or children. A long wait holds no worker and no sandbox."""
        state = self._state
        paused = state.paused = self._is_paused()
        state.doing, had_children = None, self._children.running
        self._changed()

        def has_news() -> bool:
            return not self._is_blocked() or self._is_paused() != paused or self._must_continue_as_new()

        self._steps.start_deadline_timer()
        await self._steps.finish_opening_sandbox()
        if paused or has_sandbox(state):
            await self._give_up_sandbox(has_news, at_once=paused)
        await workflow.wait_condition(has_news)
        state.paused = paused and self._is_paused()
        if had_children and not self._children.running and state.last.processes_alive:
            # Without this save, merging the children would overwrite what background processes wrote.
            await self._steps.save_sandbox()

    async def _give_up_sandbox(self, has_news: Callable[[], bool], at_once: bool) -> None:
        state, options = self._state, self._state.options
        if not at_once and await _within(options.release_after_s, has_news, "keep the sandbox"):
            return
        await self._steps.save_sandbox()
        if state.last.processes_alive and not at_once:
            if await _within(options.keep_processes_s, has_news, "keep background processes"):
                return
            await self._steps.save_sandbox()
        # A decision that came during the save was made while the processes still ran, so keep the sandbox.
        if at_once or not has_news():
            await self._steps.release_sandbox()

    def _is_paused(self) -> bool:
        return self._inbox.paused and not self._state.last.must_finish

    def _must_continue_as_new(self) -> bool:
        """Whether history is full. A new run inherits no children, so running children must end first."""
        is_full = self._inbox.hand_back or history_is_full(self._state.options.max_history_events)
        return is_full and not self._children.running

    async def _stop_children(self) -> None:
        """Stop children for an interrupt. Completed sub-agents are still merged, and attempts start anew."""
        await self._children.cancel()
        if self._state.last.next == "attempts":
            self._state.batch = []

    async def _stop_background_work(self) -> None:
        await self._children.cancel()
        await self._steps.stop()


async def _within(seconds: float, condition: Callable[[], bool], summary: str) -> bool:
    if seconds and not condition():
        with suppress(TimeoutError):
            await workflow.wait_condition(condition, timeout=seconds, timeout_summary=summary)
    return condition()
