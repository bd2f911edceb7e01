"""Scheduling activities: their timeouts and retries, and the worker that they go to."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutType
from temporalio.exceptions import TimeoutError as TimedOut

from outlast.core.error_kinds import HELD_ELSEWHERE, WORKER_RESTARTED, WORKER_STOPPED, WRONG_WORKER
from outlast.core.markdown import one_line
from outlast.core.protocol import Inbox, Options, RunState, StepInput, StepResult
from outlast.core.queues import holder_queue
from outlast.workflows.state import is_interrupted

T = TypeVar("T")

LONGEST_STEP = timedelta(hours=24)
HOLDER_TIMEOUT = timedelta(seconds=2)
"""How long a step waits for the worker that has its task's session, before any other may take it."""


async def call(
    activity: Callable[[Any, Any], Awaitable[T]],
    argument: object,
    summary: str,
    options: Options,
    *,
    queue: str | None = None,
    activity_attempts: int = 0,
    timeout: timedelta = LONGEST_STEP,
) -> T:
    """Run an activity, by default with endless retries. The activity marks the errors that are final."""
    return await workflow.execute_activity_method(
        activity,
        argument,
        summary=one_line(summary),
        task_queue=queue,
        schedule_to_start_timeout=HOLDER_TIMEOUT if queue else None,
        start_to_close_timeout=timeout,
        heartbeat_timeout=timedelta(seconds=options.heartbeat_timeout_s),
        retry_policy=RetryPolicy(
            timedelta(seconds=0.1), 2, timedelta(seconds=2), maximum_attempts=activity_attempts
        ),
        # A cancelled step must have stopped before its sandbox is removed, or it would make a new one.
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )


async def call_holder(
    activity: Callable[[Any, StepInput], Awaitable[T]],
    step: StepInput,
    summary: str,
    state: RunState,
    **limits: Any,
) -> T:
    """Run a step on the worker that has the task's session, for as long as that worker lives.

    Steps start out on the shared queue, where Temporal can hand them straight back to the worker that runs
    the workflow. Once a step has reached another worker, later steps go to the holder's own queue.
    """
    while True:
        holder = state.holder
        queue = holder_queue(workflow.info().task_queue, holder) if holder and state.pinned else None
        try:
            step = step.model_copy(update={"holder": holder})
            return await call(activity, step, summary, state.options, queue=queue, **limits)
        except ActivityError as error:
            cause = error.cause
            if isinstance(cause, ApplicationError) and cause.type == HELD_ELSEWHERE:
                state.pinned = True
                step.tries += cause.details[0]
            elif isinstance(cause, ApplicationError) and cause.type == WORKER_RESTARTED:
                step.tries += cause.details[0]
            elif (holder and _holder_is_gone(cause)) or _is_stopping(cause):
                if state.holder == holder:
                    state.holder, state.pinned = None, False
            else:
                raise
            if step.state == "running":  # `end_task` has another state, and must run even after a cancel.
                raise_if_cancelled()


async def call_interruptibly(
    activity: Callable[[Any, StepInput], Awaitable[StepResult]],
    step: StepInput,
    summary: str,
    state: RunState,
    inbox: Inbox,
    **limits: Any,
) -> StepResult:
    """Run a step. If a person interrupts meanwhile, schedule it a second time, with `interrupt` set.

    The second activity joins the first one's work, as a retry would, and stops it. Cancelling the first would
    be too slow, because a worker learns of that only from a heartbeat.
    """
    results: list[StepResult] = []

    def is_due() -> bool:
        return is_interrupted(state, inbox) and not step.interrupt

    async def interrupt() -> None:
        await workflow.wait_condition(is_due)
        second = step.model_copy(update={"interrupt": True, "hold": True})
        with suppress(ActivityError):  # The first activity reports what is wrong with the step.
            results.append(await call_holder(activity, second, f"interrupt: {summary}", state, **limits))
            if len(results) == 1:
                first.reschedule(0)  # This cancels the first, which may be waiting for its next retry.

    async def end_interrupting() -> None:
        if is_due():
            await cancel_and_wait([interrupting])
        interrupting.cancel()

    interrupting = asyncio.create_task(interrupt())
    try:
        async with asyncio.timeout(None) as first:
            results.append(await call_holder(activity, step, summary, state, **limits))
    except (Exception, asyncio.CancelledError):
        if not first.expired():
            await end_interrupting()
            raise
    await end_interrupting()
    return max(results, key=lambda result: result.step)


def _holder_is_gone(cause: BaseException | None) -> bool:
    if isinstance(cause, TimedOut):
        return cause.type == TimeoutType.SCHEDULE_TO_START
    return isinstance(cause, ApplicationError) and cause.type == WRONG_WORKER


def _is_stopping(cause: BaseException | None) -> bool:
    return isinstance(cause, ApplicationError) and cause.type == WORKER_STOPPED


def raise_if_cancelled() -> None:
    """Raise if the workflow was cancelled. An activity that completes during a cancel swallows the error."""
    if workflow.cancellation_reason() is not None:
        raise asyncio.CancelledError


async def cancel_and_wait(tasks: Iterable[asyncio.Future[Any]]) -> None:
    if unfinished := [task for task in tasks if task.cancel()]:
        await uninterrupted(asyncio.gather(*unfinished, return_exceptions=True))


async def uninterrupted(work: Awaitable[T]) -> T:
    """Finish `work`, even if the workflow is cancelled meanwhile."""
    task = asyncio.ensure_future(work)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(task)
    return task.result()
