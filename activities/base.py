"""How an activity joins its task's session."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import assert_never

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from outlast.activities.interceptor import current_activity_attempt
from outlast.core.error_kinds import (
    HELD_ELSEWHERE,
    NEEDS_ANOTHER_WORKER,
    NEWER_FORMAT,
    SUPERSEDED,
    WRONG_STORE,
    WRONG_WORKER,
)
from outlast.core.errors import Outage, OutlastError
from outlast.core.protocol import Options, StepInput, StepResult, Wait
from outlast.engine import outcomes
from outlast.engine.context import StepFunction
from outlast.engine.effects import Effects
from outlast.engine.runtime import Runtime
from outlast.engine.sandboxes.profile import profile_of
from outlast.engine.session import Advanced, Session
from outlast.sandboxes.guest_client import Superseded
from outlast.storage.checkpoints.views import result_at


@dataclass
class Activities:
    runtime: Runtime
    worker: str
    options: Options

    @property
    def effects(self) -> Effects:
        """The `Effects` for what the running activity does itself, outside a step function."""
        return Effects(current_activity_attempt.get())

    async def advance(self, step: StepInput, run: StepFunction) -> StepResult:
        """Join the step's work and commit it, unless an earlier activity attempt has committed it."""
        with self.only_if_right_for(step):
            session, follows_on = await self.session_for(step)
            with self.joined(session):
                try:
                    number = step.tries + activity.info().attempt
                    advanced = await session.advance(run, step, number, may_be_committed=not follows_on)
                except asyncio.CancelledError:
                    if len(session.activities) == 1:
                        await session.leave()
                    raise
                except Superseded:
                    raise Outage(SUPERSEDED, "The sandbox has moved on to a later step", 0) from None
        return self.with_findings(session, _result_of(advanced, session), step.holder)

    async def session_for(self, step: StepInput) -> tuple[Session, bool]:
        """The task's session, and whether the step follows on from it.

        A step follows on if this is its first activity attempt and this worker committed the step before.
        Nobody else can then have committed it, so the store need not be asked.
        """
        session, attempt = self.runtime.session(step.task), current_activity_attempt.get()
        is_first = step.tries + activity.info().attempt == 1 and step.holder == self.worker
        follows_on = is_first and session.head is not None and session.head.checkpoint.step == step.after
        if follows_on:
            attempt.confirmed_at = session.head_at
        await attempt.ensure_current()
        current = self.runtime.session(step.task)  # The session may have been evicted during that request.
        return current, follows_on and current is session

    @contextmanager
    def joined(self, session: Session) -> Iterator[None]:
        with session.activities.joined(current_activity_attempt.get()):
            yield
        session.touch()

    @contextmanager
    def only_if_right_for(self, step: StepInput) -> Iterator[None]:
        """Pass the step on if another worker has the task, or if this one lacks what the task needs."""
        if step.holder and step.holder != self.worker:
            message = f"Passing this step to worker {step.holder}, which holds the task"
            raise _non_retryable(message, HELD_ELSEWHERE, activity.info().attempt - 1)
        try:
            if step.model_extra:
                raise OutlastError(NEWER_FORMAT, "A newer release of Outlast has scheduled this step")
            if not step.store and step.state == "running":
                raise OutlastError(NEWER_FORMAT, "An older release has scheduled this step")
            if step.store not in ("", self.options.store):
                raise OutlastError(
                    WRONG_STORE, f"The task is not in this worker's store, {self.runtime.store.url}"
                )
            yield
        except OutlastError as error:
            if error.kind not in NEEDS_ANOTHER_WORKER:
                raise
            # A step that names its holder would only come back here, so the workflow schedules it anew.
            raise _non_retryable(error.message, WRONG_WORKER) if step.holder else passing_on(error) from None

    def with_findings(self, session: Session, result: StepResult, holder: str | None) -> StepResult:
        """Adds what the workflow cannot tell from the checkpoint, since it depends on the app."""
        if holder != self.worker:
            result.worker = self.worker
        agent = self.runtime.app.agents.get(result.agent)
        if agent and session.head and (checkpoint := session.head.checkpoint).step == result.step:
            last, state = checkpoint.sandbox, checkpoint.state
            if last and not last.is_retired and checkpoint.agent != state.agent:
                result.leaves_sandbox = last.profile != profile_of(agent, self.runtime.settings)
            is_first_reply = (
                checkpoint.kind in ("start", "resume", "message", "sandbox") and result.next == "model"
            )
            if not (checkpoint.candidate or (last and last.step == checkpoint.step)):
                result.needs_sandbox = any(
                    call.in_sandbox and not call.gated for call in state.pending[1:]
                ) or (is_first_reply and agent.sandbox_tools and checkpoint.workspace.files > 0)
        return result


def _result_of(advanced: Advanced, session: Session) -> StepResult:
    """A step's outcome in the flat form that workflow history records."""
    result = result_at(advanced.checkpoint)
    match advanced.stopped:
        case None:
            # Dropping an early command costs its sandbox, so a pause waits if that has unsaved files.
            is_costly_to_drop = session.has_early_command and result.unsaved
            result.must_finish = is_costly_to_drop or session.calls.runs_in_parallel_after(
                advanced.checkpoint
            )
        case outcomes.NeedsApproval(approvals):
            result.asks = approvals
        case Wait() as wait:
            result.wait = wait
        case outcomes.NeedsCompaction(overflowed):
            result.next, result.overflowed = "compact", overflowed
        case outcomes.Failed(failure):
            result.next, result.failure = "failed", failure
        case outcomes.NothingToSave(processes_alive):
            result.processes_alive = result.unsaved = processes_alive
            result.sandbox = None
        case outcomes.Interrupted() | outcomes.NothingToRead():
            pass
        case unknown:
            assert_never(unknown)
    return result


def passing_on(error: OutlastError) -> Outage:
    return Outage(WRONG_WORKER, f"Waiting for another worker. {error.message}")


def _non_retryable(message: str, kind: str, *details: object) -> ApplicationError:
    benign = ApplicationErrorCategory.BENIGN
    return ApplicationError(message, *details, type=kind, non_retryable=True, category=benign)
