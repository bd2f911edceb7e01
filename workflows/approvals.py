"""Decisions. The root workflow takes all of them, and the first valid one for an approval wins."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from outlast.activities.signals import SignalActivities
from outlast.activities.steps import StepActivities
from outlast.core.contracts import Approval, Decided, Decision, Failure, Verdict, as_received, explain
from outlast.core.error_kinds import BAD_EDIT, UNKNOWN_APPROVAL
from outlast.core.protocol import EditCheck, Inbox, Run, RunState
from outlast.workflows.dispatch import call
from outlast.workflows.failures import failure_of
from outlast.workflows.state import all_asked

VET_ACTIVITY_ATTEMPTS = 3
VET_TIMEOUT = timedelta(seconds=90)
"""Other decisions wait while an edit is checked, so the check must not take long."""
RECHECK_AFTER_S = [2**power for power in range(12)]
"""The pauses, over an hour in all, before a signal's edit that could not be checked is tried again."""
MAX_SETTLED_BYTES = 20_000
"""How many bytes of past decisions the workflow keeps, to answer late deciders. The store has them all."""
MAX_REFUSALS = 100


class _Unchecked(ApplicationError):
    """An edit was not found wrong, but an outage kept it from being checked."""


class Approvals:
    def __init__(self, state: RunState, inbox: Inbox, changed: Callable[[], None]) -> None:
        self._state, self._inbox, self._changed = state, inbox, changed
        self._in_order = asyncio.Lock()
        self._timed: set[str] = set()
        self._refusals: dict[str, Failure] = {}

    def parse(self, body: Any) -> Decision:
        try:
            return Decision.model_validate(as_received(body))
        except ValidationError as error:
            raise ApplicationError(f"Not a decision: {explain(error)}", type="bad_decision") from None

    def check_known(self, decision: Decision) -> None:
        if decision.approval not in self._inbox.decisions:
            self._open(decision.approval)

    async def decide(self, decision: Decision) -> Decided:
        """Returns the decision that won, which may be an earlier one."""
        # Checking a decision can take an activity, and a later decision must not overtake it.
        async with self._in_order:
            if decision.approval not in self._inbox.decisions:
                self._record(await self._check(decision))
            return self._inbox.decisions[decision.approval]

    async def decide_patiently(self, decision: Decision) -> None:
        """Decide for a signal. Its sender cannot retry, so a check that meets an outage is retried here."""
        try:
            if decision.id in self._refusals:
                return
            for pause_s in RECHECK_AFTER_S:
                with suppress(_Unchecked):
                    await self.decide(decision)
                    return
                await self._until_closed(decision.approval, pause_s, "pause before checking an edit again")
            await self.decide(decision)
        except ApplicationError as error:
            if decision.id:
                refusals = [*self._refusals.items(), (decision.id, failure_of(error))]
                self._refusals = dict(refusals[-MAX_REFUSALS:])
            raise

    def verdict(self, approval: str, decision_id: str) -> Verdict:
        """What became of a decision that was sent as a signal."""
        if refusal := self._refusals.get(decision_id):
            return Verdict(refusal=refusal)
        if decided := self._inbox.decisions.get(approval):
            return Verdict(decided=decided)
        return Verdict(refusal=failure_of(_unknown(approval)) if self._is_closed(approval) else None)

    def watch_expiry(self) -> None:
        for approval in all_asked(self._state):
            if approval.expires_at and approval.id not in self._timed:
                self._timed.add(approval.id)
                asyncio.ensure_future(self._expire(approval))  # noqa: RUF006 (the workflow holds its tasks)

    async def _check(self, decision: Decision) -> Decided:
        approval = self._open(decision.approval)
        sent_at = workflow.now()
        if approval.expires_at and approval.expires_at <= sent_at:
            sent_at = await self._sent_at(decision) or sent_at
            if approval.expires_at <= sent_at:
                return _expiry(approval)
        edit = decision.arguments if decision.approved else None
        if edit is not None:
            await self._vet(approval, edit)
        self._open(approval.id)  # The task may have ended meanwhile.
        fields = decision.model_dump(exclude={"id", "arguments"})
        return Decided(**fields, arguments=edit, at=sent_at)

    async def _sent_at(self, decision: Decision) -> datetime | None:
        """When Temporal took the signal. That is long before now if no worker was running."""
        run = Run(task=self._state.task, run=workflow.info().run_id, decision=decision)
        with suppress(ActivityError):
            return await call(SignalActivities.find_decision_time, run, "check expiry", self._state.options)
        return None

    def _open(self, approval_id: str) -> Approval:
        for approval in all_asked(self._state):
            if approval.id == approval_id:
                return approval
        raise _unknown(approval_id)

    async def _vet(self, approval: Approval, arguments: dict[str, Any]) -> None:
        task, options = approval.task or self._state.task, self._state.options
        edit = EditCheck(task=task, store=options.store, call=approval.call, arguments=arguments)
        summary = f"check edit: {approval.tool}"
        try:
            problem = await call(
                StepActivities.vet_edit,
                edit,
                summary,
                options,
                activity_attempts=VET_ACTIVITY_ATTEMPTS,
                timeout=VET_TIMEOUT,
            )
        except ActivityError as error:
            problem = f"They could not be checked: {error.cause}"
            if not (isinstance(error.cause, ApplicationError) and error.cause.non_retryable):
                raise _Unchecked(f"The edited arguments were refused. {problem}", type=BAD_EDIT) from None
        if problem:
            raise ApplicationError(f"The edited arguments were refused. {problem}", type=BAD_EDIT)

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
        asked = (approval.id for approval in all_asked(self._state))
        return approval_id in self._inbox.decisions or approval_id not in asked

    def _record(self, decided: Decided) -> None:
        decisions, needed = self._inbox.decisions, {approval.id for approval in all_asked(self._state)}
        decisions[decided.approval] = decided
        self._changed()
        kept = 0
        for settled in [key for key in reversed(decisions) if key not in needed]:
            kept += len(decisions[settled].model_dump_json())
            if kept > MAX_SETTLED_BYTES:
                del decisions[settled]


def _unknown(approval_id: str) -> ApplicationError:
    return ApplicationError(f"The task has no open approval {approval_id!r}", type=UNKNOWN_APPROVAL)


def _expiry(approval: Approval) -> Decided:
    return Decided(approval=approval.id, approved=False, at=workflow.now(), expired=True)
