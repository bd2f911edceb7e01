"""Running tasks from a workflow of your own."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from temporalio import workflow
from temporalio.common import Priority, TypedSearchAttributes
from temporalio.exceptions import ApplicationError, ChildWorkflowError

from outlast.core.contracts import TASK_WORKFLOW, Limits, Status, TaskInput, WorkspaceRef, explain
from outlast.core.error_kinds import BAD_INPUT
from outlast.core.markdown import one_line
from outlast.core.protocol import BACKGROUND_PRIORITY, WORKFLOW_TASK_TIMEOUT, fairness_key
from outlast.workflows.children import started
from outlast.workflows.dispatch import cancel_and_wait
from outlast.workflows.failures import outcome_of

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)


class TaskOptions(TypedDict, total=False):
    agent: str
    files: Mapping[str, str]
    workspace: WorkspaceRef | Sequence[WorkspaceRef]
    git: Mapping[str, str]
    verify: str
    attempts: int
    limits: Limits
    context: Any
    labels: Mapping[str, str]
    memo: Mapping[str, Any]
    search_attributes: TypedSearchAttributes


@dataclass(frozen=True)
class TaskResult(Generic[T]):
    status: Status
    _output: tuple[T] | None

    @property
    def output(self) -> T:
        """The whole result. Raises if it is too large for Temporal to carry; `Client.status` has it then."""
        if self._output is None:
            message = (
                f"The result of task {self.status.id} is too large for a workflow; read it with `Client`"
            )
            raise ApplicationError(message, type="result_too_large", non_retryable=True)
        return self._output[0]

    @property
    def workspace(self) -> WorkspaceRef:
        """The task's files, as the `workspace` of another."""
        return WorkspaceRef(task=self.status.id, step=self.status.step)


class TaskFailed(ApplicationError):
    """A task failed, or was cancelled from outside. Uncaught, it fails the calling workflow."""

    def __init__(self, status: Status) -> None:
        kind, message = (status.error.kind, status.error.message) if status.error else (status.state,) * 2
        details = status.model_dump(mode="json")
        super().__init__(f"Task {status.id}: {message}", details, type=kind, non_retryable=True)
        self.status = status


@overload
async def run_task(
    prompt: str, *, id: str | None = None, task_queue: str | None = None, **options: Unpack[TaskOptions]
) -> TaskResult[Any]: ...
@overload
async def run_task(
    prompt: str,
    *,
    output: type[M],
    id: str | None = None,
    task_queue: str | None = None,
    **options: Unpack[TaskOptions],
) -> TaskResult[M]: ...
async def run_task(
    prompt: str,
    *,
    output: type[BaseModel] | None = None,
    id: str | None = None,
    task_queue: str | None = None,
    **options: Unpack[TaskOptions],
) -> TaskResult[Any]:
    """Run a task as a child workflow, by default on this workflow's task queue. Raises `TaskFailed`.

    The task is cancelled if this call is, or if this workflow closes first.
    """
    task = id or f"task-{workflow.uuid4().hex[:12]}"
    fields: dict[str, Any] = {"prompt": prompt, **options}
    memo, search_attributes = fields.pop("memo", None), fields.pop("search_attributes", None)
    try:
        body = TaskInput.model_validate(fields)
    except ValidationError as error:
        raise ApplicationError(explain(error), type=BAD_INPUT, non_retryable=True) from None
    if not (prompt.strip() or body.workspaces):
        raise ApplicationError(
            "There is no prompt, and no workspace to merge", type=BAD_INPUT, non_retryable=True
        )
    child = await started(
        workflow.start_child_workflow(
            TASK_WORKFLOW,
            body.model_dump(mode="json", exclude_defaults=True),
            id=task,
            task_queue=task_queue,
            # Temporal's default would terminate the task, which skips the removal of its sandbox.
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            task_timeout=WORKFLOW_TASK_TIMEOUT,
            memo=memo,
            search_attributes=search_attributes,
            static_summary=one_line(prompt[:120] or "merge"),
            priority=Priority(BACKGROUND_PRIORITY, fairness_key(workflow.info().workflow_id)),
        )
    )
    try:
        returned = await asyncio.shield(child)
    except asyncio.CancelledError:  # The caller's own cancel or timeout, which is not a failure of the task.
        await cancel_and_wait([child])
        raise
    except ChildWorkflowError as error:
        raise TaskFailed(_status_of_failure(task, error)) from None

    status = Status.model_validate(returned)
    whole = await _read_result(status, task_queue) if status.result_truncated else [status.result]
    if not whole:
        return TaskResult(status, None)
    status.result, status.result_truncated = whole[0], False
    try:
        return TaskResult(status, (output.model_validate_json(to_json(whole[0])) if output else whole[0],))
    except ValidationError as error:
        message = f"The result of task {task} does not fit `output`: {explain(error)}"
        raise ApplicationError(message, type="bad_output", non_retryable=True) from None


async def merge_workspaces(
    workspaces: Sequence[WorkspaceRef], *, task_queue: str | None = None
) -> WorkspaceRef:
    """Merge tasks' files three ways, with no model. A conflict raises `TaskFailed`, whose files show it."""
    return (await run_task("", workspace=workspaces, task_queue=task_queue)).workspace


async def _read_result(status: Status, task_queue: str | None) -> list[Any]:
    found: list[Any] = await workflow.execute_activity(
        "read_result",
        {"task": status.id, "step": status.step},
        task_queue=task_queue,
        start_to_close_timeout=timedelta(minutes=1),
        summary="task: read its result",
    )
    return found


def _status_of_failure(task: str, error: ChildWorkflowError) -> Status:
    if isinstance(error.cause, ApplicationError) and error.cause.details:
        return Status.model_validate(error.cause.details[0])
    state, failure = outcome_of(error)
    return Status(id=task, state=state, error=failure)
