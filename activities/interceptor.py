"""What every activity needs: heartbeats, a quick handover at shutdown, and errors in Temporal's terms."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any

from cachetools import LRUCache
from temporalio import activity
from temporalio.client import AsyncActivityCancelledError, AsyncActivityHandle
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from outlast.activities.pacing import BESIDE_A_STEP, Pacing
from outlast.core.error_kinds import INTERNAL_ERROR, SUPERSEDED, WORKER_STOPPED, WRONG_WORKER
from outlast.core.errors import Error, Outage, OutlastError
from outlast.core.protocol import Begin, StepInput
from outlast.core.text import mask, preview
from outlast.engine.activity_attempts import ActivityAttempt
from outlast.engine.runtime import Runtime
from outlast.sandboxes.provider import SandboxLost
from outlast.temporal import rpc

logger = logging.getLogger(__name__)

BEATS_PER_TIMEOUT = 4
LONGEST_BACKOFF_S = 60
LONGEST_PASS_ON_S = 10
MAX_UNEXPECTED_ERRORS = 8
"""The task fails once one step has failed this often with errors that are not known outages."""

current_activity_attempt: ContextVar[ActivityAttempt] = ContextVar("current_activity_attempt")

_NOT_OURS = "The step is no longer this worker's"
_Failure = partial(ApplicationError, category=ApplicationErrorCategory.BENIGN)


class ActivityInterceptor(Interceptor):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pacing = Pacing()
        self._unexpected_errors: LRUCache[tuple[str | None, str], int] = LRUCache(1000)

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Supervised(next, self)

    async def supervise(self, start: Callable[[], Awaitable[Any]], argument: object) -> Any:
        timeout = activity.info().heartbeat_timeout
        # The handle is taken now, since a step that started early runs in the context of an earlier activity.
        handle = _running_activity()
        attempt = ActivityAttempt(
            partial(confirm_attempt, handle), safe_for_s=timeout.total_seconds() / 2 if timeout else math.inf
        )
        current_activity_attempt.set(attempt)
        interval_s = timeout.total_seconds() / BEATS_PER_TIMEOUT if timeout else None
        if isinstance(argument, Begin | StepInput) and activity.info().activity_type not in BESIDE_A_STEP:
            start = partial(self._pacing.run, argument.task, activity.info().activity_type, start)
        work = asyncio.ensure_future(start())
        shutdown = asyncio.ensure_future(activity.wait_for_worker_shutdown())
        try:
            while True:
                watched = [work] if shutdown.done() else [work, shutdown]
                await asyncio.wait(watched, timeout=interval_s, return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    return work.result()
                if shutdown.done():
                    attempt.in_doubt = True  # A worker that is stopping starts no step early.
                    self._hand_over(argument)
                attempt.note_heartbeat()
                activity.heartbeat()
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            if why and (why.not_found or why.timed_out):
                raise self._translate(Outage(SUPERSEDED, _NOT_OURS)) from None
            raise
        except ApplicationError:
            raise
        except Exception as error:
            raise self._translate(error) from None
        finally:
            shutdown.cancel()
            if work.cancel():
                await asyncio.gather(work, return_exceptions=True)

    def _hand_over(self, argument: object) -> None:
        """Raise, so that another worker takes the activity over at once.

        Only a function call that must not be repeated is waited for. A command keeps running in its sandbox.
        """
        message = "The worker is shutting down"
        if not isinstance(argument, StepInput):
            raise Outage(WORKER_STOPPED, message, retry_after=0)
        session = self._runtime.sessions.get(argument.task)
        if not (session and session.calls.at_risk):
            # The workflow schedules the step again by itself, so that it does not wait for this worker.
            raise _Failure(message, type=WORKER_STOPPED, non_retryable=True)

    def _translate(self, error: Exception) -> ApplicationError:
        """One line for Temporal, with secrets masked. An unexpected error's traceback goes to the log."""
        is_expected = isinstance(error, Error)
        kind = error.kind if isinstance(error, Error) else INTERNAL_ERROR
        text = str(error) if is_expected else f"{type(error).__name__}: {error}"
        message = preview(mask(text, self._runtime.app.secret_values()), 1000)
        if not is_expected:
            logger.error("A step failed unexpectedly", exc_info=error)
        unexpected = not is_expected or isinstance(error, SandboxLost)
        if isinstance(error, OutlastError) or (
            unexpected and self._count_unexpected_error() >= MAX_UNEXPECTED_ERRORS
        ):
            return _Failure(message, type=kind, non_retryable=True)
        logger.warning("Retrying: %s", message)
        after_s = error.retry_after if isinstance(error, Outage) else None
        delay = timedelta(seconds=max(_backoff_s(kind) if after_s is None else after_s, 0.01))
        return _Failure(message, type=kind, next_retry_delay=delay)

    def _count_unexpected_error(self) -> int:
        key = (activity.info().workflow_run_id, activity.info().activity_id)
        self._unexpected_errors[key] = self._unexpected_errors.get(key, 0) + 1
        return self._unexpected_errors[key]


def _backoff_s(kind: str) -> float:
    """Retries slow down, since Temporal Cloud bills each. A step passed to another worker waits less."""
    longest_s = LONGEST_PASS_ON_S if kind == WRONG_WORKER else LONGEST_BACKOFF_S
    return min(longest_s, 0.1 * 1.5 ** min(activity.info().attempt - 1, 50))


def _running_activity() -> AsyncActivityHandle:
    return activity.client().get_async_activity_handle(task_token=activity.info().task_token)


async def confirm_attempt(handle: AsyncActivityHandle | None = None) -> None:
    """Raise unless the activity is still ours. By default, that is the activity that is running.

    Unlike `activity.heartbeat`, this waits for Temporal's answer.
    """
    handle = handle or _running_activity()
    try:
        await handle.heartbeat(rpc_timeout=rpc.RPC_TIMEOUT)
    except AsyncActivityCancelledError:
        raise Outage(SUPERSEDED, "The step was cancelled") from None
    except RPCError as error:
        if rpc.is_gone(error):
            raise Outage(SUPERSEDED, _NOT_OURS) from None
        raise Outage("no_server", f"Temporal cannot be reached: {error.message}") from None


class _Supervised(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, interceptor: ActivityInterceptor) -> None:
        super().__init__(next)
        self._interceptor = interceptor

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        return await self._interceptor.supervise(partial(self.next.execute_activity, input), input.args[0])
