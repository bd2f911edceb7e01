"""The loop: one agent's work, step by step. The root workflow runs it, and so does each handoff's child."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from temporalio import workflow

from outlast.core.contracts import Approval, Decided
from outlast.core.protocol import Inbox, RunState
from outlast.workflows.steps import Steps


class Loop:
    def __init__(self, progress: RunState, inbox: Inbox, changed: Callable[[], Awaitable[None]]) -> None:
        self._progress, self._inbox, self._changed = progress, inbox, changed
        self._steps = Steps(progress, changed)

    async def run(self) -> None:
        """Work until the task is over or handed off, or this workflow's history is full."""
        progress, inbox, steps = self._progress, self._inbox, self._steps
        handoffs = progress.position.handoffs
        while not is_over(progress, inbox) and progress.position.handoffs == handoffs:
            if self._is_blocked():
                await self._wait_for_a_person()
            elif progress.position.next == "tool":
                await steps.run_tools(self._decision())
            elif inbox.said > progress.position.heard:
                await steps.hear(inbox.said)
            elif progress.position.next == "compact":
                await steps.compact()
            else:
                await steps.call_model()
            if self._must_renew():
                return

    def _is_blocked(self) -> bool:
        undecided = self._approval() is not None and self._decision() is None
        return self._inbox.paused or undecided or awaits_input(self._progress, self._inbox)

    async def _wait_for_a_person(self) -> None:
        progress, inbox = self._progress, self._inbox
        paused = progress.paused = inbox.paused
        progress.doing = None
        await self._changed()

        def news() -> bool:
            return not self._is_blocked() or inbox.paused != paused or self._must_renew()

        if holds_sandbox(progress):
            if not paused and progress.options.release_after_s:
                with suppress(TimeoutError):
                    grace_s = progress.options.release_after_s
                    await workflow.wait_condition(news, timeout=grace_s, timeout_summary="sandbox grace")
                    return
            await self._steps.release_sandbox()
        await workflow.wait_condition(news)
        progress.paused = paused and inbox.paused

    def _approval(self) -> Approval | None:
        """The next call's approval, if one has been asked for."""
        position = self._progress.position
        key = position.calls[0].key if position.next == "tool" else None
        return next((approval for approval in self._progress.asked if approval.call == key), None)

    def _decision(self) -> Decided | None:
        approval = self._approval()
        return self._inbox.decisions.get(approval.id) if approval else None

    def _must_renew(self) -> bool:
        return self._inbox.renew or history_is_full(self._progress.options.max_history_events)


def is_over(progress: RunState, inbox: Inbox) -> bool:
    """A message that comes in during the final answer reopens the task."""
    position = progress.position
    return position.next == "failed" or (position.next == "done" and inbox.said <= position.heard)


def awaits_input(progress: RunState, inbox: Inbox) -> bool:
    return progress.position.next == "input" and inbox.said <= progress.position.heard


def holds_sandbox(progress: RunState) -> bool:
    return progress.sandbox is not None and progress.sandbox.state == "running"


def history_is_full(max_events: int) -> bool:
    info = workflow.info()
    return info.get_current_history_length() >= max_events or info.is_continue_as_new_suggested()
