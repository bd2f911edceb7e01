"""The workflow of a task: how a run begins, works and ends."""

import asyncio
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json
from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError, ChildWorkflowError, FailureError

from outlast.activities.lifecycle import LifecycleActivities
from outlast.core.contracts import (
    LABELS_MEMO,
    MAX_ID_BYTES,
    PARENT_MEMO,
    TASK_WORKFLOW,
    TITLE_MEMO,
    TOO_DEEP,
    Failure,
    State,
    Status,
    TaskInput,
    as_received,
    explain,
    is_task_id,
)
from outlast.core.error_kinds import BAD_ID, BAD_INPUT, NOT_IN_STORE
from outlast.core.protocol import (
    PROTOCOL_MEMO,
    PROTOCOL_PATCH,
    ROOT_MEMO,
    WORKFLOW_TASK_TIMEOUT,
    Begin,
    ChildReport,
    ContinueState,
    Inbox,
    Options,
    RunState,
    StepInput,
    StepResult,
)
from outlast.workflows.children import Reports
from outlast.workflows.dispatch import call, call_holder, raise_if_cancelled, uninterrupted
from outlast.workflows.failures import failure_of, outcome_of
from outlast.workflows.handlers import TaskHandlers
from outlast.workflows.handoff import hand_off
from outlast.workflows.loop import Loop
from outlast.workflows.state import history_is_full, is_over, require_this_protocol
from outlast.workflows.webhook import Announcer

END_ACTIVITY_ATTEMPTS = 25
MAX_INPUT_BYTES = 2_090_000
"""Just under Temporal's 2 MiB for a payload, since the first activity carries the input and a little more."""


