"""What the index keeps of one task, read from a workflow's memo or from the store."""

import logging
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from temporalio.client import WorkflowExecution

from outlast.client import status as statuses
from outlast.client.types import TaskSummary
from outlast.core.contracts import LABELS_MEMO, PARENT_MEMO, TITLE_MEMO, State, Status, as_received
from outlast.core.text import preview
from outlast.storage.checkpoints.records import Request, now
from outlast.storage.stores.keys import task_prefix
from outlast.temporal import rpc

logger = logging.getLogger(__name__)

TITLE_BYTES = 120


@dataclass
class Row:
    summary: TaskSummary
    status: Status | None = None
    """What an open task last published."""
    execution: WorkflowExecution | None = None
    """The run that this was read from, kept while it is open so that it is decoded only when it changes."""

    @cached_property
    def prefix(self) -> str:
        return task_prefix(self.summary.id)


async def from_execution(execution: WorkflowExecution) -> Row:
    """Anyone can start a workflow with any memo. One that makes no sense is listed without its details."""
    is_open = rpc.is_open(execution)
    summary = TaskSummary(
        id=execution.id,
        state="running" if is_open else "failed",
        started_at=execution.start_time,
        ended_at=execution.close_time,
    )
    try:
        summary.title = preview(str(await execution.memo_value(TITLE_MEMO, "")), TITLE_BYTES)
        status = await rpc.published_status(execution)
        parent = await execution.memo_value(PARENT_MEMO, None, type_hint=str)
        summary.agent, summary.parent = status.agent, parent
        summary.labels = status.labels or as_received(
            await execution.memo_value(LABELS_MEMO, {}, type_hint=dict[str, str])
        )
        summary.state = status.state if is_open else (await statuses.outcome_of(execution)).state
    except Exception as error:  # A payload codec may raise anything.
        logger.debug("The memo of task %r cannot be read: %s", execution.id, error)
        return Row(summary, execution=execution if is_open else None)
    if not is_open:
        return Row(summary)
    summary.approvals, summary.question = len(status.approvals), status.question is not None
    return Row(summary, status, execution)


def from_status(status: Status) -> Row:
    """A row from a task's current status.

    One task's inbox uses this, since Temporal's list may lag behind.
    """
    summary = TaskSummary(
        id=status.id,
        state=status.state,
        agent=status.agent,
        started_at=now(),
        ended_at=None,
        labels=status.labels,
    )
    return Row(summary, status)


def from_store(request: Request, state: State, agent: str | None, ended_at: datetime) -> Row:
    return Row(
        TaskSummary(
            id=request.task,
            state=state,
            agent=agent or request.agent,
            title=preview(request.prompt, TITLE_BYTES),
            started_at=request.at,
            ended_at=ended_at,
            labels=request.labels,
            parent=request.parent,
        )
    )
