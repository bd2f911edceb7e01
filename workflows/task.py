"""The workflow of a task, and its one address for decisions, messages and status."""

import asyncio
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    FailureError,
    TerminatedError,
    is_cancelled_exception,
)

from outlast.core.contracts import (
    TASK_WORKFLOW,
    TITLE_MEMO,
    Decided,
    Failure,
    Say,
    State,
    Status,
    TaskInput,
    explain,
)
from outlast.core.protocol import (
    WORKFLOW_TASK_TIMEOUT,
    Begin,
    ContinueState,
    Inbox,
    Options,
    RunState,
    Step,
    StepResult,
)
from outlast.workflows.approvals import Approvals
from outlast.workflows.dispatch import call, call_holder, raise_if_cancelled, uninterrupted
from outlast.workflows.handoff import REPORT_SIGNAL, hand_off
from outlast.workflows.loop import Loop, history_is_full, is_over
from outlast.workflows.messages import Mailbox
from outlast.workflows.publisher import StatusPublisher, status_of
from outlast.workflows.webhook import Announcer

with workflow.unsafe.imports_passed_through():
    from outlast.activities.lifecycle import LifecycleActivities

END_ATTEMPTS = 60
_NOT_OURS = ("bad_input", "collected", "task_exists", "wrong_store")
"""Failures after which the store has no task of this run's, so nothing is written to it."""


