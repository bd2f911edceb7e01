"""Starting and steering tasks from a script."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from temporalio import client as temporalio
from temporalio.exceptions import WorkflowAlreadyStartedError

from outlast.client import decisions, stored
from outlast.client.apply import Applied, Applier, ApplyHistory
from outlast.client.launch import Launcher, checked
from outlast.client.model_requests import model_request
from outlast.core.contracts import (
    Decided,
    Decision,
    GitSource,
    Limits,
    Say,
    SentEvent,
    Status,
    TaskInput,
    WorkspaceRef,
)
from outlast.core.error_kinds import BAD_EDIT, BAD_INPUT, UNKNOWN_APPROVAL, WRONG_STORE
from outlast.core.errors import Error, Outage, OutlastError
from outlast.core.media import MediaSource, read_media
from outlast.core.projects import Project
from outlast.core.queues import project_queue
from outlast.core.text import preview, well_formed
from outlast.engine import signals
from outlast.engine.requests import request_from
from outlast.manifests import Manifest
from outlast.manifests.resolve import Resolved, resolve
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.records import Origin, Request, StoredMessage
from outlast.storage.checkpoints.task_store import TaskStore, content_digest
from outlast.storage.checkpoints.uses import Use
from outlast.temporal import rpc

logger = logging.getLogger(__name__)

MAX_INLINE_MESSAGE = 1000
MAX_TEXT_CHARACTERS = 64_000_000
MAX_SIGNAL_BYTES = 500_000

ENDING_TIMEOUT_S = 30
ENDING_POLL_S = 0.1

Progress = Callable[[int, int | None], None]
Workspace = WorkspaceRef | Mapping[str, Any]


class Client(Launcher):
    """Does all that the command line does. Raises `OutlastError`, or `Outage` for what may pass."""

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
        progress: Progress | None = None,
        notice: Callable[[str], None] = logger.warning,
    ) -> str:
        """Start a task, and return its id. The same request under the same id starts nothing new.

        `files` and `manifest` go straight to the store. `progress` is told the bytes done and in all.
        `notice` is told which files were left out, and `include` names those that should come anyway.
        `media` are images and PDFs that the model sees with the prompt.
        With `background`, Temporal serves other tasks first.
        """
        if not (prompt.strip() or workspace):
            raise OutlastError(BAD_INPUT, "The prompt is empty")
        task_store = self._task_store(_new_id() if id is None else id)
        given = checked(
            TaskInput,
            prompt=_text(prompt),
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
        await self._launch(task_store, given, request, project, is_new=id is None, background=background)
        await asyncio.to_thread(ApplyHistory(self.settings.home).remember_sources, task_store, tree)
        return task_store.task

    async def run(self, prompt: str, **options: Any) -> Status:
        """`start`, then `wait`."""
        return await self.wait(await self.start(prompt, **options))

    async def apply(
        self,
        task: str,
        directory: str | PathLike[str] | None = None,
        *,
        branch: str | None = None,
        source: str | None = None,
        step: int | None = None,
        since: int | None = None,
    ) -> Applied:
        """Merge the task's changes into the directories that were attached, or into `directory`.

        It applies what is new since the last time, or since the step `since`. On a conflict it changes
        nothing and raises `ApplyConflict`. With `branch`, it makes that branch and leaves the files alone.
        `source` is the folder of the workspace that `directory` stands for, where that is not clear.
        """
        if directory == "":  # An unset shell variable must not stand for the current directory.
            raise OutlastError(BAD_INPUT, "The directory's name is empty")
        if branch is not None and since is not None:
            raise OutlastError(BAD_INPUT, "A branch has all of a task's changes, so it takes no `since`")
        local = None if directory is None else Path(directory).expanduser().resolve()

        def apply() -> Applied:
            applier = Applier(self._task_store(task), self.snapshots, self.settings.home, local, source, step)
            return applier.merge(since) if branch is None else applier.branch(branch)

        return await asyncio.to_thread(apply)

    async def attached(self, task: str) -> dict[str, Path]:
        """Where `apply` puts the task's changes: local paths, by their path in the workspace."""
        return await asyncio.to_thread(ApplyHistory(self.settings.home).sources, self._task_store(task))

    async def fork(
        self,
        task: str,
        step: int,
        *,
        say: str | None = None,
        media: Sequence[MediaSource] = (),
        by: str | None = None,
        agent: str | None = None,
        id: str | None = None,
        limits: Limits | None = None,
        verify: str | None = None,
        attempts: int = 1,
        project: str | None = None,
    ) -> str:
        """Start a new task from a step's conversation and files. Nothing is copied."""
        origin, task_store = self._task_store(task), self._task_store(_new_id() if id is None else id)
        await asyncio.to_thread(stored.checkpoint_at, origin, step)
        first = await asyncio.to_thread(origin.request)
        assert first, "A task with a checkpoint has a request"
        content = await _content(say, media)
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
            say=await self._message(task_store, content, by),
        )

        def request() -> Request:
            origin.uses.add(Use(kind="fork", of=task_store.task))
            plain = request_from(
                task_store, given, Resolved(), project_queue(self.settings.task_queue, project)
            )
            return plain.but(
                forked_from=Origin(task=task, step=step), first_message=content and content_digest(content)
            )

        await self._launch(
            task_store, given, request, project, is_new=id is None, like=await self._describe(task)
        )
        return task_store.task

    async def resume(
        self,
        task: str,
        message: str | None = None,
        *,
        media: Sequence[MediaSource] = (),
        limits: Limits | None = None,
        agent: str | None = None,
        by: str | None = None,
        message_id: str | None = None,
        project: str | None = None,
    ) -> None:
        """Let a paused task go on, or start an ended one again from its last checkpoint.

        With a message, calls that had not run when the task ended are not run: the model hears it first.
        """
        task_store = self._task_store(task)
        if await self._is_under_way(task):
            if agent or (limits and limits != Limits()):
                raise OutlastError(
                    "still_running", f"Task {task} has not ended, so its limits and agent stand"
                )
            if message or media:
                await self.say(task, message or "", media=media, by=by, id=message_id)
            await self._signal(task, "resume")
            return
        if not (request := await asyncio.to_thread(task_store.request)):
            await asyncio.to_thread(task_store.uses.refuse_if_collected)
            raise stored.unknown_task(task)
        await asyncio.to_thread(task_store.uses.add, Use(kind="start"))
        if ended := await self._describe(task):
            await signals.store_signals(await self.temporal(), task_store, ended.run_id, closed=True)
        say = await self._message(task_store, await _content(message, media), by, id=message_id)
        project = project or await self._project_of(task_store)
        try:
            await self._start_workflow(
                request, project, again=True, like=ended, say=say, agent=agent, limits=limits or Limits()
            )
        except WorkflowAlreadyStartedError:
            await self.resume(
                task, message, media=media, limits=limits, agent=agent, by=by, message_id=message_id
            )

    async def say(
        self,
        task: str,
        text: str,
        *,
        media: Sequence[MediaSource] = (),
        by: str | None = None,
        id: str | None = None,
        reply_to: str | None = None,
    ) -> None:
        """The agent reads it before its next model call. If a question is open, this answers it.

        A message that is sent again with the same `id` is read once. With `reply_to`, it is refused if
        that question is no longer open.
        """
        task_store, content = self._task_store(task), await _content(text, media)
        say = await self._message(task_store, content, by, id=id, reply_to=reply_to)
        assert say and content
        if await asyncio.to_thread(_was_sent, MessageLog(task_store), id, content):
            return
        if reply_to and (description := await self._describe(task)) and rpc.is_open(description):
            question = (await rpc.published_status(description)).question
            if not question or question.id != reply_to:
                raise OutlastError(
                    "question_closed", f"Task {task} has no open question {preview(reply_to)!r}"
                )
        await self._send(task_store, "say", say)

    async def send(self, task: str, name: str, data: Any = None, *, id: str | None = None) -> None:
        """Send an event to the tool `wait_for_event`. One that comes early is kept."""
        task_store, event = self._task_store(task), checked(SentEvent, name=name, data=data, id=id)
        content = signals.stored_event(event, "")
        if len(content.text.encode()) > MAX_SIGNAL_BYTES:
            raise OutlastError("too_long", f"The event's data is over {MAX_SIGNAL_BYTES:,} bytes")
        if not await asyncio.to_thread(_was_sent, MessageLog(task_store, name), id, content):
            await self._send(task_store, "event", event)

    async def model_request(self, task: str, step: int | None = None) -> dict[str, Any]:
        """The body of the request that the model answered at that step. By default, at its last reply."""
        return await asyncio.to_thread(model_request, self._task_store(task), step)

    async def pause(self, task: str) -> None:
        """Stop after the step under way, and release the sandbox."""
        await self._signal(task, "pause")

    async def cancel(self, task: str) -> None:
        """End the task, and any command that it is running. Its last checkpoint stays."""
        await self._tell(task, lambda handle: handle.cancel(rpc_timeout=rpc.RPC_TIMEOUT))

    async def approve(
        self,
        task: str,
        approval: str,
        *,
        by: str | None = None,
        reason: str | None = None,
        arguments: dict[str, Any] | None = None,
    ) -> Decided | None:
        """See `decide`."""
        decision = checked(
            Decision, approval=approval, approved=True, by=by, reason=reason, arguments=arguments
        )
        return await self.decide(task, decision)

    async def reject(
        self, task: str, approval: str, *, by: str | None = None, reason: str | None = None
    ) -> Decided | None:
        """See `decide`."""
        return await self.decide(
            task, checked(Decision, approval=approval, approved=False, by=by, reason=reason)
        )

    async def decide(self, task: str, decision: Decision) -> Decided | None:
        """Returns the decision that stands, which is an earlier one if there was one.

        Returns None if no worker has answered yet. The decision then waits in Temporal, in order.
        """
        task_store, client = self._task_store(task), await self.temporal()
        decision = decision.model_copy(update={"id": decision.id or secrets.token_hex(8)})
        description = await self._describe(task)
        root = await decisions.root_of(client, description, decision.approval) if description else None
        sent, decided = False, None
        if root and rpc.is_open(root):
            handle = client.get_workflow_handle(root.id)
            has_worker = await self.has_worker(root.task_queue)
            # A run that replaces an older release's lists its approvals only once it has begun.
            is_beginning = has_worker and not (await rpc.published_status(root)).agent
            if sent := is_beginning or await decisions.is_listed(root, decision.approval):
                await decisions.send(handle, decision)
            verdict = await decisions.verdict(handle, decision, has_worker)
            if verdict.refusal and verdict.refusal.kind == BAD_EDIT:
                raise OutlastError(BAD_EDIT, verdict.refusal.message)
            decided, sent = verdict.decided, sent and not verdict.refusal
        decided = decided or await asyncio.to_thread(stored.find_decision, task_store, decision.approval)
        if decided is None and not (sent and rpc.is_open(await self._describe(task))):
            raise OutlastError(
                UNKNOWN_APPROVAL, f"Task {task} has no open approval {preview(decision.approval)!r}"
            )
        return decided

    async def _project_of(self, task_store: TaskStore) -> str | None:
        """A task goes on in its own project, as long as it stays in the home that has that project."""
        theirs = await asyncio.to_thread(stored.project_of, task_store)
        if theirs and Project.load(self.settings.home, theirs) and not rpc.is_configured():
            return theirs
        return self.settings.project

    async def _is_under_way(self, task: str) -> bool:
        """False once the task has ended. One that is about to is waited for."""
        for _ in range(round(ENDING_TIMEOUT_S / ENDING_POLL_S)):
            description = await self._describe(task)
            if not (description and rpc.is_open(description)):
                return False
            cancelled = description.raw_description.workflow_extended_info.cancel_requested
            if not (cancelled or (await rpc.published_status(description)).ended):
                return True
            await asyncio.sleep(ENDING_POLL_S)
        raise Outage("still_ending", f"Task {task} is still ending, which needs a worker; try again then")

    async def _message(
        self, task_store: TaskStore, content: StoredMessage | None, by: str | None, **ids: str | None
    ) -> Say | None:
        """A long text, or one with media, goes to the store, so that workflow history stays small."""
        if content is None:
            return None
        say = checked(Say, text=content.text, by=by, **ids)
        if len(say.text) <= MAX_INLINE_MESSAGE and not content.media:
            return say
        description = await self._describe(task_store.task)
        if description and not await asyncio.to_thread(task_store.request):
            # No worker has begun the task yet, or this store is not the task's.
            fits_a_signal = len(say.text.encode()) <= MAX_SIGNAL_BYTES and not content.media
            if (await rpc.published_status(description)).agent or not fits_a_signal:
                message = f"{self.store.url} lacks task {task_store.task}; check OUTLAST_STORE"
                raise OutlastError(WRONG_STORE, message)
            return say
        name = await asyncio.to_thread(task_store.add_text, content)
        return say.model_copy(update={"text": preview(say.text, 200), "stored": name})

    async def _send(self, task_store: TaskStore, name: str, body: Say | SentEvent) -> None:
        """Temporal gives the order. Storing it at once makes it outlast the run, even with no worker."""
        run_id = await self._signal(task_store.task, name, body.model_dump(mode="json", exclude_none=True))
        try:
            if await asyncio.to_thread(task_store.request):
                await signals.store_signals(await self.temporal(), task_store, run_id)
        except Error as error:
            logger.debug("A worker will store the signal, which Temporal has: %s", error)

    async def _signal(self, task: str, name: str, *body: object) -> str:
        return await self._tell(
            task, lambda handle: handle.signal(name, args=body, rpc_timeout=rpc.RPC_TIMEOUT)
        )

    async def _tell(
        self, task: str, send: Callable[[temporalio.WorkflowHandle[Any, Any]], Awaitable[None]]
    ) -> str:
        """Returns the id of the run that was open."""
        self._task_store(task)
        if (description := await self._describe(task)) and rpc.is_open(description):
            with rpc.explained():
                try:
                    await send((await self.temporal()).get_workflow_handle(task))
                    return description.run_id
                except temporalio.RPCError as error:
                    if not rpc.is_gone(error):
                        raise
        state = (await self.status(task)).state
        raise OutlastError("task_ended", f"Task {task} has ended ({state}); `outlast resume` starts it again")


async def _content(text: str | None, media: Sequence[MediaSource]) -> StoredMessage | None:
    if not media:
        return None if text is None else StoredMessage(text=_text(text))
    files = await asyncio.to_thread(read_media, media)
    # Empty text would only let the task go on.
    words = _text(text) if text and text.strip() else ", ".join(file.name for file in files)
    return StoredMessage(text=words, media=files)


def _was_sent(log: MessageLog, message_id: str | None, content: StoredMessage) -> bool:
    """Blocking. An id stands for its whole message."""
    number = log.number_of(message_id) if message_id else None
    if number and (earlier := log.get(number)) and content_digest(earlier) != content_digest(content):
        raise OutlastError("id_reused", f"The id {preview(message_id or '')!r} was sent with other content")
    return number is not None


def _new_id() -> str:
    return f"task-{secrets.token_hex(6)}"


def _text(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise OutlastError(
            "too_long", f"The text is over {MAX_TEXT_CHARACTERS:,} characters; attach it as a file"
        )
    return well_formed(text)