@workflow.defn(name=TASK_WORKFLOW)
class AgentTask(TaskHandlers):
    @workflow.init
    def __init__(self, body: Any = None, carried: Any = None) -> None:
        """`body` is a `TaskInput`. `run` parses it, so that bad input fails the task with a clear cause."""
        require_this_protocol()
        begun = isinstance(carried, dict) and "state" in carried
        super().__init__(ContinueState.model_validate(carried) if begun else _not_begun(), begun)
        self._reports: Reports | None = None

    @workflow.run
    async def run(self, body: Any = None, carried: Any = None) -> Status:
        while True:
            try:
                if not self._begun:
                    # An older release's run that had continued as new has only its state as input.
                    await self._begin(
                        _parse_input(body if carried is None else {"prompt": "", "stored": True})
                    )
                await self._work()
                failure = self._state.last.failure
                ended: State = "failed" if failure else "completed"
            except (asyncio.CancelledError, FailureError) as error:
                ended, failure = _how_it_ended(error)
            status = await uninterrupted(self._end(ended, failure))
            if self._ended:
                break

        if status.state == "cancelled" and workflow.cancellation_reason() is not None:
            raise asyncio.CancelledError
        if status.error:
            details = status.model_dump(mode="json")
            raise ApplicationError(status.error.message, details, type=status.error.kind, non_retryable=True)
        return status

    async def _work(self) -> None:
        """Run the loop: in this workflow for the first agent, and in a child workflow for each later one."""
        state, inbox = self._state, self._inbox
        if state.root and (parent := workflow.info().parent) and not self._reports:
            self._reports = Reports(parent.workflow_id, self.status)
        while not is_over(state, inbox):
            if state.last.handoffs == 0:
                await Loop(state, inbox, self._publish).run()
            else:
                await hand_off(state, inbox, self._publish)
            if history_is_full(state.options.max_history_events) and not is_over(state, inbox):
                await self._continue_as_new()

    async def _continue_as_new(self, task_queue: str | None = None) -> None:
        self._publish()
        await self._drain()
        raise_if_cancelled()
        carried = ContinueState(state=self._state, inbox=self._inbox)
        workflow.continue_as_new(
            args=[None, carried],
            task_queue=task_queue,
            task_timeout=WORKFLOW_TASK_TIMEOUT,
            memo=workflow.memo(),  # Temporal would otherwise pass on the memo that this run started with.
        )

    async def _begin(self, given: TaskInput) -> None:
        state, inbox, info = self._state, self._inbox, workflow.info()
        workflow.upsert_memo({PROTOCOL_MEMO: PROTOCOL_PATCH})
        request = Begin(task=state.task, input=given, run=info.original_execution_run_id or info.run_id)
        request.hold = inbox.paused or inbox.received > 0
        begun = await call(LifecycleActivities.begin_task, request, "task: begin", state.options)
        state.last, state.options, state.holder = begun.result, begun.options, begun.result.worker
        state.labels, state.asked = begun.labels, begun.approvals
        state.children = {child.id: ChildReport(child=child) for child in begun.children}
        # A child task that a person resumes directly has no parent workflow, so it takes its own decisions.
        state.root = workflow.memo_value(ROOT_MEMO, begun.root) if begun.root and info.parent else None
        inbox.received += begun.unread
        inbox.stored += begun.unread
        inbox.decisions |= {decided.approval: decided for decided in begun.decisions}
        if not self._pause_was_signalled:
            inbox.paused |= begun.paused
        memo = {TITLE_MEMO: begun.title, LABELS_MEMO: begun.labels, PARENT_MEMO: begun.parent}
        workflow.upsert_memo({key: value for key, value in memo.items() if value})
        self._announcer = Announcer(self.status())
        self._begun = not (begun.result.failure and begun.result.failure.kind in NOT_IN_STORE)
        raise_if_cancelled()
        if begun.task_queue and not is_over(state, inbox):
            await self._continue_as_new(begun.task_queue)

    async def _end(self, ended: State, failure: Failure | None) -> Status:
        """End the run. If a message reopens the completed task meanwhile, `_ended` stays unset."""
        state = self._state
        state.asked, state.doing, state.last.question, state.last.wait = [], "ending", None, None
        state.children = {
            id: ChildReport(child=report.child.after_parents_end()) for id, report in state.children.items()
        }
        update = {"state": ended, "error": failure, "sandbox": None, "doing": None}
        status = self.status().model_copy(update=update)
        if self._begun or not (failure and failure.kind in NOT_IN_STORE):
            step = StepInput(task=state.task, after=state.last.step, store=state.options.store)
            step.state, step.failure, step.children = ended, failure, status.children
            # A completed task's result is only in the store, so that end is retried for ever. The workflow
            # knows any other outcome by itself, and can end without the store.
            activity_attempts = 0 if ended == "completed" else END_ACTIVITY_ATTEMPTS
            try:
                end = LifecycleActivities.end_task
                status = await call_holder(
                    end, step, f"task: end ({ended})", state, activity_attempts=activity_attempts
                )
                status.labels, state.last.step = state.labels, status.step
            except ActivityError as error:
                if ended == "completed":
                    status.state, status.error = "failed", failure_of(error)
        state.sandbox = None
        if status.state != "completed" or is_over(state, self._inbox):
            self._ended = status
            self._publish()
            await self._drain()
            if status.state == "completed" and not is_over(state, self._inbox):
                self._ended = None
                asyncio.ensure_future(self._signals.store())  # noqa: RUF006 (the workflow holds its tasks)
        return status

    def _publish(self) -> None:
        super()._publish()
        if self._reports:
            self._reports.note(self._state.last.wait)

    async def _drain(self) -> None:
        await workflow.wait_condition(lambda: workflow.all_handlers_finished() and self._announcer.idle)


def _not_begun() -> ContinueState:
    last = StepResult(step=0, agent="", next="model")
    state = RunState(task=workflow.info().workflow_id, last=last, options=Options(), doing="task: begin")
    return ContinueState(state=state, inbox=Inbox())


def _parse_input(body: Any) -> TaskInput:
    if not is_task_id(workflow.info().workflow_id):
        raise ApplicationError(f"A task's id is 1 to {MAX_ID_BYTES} bytes of printable text", type=BAD_ID)
    if (body := as_received(body)) == TOO_DEEP:
        raise ApplicationError("The input is nested too deeply", type=BAD_INPUT)
    try:
        given = TaskInput.model_validate(body)
    except ValidationError as error:
        message = f'The input must be like {{"prompt": "…"}}: {explain(error)}'
        raise ApplicationError(message, type=BAD_INPUT) from None
    if len(to_json(given)) > MAX_INPUT_BYTES:
        message = f"The input is over {MAX_INPUT_BYTES:,} bytes; `Client.start` takes more"
        raise ApplicationError(message, type=BAD_INPUT)
    return given


def _how_it_ended(error: BaseException) -> tuple[State, Failure | None]:
    if workflow.cancellation_reason() is not None:
        return "cancelled", None
    ended, failure = outcome_of(error)
    if ended == "cancelled" and isinstance(error, ChildWorkflowError):
        failure = Failure(kind="terminated", message="The handoff's workflow was ended from outside")
    return ended, failure
