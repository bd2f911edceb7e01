"""How an activity joins its task's session."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from outlast.core.error_kinds import (
    HELD_ELSEWHERE,
    NEEDS_ANOTHER_WORKER,
    NEWER_FORMAT,
    SUPERSEDED,
    WRONG_STORE,
    WRONG_WORKER,
)
from outlast.core.errors import Outage, OutlastError
from outlast.core.protocol import Options, Step, StepResult
from outlast.engine import attempts
from outlast.engine.context import StepFunction
from outlast.engine.runtime import Runtime
from outlast.engine.sandboxes.profile import profile_of
from outlast.engine.session import Session
from outlast.sandboxes.guest_client import Superseded


@dataclass
class Activities:
    runtime: Runtime
    worker: str
    options: Options

    async def advance(self, step: Step, run: StepFunction) -> StepResult:
        """Join the step's work and commit it, unless an earlier attempt has."""
        with self.only_if_right_for(step):
            session, follows_on = await self.session_for(step)
            with self.joined(session):
                try:
                    number = step.tries + activity.info().attempt
                    result = await session.advance(run, step, number, may_be_committed=not follows_on)
                except asyncio.CancelledError:
                    if len(session.attempts) == 1:
                        await session.leave()
                    raise
                except Superseded:
                    raise Outage(SUPERSEDED, "The sandbox has moved on to a later step", 0) from None
        return self.with_findings(session, result, step.holder)

    async def session_for(self, step: Step) -> tuple[Session, bool]:
        """Also says whether the step follows on: it is a first attempt, where the last step was made.

        Such an attempt has nothing to look up, and was scheduled after that step was committed.
        """
        session, attempt = self.runtime.session(step.task), _attempt()
        is_first = step.tries + activity.info().attempt == 1 and step.holder == self.worker
        follows_on = is_first and session.head is not None and session.head.checkpoint.step == step.after
        if follows_on:
            attempt.confirmed_at = session.head_at
        await attempt.ensure_current()
        current = self.runtime.session(step.task)  # The first may have been evicted during that request.
        return current, follows_on and current is session

    @contextmanager
    def joined(self, session: Session) -> Iterator[None]:
        with session.attempts.joined(_attempt()):
            yield
        session.touch()

    @contextmanager
    def only_if_right_for(self, step: Step) -> Iterator[None]:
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
            if last and last.workspace_token and checkpoint.agent != state.agent:
                result.leaves_sandbox = last.profile != profile_of(agent, self.runtime.settings)
            is_first_reply = checkpoint.kind in ("start", "resume", "message") and result.next == "model"
            if not (last and last.step == checkpoint.step):
                result.needs_sandbox = any(
                    call.in_sandbox and not call.gated for call in state.pending[1:]
                ) or (is_first_reply and agent.sandbox_tools and checkpoint.workspace.files > 0)
        return result


def passing_on(error: OutlastError) -> Outage:
    return Outage(WRONG_WORKER, f"Waiting for another worker. {error.message}")


def _non_retryable(message: str, kind: str, *details: object) -> ApplicationError:
    benign = ApplicationErrorCategory.BENIGN
    return ApplicationError(message, *details, type=kind, non_retryable=True, category=benign)


def _attempt() -> attempts.Attempt:
    attempt = attempts.current.get()
    assert isinstance(attempt, attempts.Attempt), "The interceptor sets it"
    return attempt
