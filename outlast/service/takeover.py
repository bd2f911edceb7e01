"""Lets a restarted worker go on at once with what its killed predecessor was doing.

Temporal learns of a dead worker only by timeouts. The successor knows better, since it holds the dead one's
lock. So each worker notes its activities' attempts in the home, and the next one fails those attempts.
Nothing depends on this: whatever it misses, such as a workflow task, times out as usual.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel, ValidationError
from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetStickyTaskQueueRequest
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from outlast.core.error_kinds import WORKER_RESTARTED

logger = logging.getLogger(__name__)

KEEP_FINISHED_S = 5
"""A finished attempt stays noted this long, while its result and the workflow's next task are under way."""
RUNS_AT_ONCE = 16
_DIED = "Its worker died"


class NotedAttempt(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    workflow: str
    run: str
    token: bytes
    number: int
    is_step: bool


class AttemptLog:
    """A file with a line for each attempt. It is not synced, since it need only outlive the process."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        self._file.seek(0)
        self.inherited = list(_parse(self._file.read()))
        self._finished_at: dict[bytes, float] = {}
        self._pruned_at = time.monotonic()

    @contextmanager
    def noting(self, info: activity.Info, is_step: bool) -> Iterator[None]:
        attempt = NotedAttempt(
            workflow=info.workflow_id or "",
            run=info.workflow_run_id or "",
            token=info.task_token,
            number=info.attempt,
            is_step=is_step,
        )
        line = attempt.model_dump_json().encode() + b"\n"
        self._finished_at[line] = math.inf
        with suppress(OSError):  # A full disk must not fail the step.
            self._write(line)
        try:
            yield
        finally:
            self._finished_at[line] = time.monotonic()

    def close(self) -> None:
        """Empty the log. An orderly shutdown has already handed every attempt over."""
        with self._file:
            self._file.truncate(0)

    def _write(self, line: bytes) -> None:
        if self._pruned_at < (cutoff := time.monotonic() - KEEP_FINISHED_S):
            self._finished_at = {line: at for line, at in self._finished_at.items() if at > cutoff}
            self._pruned_at, line = time.monotonic(), b"".join(self._finished_at)
            self._file.truncate(0)
        self._file.write(line)


def _parse(lines: bytes) -> Iterator[NotedAttempt]:
    for line in lines.splitlines():
        with suppress(ValidationError):  # A power failure or a full disk may have cut the line short.
            yield NotedAttempt.model_validate_json(line)


async def take_over(client: Client, attempts: list[NotedAttempt]) -> None:
    """Fail the predecessor's attempts. Temporal refuses the token of any that has ended or moved on."""
    runs: dict[tuple[str, str], list[NotedAttempt]] = defaultdict(list)
    for attempt in attempts:
        runs[attempt.workflow, attempt.run].append(attempt)
    turns = asyncio.Semaphore(RUNS_AT_ONCE)

    async def release(run: WorkflowExecution, attempts: list[NotedAttempt]) -> None:
        async with turns:
            with suppress(RPCError):
                # Temporal would first offer the next workflow task to the dead worker, which had it cached.
                reset = ResetStickyTaskQueueRequest(namespace=client.namespace, execution=run)
                await client.workflow_service.reset_sticky_task_queue(reset)
            for attempt in reversed(attempts):
                with suppress(RPCError):
                    await client.get_async_activity_handle(task_token=attempt.token).fail(_failure(attempt))

    await asyncio.gather(
        *(release(WorkflowExecution(workflow_id=id, run_id=run), each) for (id, run), each in runs.items())
    )


def _failure(attempt: NotedAttempt) -> ApplicationError:
    """A step's failure is non-retryable, since the workflow reschedules it faster than Temporal would."""
    return ApplicationError(
        _DIED,
        attempt.number,
        type=WORKER_RESTARTED,
        non_retryable=attempt.is_step,
        next_retry_delay=timedelta(milliseconds=1),
    )
