"""A task's status, put together from Temporal's records and the store. It needs no worker."""

import asyncio
from contextlib import suppress

from temporalio.api.enums.v1 import TimeoutType
from temporalio.api.failure.v1 import Failure as TemporalFailure
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.exceptions import FailureError

from outlast.client import stored
from outlast.core.contracts import TASK_WORKFLOW, Failure, Retrying, Status, WorkspaceRef
from outlast.core.error_kinds import INTERRUPTED
from outlast.core.errors import Outage, OutlastError
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.records import End
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import status_at
from outlast.temporal import rpc

_NO_WORKER_FITS = "The workers that took it could not run it; it may need one of a newer release"
_DOING = {"model": "calling the model", "compact": "compacting the conversation"}


async def of_open(client: Client, task_store: TaskStore, description: WorkflowExecutionDescription) -> Status:
    status = await rpc.published_status(description)
    if status.ended:  # A task cannot be resumed until its workflow has closed, so it still shows as running.
        status = status.model_copy(update={"state": "running", "error": None})
    # During an outage of the store, the status must still work, and show what is being retried.
    with suppress(Outage, OutlastError):
        await asyncio.to_thread(_add_from_store, task_store, status)
    status.retrying = await _retrying(client, description)
    return status


def of_closed(task_store: TaskStore, outcome: End | None) -> Status:
    """The status of a task with no open workflow.

    `outcome` is how Temporal saw it end, if known. Blocking.
    """
    latest = task_store.latest()
    end = task_store.end(latest.step if latest else None) or outcome
    if end is None and latest is None and task_store.request() is None:
        raise stored.unknown_task(task_store.task)
    if latest is None and end and end.state == "completed":
        message = (
            f"Task {task_store.task} has completed, but is not in {task_store.store.url}; check OUTLAST_STORE"
        )
        raise OutlastError("wrong_store", message)
    return _labelled(task_store, status_at(task_store.task, latest, end or _by_last_checkpoint(latest)))


def ended_in_store(task_store: TaskStore) -> Status | None:
    latest = task_store.latest()
    end = task_store.end(latest.step if latest else None)
    return _labelled(task_store, status_at(task_store.task, latest, end)) if end else None


async def outcome_of(execution: WorkflowExecution) -> End:
    """How a closed workflow ended."""
    status = await rpc.published_status(execution)
    if status.ended:
        return End(state=status.state, error=status.error)
    if execution.status == WorkflowExecutionStatus.TERMINATED:
        error = Failure(kind="terminated", message="Terminated in Temporal")
        children = tuple(child.after_parents_end() for child in status.children)
        return End(state="cancelled", error=error, children=children)
    how = execution.status.name.lower() if execution.status else "unknown"
    return End(state="failed", error=Failure(kind=f"workflow_{how}", message="Temporal's UI has the cause"))


def _labelled(task_store: TaskStore, status: Status) -> Status:
    request = task_store.request()
    return status.model_copy(update={"labels": request.labels if request else {}})


def _by_last_checkpoint(latest: Checkpoint | None) -> End:
    if latest and latest.state.next == "done":
        return End(state="completed")
    interrupted = Failure(
        kind=INTERRUPTED, message="Temporal has no workflow for it; `outlast resume` goes on"
    )
    return End(state="failed", error=(latest.state.failure if latest else None) or interrupted)


def _add_from_store(task_store: TaskStore, status: Status) -> None:
    if latest := task_store.latest():
        state = latest.state
        status.agent, status.step = state.agent, latest.step
        status.usage, status.warnings = state.usage, list(state.warnings)
        status.workspace = WorkspaceRef(task=status.id, step=latest.step)
        if status.question and status.question.kind == "accept":
            own = state.answer if status.question.task == status.id else None
            status.answer = own[0] if own else status.question.text
        if status.state == "running":
            status.doing = state.pending[0].summary if state.next == "tool" else _DOING.get(state.next)
    if question := status.question:
        question.text = stored.whole_text(task_store.store, question)
    status.approvals = [stored.whole(task_store, approval) for approval in status.approvals]


async def _retrying(client: Client, description: WorkflowExecutionDescription) -> Retrying | None:
    for pending in description.raw_description.pending_activities:
        if pending.HasField("last_failure"):
            what = pending.activity_type.name.replace("_", " ")
            return Retrying(
                what=what, why=await _why(description, pending.last_failure), attempt=pending.attempt
            )
    if (attempt := description.raw_description.pending_workflow_task.attempt) > 2:
        return Retrying(what="workflow task", why=_NO_WORKER_FITS, attempt=attempt)
    for child in description.raw_description.pending_children:
        is_ours = child.workflow_type_name in ("AgentHandoff", TASK_WORKFLOW)
        found = await rpc.describe(client, child.workflow_id) if is_ours else None
        if found and (retrying := await _retrying(client, found)):
            return retrying
    return None


async def _why(description: WorkflowExecutionDescription, failure: TemporalFailure) -> str:
    if failure.timeout_failure_info.timeout_type == TimeoutType.TIMEOUT_TYPE_HEARTBEAT:
        return "Its worker stopped answering"
    decoded = await description.data_converter.decode_failure(failure)  # A codec may have hidden the message.
    return decoded.message if isinstance(decoded, FailureError) else failure.message
