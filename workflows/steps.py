"""The activities behind each of the loop's steps."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError

from outlast.core.contracts import Decided
from outlast.core.protocol import RunState, Step, StepResult
from outlast.workflows.dispatch import call_holder, raise_if_cancelled

with workflow.unsafe.imports_passed_through():
    from outlast.activities.lifecycle import LifecycleActivities
    from outlast.activities.model import ModelActivities
    from outlast.activities.sandbox import SandboxActivities
    from outlast.activities.snapshot import SnapshotActivities
    from outlast.activities.tools import ToolActivities

LONGEST_REPLY = timedelta(hours=2)


class Steps:
    def __init__(self, progress: RunState, changed: Callable[[], Awaitable[None]]) -> None:
        self._progress, self._changed = progress, changed

    async def call_model(self) -> None:
        position = self._progress.position
        summary = f"model: {position.agent}, turn {position.usage.turns + 1}"
        await self._take(ModelActivities.call_model, summary, self._step(), timeout=LONGEST_REPLY)

    async def compact(self) -> None:
        step = self._step(overflowed=self._progress.position.overflowed)
        await self._take(
            ModelActivities.compact, "model: compact the conversation", step, timeout=LONGEST_REPLY
        )

    async def hear(self, said: int) -> None:
        await self._take(
            LifecycleActivities.hear_messages, "message: add to the conversation", self._step(said=said)
        )

    async def run_tools(self, decision: Decided | None) -> None:
        """Run the next call, or the next few side by side. They commit in the order of the reply."""
        progress = self._progress
        calls, after = progress.position.calls, progress.position.step
        will_run = decision.approved if decision else not calls[0].gated
        if calls[0].in_sandbox and will_run and (not progress.sandbox or progress.sandbox.state != "running"):
            await self._open_sandbox()
            if progress.position.step != after:
                return

        asking = calls[0].gated and not decision
        await self._announce(", ".join(call.summary for call in calls))
        running = [
            asyncio.create_task(
                call_holder(
                    ToolActivities.run_tool,
                    self._step(ahead=ahead, decision=None if ahead else decision),
                    f"ask for approval: {call.summary}" if asking and not ahead else call.summary,
                    progress,
                )
            )
            for ahead, call in enumerate(calls)
        ]
        try:
            for ahead, (call, run) in enumerate(zip(calls, running, strict=True)):
                self._move_to(await run)
                if progress.position.step != after + ahead + 1:
                    break
                progress.asked = [approval for approval in progress.asked if approval.call != call.key]
        except (Exception, asyncio.CancelledError):
            # Not in `finally`, which also runs when a stopped worker drops the workflow.
            await _stop(running)
            raise
        await _stop(running)

    async def release_sandbox(self) -> None:
        progress = self._progress
        with suppress(ActivityError):  # The workers' sweep removes what is left.
            await self._take(SandboxActivities.release_sandbox, "sandbox: release", self._step(), attempts=10)
        raise_if_cancelled()
        if progress.sandbox:
            progress.sandbox = progress.sandbox.model_copy(update={"state": "released"})
        # The wait may outlast this worker, and it holds nothing now.
        progress.holder, progress.pinned, progress.doing = None, False, None
        await self._changed()

    async def _open_sandbox(self) -> None:
        await self._take(SandboxActivities.start_sandbox, "sandbox: start", self._step())
        if self._progress.position.needs_restore:
            summary = f"workspace: restore step {self._progress.position.step}"
            await self._take(SnapshotActivities.restore_workspace, summary, self._step())

    async def _take(
        self, activity: Callable[[Any, Step], Awaitable[StepResult]], summary: str, step: Step, **limits: Any
    ) -> None:
        await self._announce(summary)
        self._move_to(await call_holder(activity, step, summary, self._progress, **limits))

    async def _announce(self, doing: str) -> None:
        self._progress.doing = doing
        await self._changed()
        raise_if_cancelled()

    def _step(self, **fields: Any) -> Step:
        return Step(task=self._progress.task, after=self._progress.position.step, **fields)

    def _move_to(self, position: StepResult) -> None:
        progress = self._progress
        progress.holder = position.worker or progress.holder
        progress.sandbox = position.sandbox or progress.sandbox
        already = {approval.call for approval in progress.asked}
        asked = [*progress.asked, *(ask for ask in position.asks if ask.call not in already)]
        progress.asked = asked if position.calls else []  # A failed code block drops those after it.
        progress.position = position.model_copy(update={"worker": None, "sandbox": None, "asks": []})
        raise_if_cancelled()


async def _stop(running: list[asyncio.Task[StepResult]]) -> None:
    if unfinished := [run for run in running if run.cancel()]:
        await asyncio.gather(*unfinished, return_exceptions=True)
