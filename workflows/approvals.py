"""Decisions: the first valid one for an approval stands."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from outlast.core.contracts import Approval, Decided, Decision, explain
from outlast.core.protocol import Edit, Inbox, RunState
from outlast.workflows.dispatch import call

with workflow.unsafe.imports_passed_through():
    from outlast.activities.tools import ToolActivities

VET_ATTEMPTS = 3
VET_TIMEOUT = timedelta(seconds=90)
"""Other decisions wait while an edit is vetted, so that may not take long."""
RECHECK_AFTER_S = [2**power for power in range(12)]
"""The pauses, over an hour in all, before a signal's edit that could not be vetted is tried again."""
MAX_SETTLED_BYTES = 20_000
"""Of past decisions that are kept for latecomers. The task's log has them all."""


class _Unchecked(ApplicationError):
    """An edit was not found wrong, but an outage kept it from being vetted."""


class Approvals:
    def __init__(self, progress: RunState, inbox: Inbox, changed: Callable[[], None]) -> None:
        self._progress, self._inbox, self._changed = progress, inbox, changed
        self._in_order = asyncio.Lock()
        self._timed: set[str] = set()

    def read(self, body: Any) -> Decision:
        """Raises the cause if `body` is no decision on one of this task's approvals."""
        try:
            decision = Decision.model_validate(body)
        except ValidationError as error:
            raise ApplicationError(f"Not a decision: {explain(error)}", type="bad_decision") from None
        if decision.approval not in self._inbox.decisions:
            self._open(decision.approval)
        return decision

    async def decide(self, decision: Decision) -> Decided:
        """Returns the decision that stands, which may be an earlier one."""
        # Vetting an edit takes an activity, and a later decision must not overtake it.
        async with self._in_order:
            if decision.approval not in self._inbox.decisions:
                approval = self._open(decision.approval)
                # After a time without workers, signals are handled before timers, whichever came first.
                if approval.expires_at and approval.expires_at <= workflow.now():
                    self._record(_expiry(approval))
                    return self._inbox.decisions[approval.id]
                edit = decision.arguments if decision.approved else None
                if edit is not None:
                    await self._vet(approval, edit)
                    self._open(approval.id)  # The task may have ended meanwhile.
                self._record(Decided(**{**dict(decision), "arguments": edit}, at=workflow.now()))
            return self._inbox.decisions[decision.approval]

    async def decide_patiently(self, decision: Decision) -> Decided:
        """For a signal, whose sender cannot be told to try again. Others may decide during the pauses."""
        for pause_s in RECHECK_AFTER_S:
            with suppress(_Unchecked):
                return await self.decide(decision)
            await self._until_closed(decision.approval, pause_s, "pause before checking an edit again")
        return await self.decide(decision)

    def watch_expiry(self) -> None:
        for approval in self._progress.asked:
            if approval.expires_at and approval.id not in self._timed:
                self._timed.add(approval.id)
                asyncio.ensure_future(self._expire(approval))  # noqa: RUF006 (the workflow holds its tasks)

    def _open(self, approval_id: str) -> Approval:
        for approval in self._progress.asked:
            if approval.id == approval_id:
                return approval
        raise ApplicationError(f"The task has no open approval {approval_id!r}", type="unknown_approval")

    async def _vet(self, approval: Approval, arguments: dict[str, Any]) -> None:
        progress = self._progress
        edit = Edit(task=progress.task, after=progress.position.step, call=approval.call, arguments=arguments)
        try:
            problem = await call(
                ToolActivities.vet_edit,
                edit,
                f"check edit: {approval.tool}",
                progress.options,
                attempts=VET_ATTEMPTS,
                timeout=VET_TIMEOUT,
            )
        except ActivityError as error:
            problem = f"They could not be checked: {error.cause}"
            if not (isinstance(error.cause, ApplicationError) and error.cause.non_retryable):
                raise _Unchecked(f"The edited arguments were refused. {problem}", type="bad_edit") from None
        if problem:
            raise ApplicationError(f"The edited arguments were refused. {problem}", type="bad_edit")

    async def _expire(self, approval: Approval) -> None:
        assert approval.expires_at
        left_s = max((approval.expires_at - workflow.now()).total_seconds(), 0.001)
        await self._until_closed(approval.id, left_s, "approval expiry")
        async with self._in_order:
            if not self._is_closed(approval.id):
                self._record(_expiry(approval))

    async def _until_closed(self, approval_id: str, timeout_s: float, summary: str) -> None:
        with suppress(TimeoutError):
            await workflow.wait_condition(
                lambda: self._is_closed(approval_id), timeout=timeout_s, timeout_summary=summary
            )

    def _is_closed(self, approval_id: str) -> bool:
        asked = (approval.id for approval in self._progress.asked)
        return approval_id in self._inbox.decisions or approval_id not in asked

    def _record(self, decided: Decided) -> None:
        decisions, needed = self._inbox.decisions, {approval.id for approval in self._progress.asked}
        decisions[decided.approval] = decided
        self._changed()
        kept = 0
        for settled in [key for key in reversed(decisions) if key not in needed]:
            kept += len(decisions[settled].model_dump_json())
            if kept > MAX_SETTLED_BYTES:
                del decisions[settled]


def _expiry(approval: Approval) -> Decided:
    return Decided(approval=approval.id, approved=False, at=workflow.now(), expired=True)
