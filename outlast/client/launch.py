"""Storing a task's request, and starting its workflow."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from temporalio import client as temporalio
from temporalio.common import Priority, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from outlast.client import stored
from outlast.client.reader import Reader
from outlast.core import markdown
from outlast.core.contracts import (
    AGENT_ATTRIBUTE,
    LABELS_MEMO,
    PARENT_MEMO,
    STATE_ATTRIBUTE,
    STATUS_MEMO,
    TASK_WORKFLOW,
    TITLE_MEMO,
    TaskInput,
    explain,
)
from outlast.core.error_kinds import BAD_INPUT, TASK_EXISTS
from outlast.core.errors import OutlastError
from outlast.core.protocol import BACKGROUND_PRIORITY, PROTOCOL_MEMO, WORKFLOW_TASK_TIMEOUT, fairness_key
from outlast.core.queues import project_of_queue, project_queue, shared_queue
from outlast.core.text import preview
from outlast.core.turnstile import Turnstile
from outlast.engine.requests import check_same_request
from outlast.storage.checkpoints.records import Request
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Use
from outlast.temporal import rpc

M = TypeVar("M", bound=BaseModel)

_OUR_MEMO = (STATUS_MEMO, TITLE_MEMO, LABELS_MEMO, PARENT_MEMO, PROTOCOL_MEMO)
_OUR_ATTRIBUTES = (AGENT_ATTRIBUTE, STATE_ATTRIBUTE, "BuildIds", "BinaryChecksums")

# Hundreds of starts at once would hold up a small server for longer than running tasks wait for it.
_starts = Turnstile(2)


class Launcher(Reader):
    """The part of `Client` that `start`, `fork` and `resume` share."""

    async def _launch(
        self,
        task_store: TaskStore,
        given: TaskInput,
        make: Callable[[], Request],
        project: str | None,
        *,
        is_new: bool,
        like: temporalio.WorkflowExecutionDescription | None = None,
        background: bool = False,
    ) -> None:
        """Run again after a crash, it does what is left. With another request, it refuses."""
        await self.temporal()
        task = task_store.task
        existing = None if is_new else await self._describe(task)
        if existing and self._is_foreign(existing):
            message = f"The id {task} is taken, on task queue {existing.task_queue}; choose another"
            raise OutlastError(TASK_EXISTS, message)
        if existing and not await asyncio.to_thread(task_store.request):
            await asyncio.to_thread(task_store.uses.refuse_if_collected)
            raise OutlastError(TASK_EXISTS, f"The id {task} is taken by another starter; choose another")

        def store_request() -> Request | None:
            """None if the task has begun, perhaps so long ago that Temporal has forgotten it."""
            has_begun = bool(existing) or (not is_new and stored.has_begun(task_store))
            if not (is_new or has_begun):
                task_store.uses.add(Use(kind="start"))
            ours = make()
            if (standing := task_store.add_request(ours)) is not ours:
                check_same_request(self.snapshots, standing, ours, given)
            return None if has_begun else standing

        if request := await asyncio.to_thread(store_request):
            with suppress(WorkflowAlreadyStartedError):
                await self._start_workflow(
                    request, project, again=False, like=like, background=background, say=given.say
                )

    def _is_foreign(self, existing: temporalio.WorkflowExecutionDescription) -> bool:
        """Whether it is another deployment's task, or one that only another project's workers can finish."""
        queue, ours = existing.task_queue, self.settings
        is_elsewhere = ours.project is not None and project_of_queue(queue) not in (None, ours.project)
        return shared_queue(queue) != ours.task_queue or (is_elsewhere and rpc.is_open(existing))

    async def _start_workflow(
        self,
        request: Request,
        project: str | None,
        again: bool,
        like: temporalio.WorkflowExecutionDescription | None,
        background: bool = False,
        **fields: Any,
    ) -> None:
        """`like` is the run whose own memo and search attributes the new one keeps."""
        title = preview(request.prompt, 120)
        given = checked(TaskInput, prompt=title, stored=True, **fields)
        reuse = WorkflowIDReusePolicy.ALLOW_DUPLICATE if again else WorkflowIDReusePolicy.REJECT_DUPLICATE
        memo = {
            key: value for key, value in (await like.memo() if like else {}).items() if key not in _OUR_MEMO
        }
        attributes = [
            pair
            for pair in (like.typed_search_attributes if like else ())
            if pair.key.name not in _OUR_ATTRIBUTES and not pair.key.name.startswith("Temporal")
        ]
        async with _starts.turn():
            with rpc.explained():
                await (await self.temporal()).start_workflow(
                    TASK_WORKFLOW,
                    given.model_dump(mode="json", exclude_defaults=True),
                    id=request.task,
                    task_queue=project_queue(self.settings.task_queue, project),
                    id_reuse_policy=reuse,
                    task_timeout=WORKFLOW_TASK_TIMEOUT,
                    memo={
                        **memo,
                        TITLE_MEMO: title,
                        **({LABELS_MEMO: request.labels} if request.labels else {}),
                    },
                    search_attributes=TypedSearchAttributes(attributes),
                    static_summary=markdown.one_line(title),
                    priority=Priority(
                        BACKGROUND_PRIORITY if background else None, fairness_key(request.task)
                    ),
                    rpc_timeout=rpc.RPC_TIMEOUT,
                )


def checked(kind: type[M], **fields: Any) -> M:
    try:
        return kind(**fields)
    except ValidationError as error:
        raise OutlastError(BAD_INPUT, explain(error)) from None