@workflow.defn(name=TASK_WORKFLOW, failure_exception_types=[ValidationError])
class AgentTask:
    @workflow.init
    def __init__(self, body: Any = None, carried: ContinueState | None = None) -> None:
        """`body` is a `TaskInput`. `run` parses it, where a bad one can fail the task with its cause."""
        self._begun = carried is not None
        carried = carried or ContinueState(progress=_not_begun(), mail=Inbox())
        self._progress, self._inbox = carried.progress, carried.mail
        self._ended: Status | None = None
        self._approvals = Approvals(self._progress, self._inbox, self._publish)
        self._mailbox = Mailbox(self._progress, self._inbox)
        self._console = StatusPublisher()
        self._announcer = Announcer(already_open=self.status().approvals)

    @workflow.run
    async def run(self, body: Any = None, carried: ContinueState | None = None) -> Status:
        while True:
            try:
                if not self._begun:
                    await self._begin(_read_input(body))
                await self._work()
                failure = self._progress.position.failure
                state: State = "failed" if failure else "completed"
            except (asyncio.CancelledError, FailureError) as error:
                state, failure = _outcome_of(error)
            status = await uninterrupted(self._end(state, failure))
            if status.state != "completed" or is_over(self._progress, self._inbox):
                break
            self._ended = None  # A message came in while the task was ending.

        if state == "cancelled" and workflow.cancellation_reason() is not None:
            raise asyncio.CancelledError
        if status.error:
            raise ApplicationError(status.error.message, type=status.error.kind, non_retryable=True)
        return status

    async def _work(self) -> None:
        """The first agent works here, and each later one in a child."""
        progress, inbox = self._progress, self._inbox
        while not is_over(progress, inbox):
            if progress.position.handoffs == 0:
                await Loop(progress, inbox, self._changed).run()
            else:
                await hand_off(progress, inbox, self._publish)
            if history_is_full(progress.options.max_history_events) and not is_over(progress, inbox):
                self._publish()
                await self._drain()
                raise_if_cancelled()
                carried = ContinueState(progress=progress, mail=inbox)
                workflow.continue_as_new(args=[None, carried], task_timeout=WORKFLOW_TASK_TIMEOUT)

    async def _begin(self, given: TaskInput) -> None:
        progress = self._progress
        request = Begin(task=progress.task, input=given, run=workflow.info().run_id)
        begun = await call(LifecycleActivities.begin_task, request, "task: begin", progress.options)
        progress.position, progress.options, progress.holder = (
            begun.position,
            begun.options,
            begun.position.worker,
        )
        self._inbox.said = begun.said
        workflow.upsert_memo({TITLE_MEMO: begun.title})
        if begun.position.failure and begun.position.failure.kind in _NOT_OURS:
            return
        if given.say:
            self._mailbox.accept(given.say)
        self._begun = True
        await uninterrupted(self._mailbox.store())
        raise_if_cancelled()

    async def _end(self, state: State, failure: Failure | None) -> Status:
        progress = self._progress
        progress.asked, progress.doing = [], "ending"
        status = self.status().model_copy(
            update={"state": state, "error": failure, "sandbox": None, "doing": None}
        )
        if not (failure and failure.kind in _NOT_OURS):
            step = Step(task=progress.task, after=progress.position.step, state=state, failure=failure)
            # Only the store has the result. Any other outcome is known here, and need not wait for it.
            attempts = 0 if state == "completed" else END_ATTEMPTS
            try:
                end = LifecycleActivities.end_task
                status = await call_holder(end, step, f"task: end ({state})", progress, attempts=attempts)
            except ActivityError as error:
                if state == "completed":
                    status.state, status.error = "failed", _failure_of(error)
        progress.sandbox = None
        if status.state != "completed" or is_over(progress, self._inbox):
            self._ended = status
            self._publish()
            await self._drain()
        return status

    async def _drain(self) -> None:
        await workflow.wait_condition(lambda: workflow.all_handlers_finished() and self._announcer.idle)

    async def _changed(self) -> None:
        self._publish()

    def _publish(self) -> None:
        status, options = self.status(), self._progress.options
        self._console.publish(status, options.search_attributes)
        self._approvals.watch_expiry()
        if options.webhooks:
            self._announcer.announce(status, self._inbox)

    @workflow.query
    def status(self) -> Status:
        return self._ended or status_of(self._progress, self._inbox)

    @workflow.signal
    async def decide(self, body: Any = None, *_: Any) -> None:
        try:
            await self._approvals.decide_patiently(self._approvals.read(body))
        except ApplicationError as error:
            workflow.logger.warning("Ignored a decision. %s", error.message)

    @workflow.update
    async def submit_decision(self, body: Any = None, *_: Any) -> Decided:
        return await self._approvals.decide(self._approvals.read(body))

    @submit_decision.validator
    def _check_decision(self, body: Any = None, *_: Any) -> None:
        self._approvals.read(body)

    @workflow.signal
    async def say(self, body: Any = None, *_: Any) -> None:
        try:
            say = Say.model_validate(body)
        except ValidationError as error:
            workflow.logger.warning("Ignored a message: %s", explain(error))
            return
        if not self._begun:
            await workflow.wait_condition(lambda: self._begun or self._ended is not None)
        if self._begun:
            self._mailbox.accept(say)
            await self._mailbox.store()

    @workflow.signal
    def pause(self, *_: Any) -> None:
        self._inbox.paused = True

    @workflow.signal
    def resume(self, *_: Any) -> None:
        self._inbox.paused = False

    @workflow.signal(name=REPORT_SIGNAL)
    def _take_report(self, progress: RunState) -> None:
        self._progress.become(progress)
        self._publish()


def _not_begun() -> RunState:
    position = StepResult(step=0, agent="", next="model")
    return RunState(
        task=workflow.info().workflow_id, position=position, options=Options(), doing="task: begin"
    )


def _read_input(body: Any) -> TaskInput:
    try:
        return TaskInput.model_validate(body)
    except ValidationError as error:
        message = f'The input must be like {{"prompt": "…"}}: {explain(error)}'
        raise ApplicationError(message, type="bad_input") from None


def _outcome_of(error: BaseException) -> tuple[State, Failure | None]:
    if workflow.cancellation_reason() is not None:
        return "cancelled", None
    if is_cancelled_exception(error) or isinstance(error.__cause__, TerminatedError):
        return "cancelled", Failure(
            kind="terminated", message="The handoff's workflow was ended from outside"
        )
    return "failed", _failure_of(error)


def _failure_of(error: BaseException) -> Failure:
    cause = error if isinstance(error, ApplicationError) else error.__cause__
    if isinstance(cause, ApplicationError):
        return Failure(kind=cause.type or "internal_error", message=cause.message)
    return Failure(kind="internal_error", message=str(cause or error))
