"""Starting and forking tasks: storing the request, and starting the workflow."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any

from temporalio import client as temporalio
from temporalio.common import Priority, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from outlast.client import stored
from outlast.client.apply import ApplyHistory
from outlast.client.inputs import By, actor, checked, checked_text, message_content
from outlast.client.steering import Steering
from outlast.core import markdown
from outlast.core.contracts import (
    AGENT_ATTRIBUTE,
    LABELS_MEMO,
    PARENT_MEMO,
    STATE_ATTRIBUTE,
    STATUS_MEMO,
    TASK_WORKFLOW,
    TITLE_MEMO,
    GitSource,
    Limits,
    TaskInput,
    WorkspaceRef,
)
from outlast.core.error_kinds import BAD_INPUT, TASK_EXISTS
from outlast.core.errors import OutlastError
from outlast.core.media import MediaSource, read_media
from outlast.core.projects import Project
from outlast.core.protocol import (
    BACKGROUND_PRIORITY,
    PROTOCOL_MEMO,
    ROOT_MEMO,
    WORKFLOW_TASK_TIMEOUT,
    fairness_key,
)
from outlast.core.queues import project_of_queue, project_queue, shared_queue
from outlast.core.text import preview
from outlast.core.turnstile import Turnstile
from outlast.engine.task_request import check_same_request, request_from
from outlast.manifests import Manifest
from outlast.manifests.resolve import Resolved, resolve
from outlast.storage.checkpoints.actions import FIRST, ActionLog, Actor
from outlast.storage.checkpoints.records import Origin, Request, StoredMessage
from outlast.storage.checkpoints.task_store import TaskStore, content_digest
from outlast.storage.checkpoints.uses import Use
from outlast.temporal import rpc

logger = logging.getLogger(__name__)

Progress = Callable[[int, int | None], None]
Workspace = WorkspaceRef | Mapping[str, Any]

_OUR_MEMO = (STATUS_MEMO, TITLE_MEMO, LABELS_MEMO, PARENT_MEMO, ROOT_MEMO, PROTOCOL_MEMO)
_OUR_ATTRIBUTES = (AGENT_ATTRIBUTE, STATE_ATTRIBUTE, "BuildIds", "BinaryChecksums")

# Hundreds of starts at once would hold up a small server for longer than running tasks wait for it.
_starts = Turnstile(2)


class Launcher(Steering):
    async def start(
        self,
        prompt: str,
        *,
        agent: str | None = None,
        id: str | None = None,
        files: Sequence[str | PathLike[str]] = (),
        include: Sequence[str | PathLike[str]] = (),
        media: Sequence[MediaSource] = (),
        manifest: Manifest | None = None,
        git: GitSource | Mapping[str, str] | None = None,
        workspace: Workspace | Sequence[Workspace] | None = None,
        limits: Limits | None = None,
        verify: str | None = None,
        attempts: int = 1,
        context: Any = None,
        labels: Mapping[str, str] | None = None,
        background: bool = False,
        by: By = None,
        progress: Progress | None = None,
        notice: Callable[[str], None] = logger.warning,
    ) -> str:
        """Start a task, and return its id. The same request under the same id starts nothing new.

        `files` and `manifest` go straight to the store. `progress` is told the bytes done and in all.
        `notice` is told which files were left out, and `include` names those that should come anyway.
        `media` are images and PDFs that the model sees with the prompt.
        With `background`, Temporal serves other tasks first.
        """
        if not isinstance(prompt, str):
            raise OutlastError(BAD_INPUT, f"The prompt must be text, not {type(prompt).__name__}")
        if not (prompt.strip() or workspace):
            raise OutlastError(BAD_INPUT, "The prompt is empty")
        task_store = self._task_store(_new_id() if id is None else id)
        given = checked(
            TaskInput,
            prompt=checked_text(prompt),
            agent=agent,
            git=git,
            workspace=workspace,
            limits=limits or Limits(),
            verify=verify,
            attempts=attempts,
            context=context,
            labels=labels or {},
        )
        shown = await asyncio.to_thread(read_media, media) if media else ()
        tree = Manifest.of_files(files) | manifest if manifest else Manifest.of_files(files)
        tree = tree.including(include)

        def request() -> Request:
            resolved = Resolved()
            if files or manifest:
                resolved = resolve(tree, task_store.task, self.snapshots, self.store, progress)
            for line in resolved.notices:
                notice(line)
            plain = request_from(task_store, given, resolved, self.settings.project_queue)
            return plain.but(
                media=task_store.add_text(StoredMessage(text="", media=shown)) if shown else None
            )

        project = self.settings.project
        await self._launch(
            task_store, given, request, project, actor(by), is_new=id is None, background=background
        )
        await asyncio.to_thread(ApplyHistory(self.settings.home).remember_sources, task_store, tree)
        return task_store.task

    async def fork(
        self,
        task: str,
        step: int,
        *,
        say: str | None = None,
        media: Sequence[MediaSource] = (),
        by: By = None,
        agent: str | None = None,
        id: str | None = None,
        limits: Limits | None = None,
        verify: str | None = None,
        attempts: int = 1,
        project: str | None = None,
        model: str | None = None,
        sync: bool = False,
        background: bool = False,
    ) -> str:
        """Start a new task from a step's conversation and files. Nothing is copied.

        With `model`, its agent asks the same server for that model in place of its own.
        `sync` is as for `say`.
        """
        if model is not None and not (model.strip() and model.isprintable() and len(model) <= 200):
            raise OutlastError(BAD_INPUT, "A model's name is 1 to 200 printable characters")
        origin, task_store = self._task_store(task), self._task_store(_new_id() if id is None else id)
        await asyncio.to_thread(stored.checkpoint_at, origin, step)
        first = await asyncio.to_thread(origin.request)
        assert first, "A task with a checkpoint has a request"
        content = await message_content(say, media)
        project = project or await self._project_of(origin)
        given = checked(
            TaskInput,
            prompt=preview(first.prompt, 200),
            agent=agent,
            limits=limits or Limits(),
            verify=verify,
            attempts=attempts,
            context=first.context,
            labels=first.labels,
            say=await self._message(
                task_store, await self._with_changes(origin, content, sync, (), step), by
            ),
        )

        def request() -> Request:
            origin.uses.add(Use(kind="fork", of=task_store.task))
            plain = request_from(
                task_store, given, Resolved(), project_queue(self.settings.task_queue, project)
            )
            return plain.but(
                forked_from=Origin(task=task, step=step),
                first_message=content and content_digest(content),
                model=model,
            )

        await self._launch(
            task_store,
            given,
            request,
            project,
            actor(by),
            is_new=id is None,
            like=await self._describe(task),
            background=background,
        )
        return task_store.task

    async def _project_of(self, task_store: TaskStore) -> str | None:
        """A task goes on in its own project, as long as it stays in the home that has that project."""
        theirs = await asyncio.to_thread(stored.project_of, task_store)
        if theirs and Project.load(self.settings.home, theirs) and not rpc.is_configured():
            return theirs
        return self.settings.project

    async def _launch(
        self,
        task_store: TaskStore,
        given: TaskInput,
        make: Callable[[], Request],
        project: str | None,
        by: Actor,
        *,
        is_new: bool,
        like: temporalio.WorkflowExecutionDescription | None = None,
        background: bool = False,
    ) -> None:
        """Store the request and start the workflow.

        After a crash, a second call does what is left. An id that has another request is refused.
        """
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
            """Store and return the request.

            None if the task has already begun, even if Temporal has forgotten it.
            """
            has_begun = bool(existing) or (not is_new and stored.has_begun(task_store))
            if not (is_new or has_begun):
                task_store.uses.add(Use(kind="start"))
            ours = make()
            if (standing := task_store.add_request(ours)) is not ours:
                check_same_request(self.snapshots, standing, ours, given)
            if has_begun:
                return None
            ActionLog(task_store).add("fork" if standing.forked_from else "start", by, FIRST)
            return standing

        if request := await asyncio.to_thread(store_request):
            with suppress(WorkflowAlreadyStartedError):
                run_id = await self._start_workflow(
                    request, project, again=False, like=like, background=background, say=given.say
                )
                if given.say:
                    await self._store_at_once(task_store, run_id)

    def _is_foreign(self, existing: temporalio.WorkflowExecutionDescription) -> bool:
        """Whether the workflow is another deployment's, or only another project can finish it."""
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
    ) -> str:
        """Start the workflow and return its run id.

        It keeps the user's memo and search attributes from `like`.
        """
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
            temporal = await self.temporal()
            with rpc.explained(temporal):
                handle = await temporal.start_workflow(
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
        assert handle.result_run_id
        return handle.result_run_id


def _new_id() -> str:
    return f"task-{secrets.token_hex(6)}"
