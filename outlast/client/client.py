"""Starting and steering tasks from a script."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from temporalio import client as temporalio
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from outlast.client import decisions, stored
from outlast.client.reader import Reader
from outlast.core import markdown
from outlast.core.contracts import (
    TASK_WORKFLOW,
    TITLE_MEMO,
    Decided,
    Decision,
    Limits,
    Say,
    Status,
    TaskInput,
    explain,
)
from outlast.core.errors import Outage, OutlastError
from outlast.core.protocol import WORKFLOW_TASK_TIMEOUT
from outlast.core.text import preview, well_formed
from outlast.core.turnstile import Turnstile
from outlast.manifests import Manifest
from outlast.manifests.resolve import Resolved, resolve
from outlast.storage.checkpoints.records import Origin, Request
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Use
from outlast.temporal import rpc

MAX_INLINE_MESSAGE = 1000
MAX_TEXT_CHARACTERS = 64_000_000

ENDING_TIMEOUT_S = 30
ENDING_POLL_S = 0.1

M = TypeVar("M", bound=BaseModel)
Progress = Callable[[int, int | None], None]

# Hundreds of starts at once would hold up a small server for longer than running tasks wait for it.
_starts = Turnstile(2)


class Client(Reader):
    """Does all that the command line does. Raises `OutlastError`, or `Outage` for what may pass."""

    async def start(
        self,
        prompt: str,
        *,
        agent: str | None = None,
        id: str | None = None,
        files: Sequence[str | PathLike[str]] = (),
        manifest: Manifest | None = None,
        limits: Limits | None = None,
        verify: str | None = None,
        progress: Progress | None = None,
    ) -> str:
        """Start a task, and return its id. An id that was used before starts nothing new.

        `files` and `manifest` go straight to the store. `progress` is told the bytes done and in all.
        """
        if not prompt.strip():
            raise OutlastError("bad_input", "The prompt is empty")
        task_store = self._task_store(_new_id() if id is None else id)
        given = _checked(
            TaskInput, prompt=_text(prompt), agent=agent, limits=limits or Limits(), verify=verify
        )
        tree = Manifest.of_files(files) | manifest if manifest else Manifest.of_files(files)

        def request() -> Request:
            resolved = (
                resolve(tree, task_store.task, self.snapshots, self.store, progress)
                if files or manifest
                else None
            )
            fields = {name: getattr(given, name) for name in ("prompt", "agent", "limits", "verify")}
            return Request(task=task_store.task, manifest=resolved or Resolved(), **fields)

        await self._launch(task_store, request, is_new=id is None)
        return task_store.task

    async def run(self, prompt: str, **options: Any) -> Status:
        """`start`, then `wait`."""
        return await self.wait(await self.start(prompt, **options))

    async def fork(
        self,
        task: str,
        step: int,
        *,
        say: str | None = None,
        by: str | None = None,
        agent: str | None = None,
        id: str | None = None,
        limits: Limits | None = None,
    ) -> str:
        """Start a new task from a step's conversation and files. Nothing is copied."""
        origin, task_store = self._task_store(task), self._task_store(_new_id() if id is None else id)
        given = _checked(TaskInput, prompt="", agent=agent, limits=limits or Limits())
        await asyncio.to_thread(stored.checkpoint_at, origin, step)

        def request() -> Request:
            origin.uses.add(Use(kind="fork", of=task_store.task))
            first = origin.request()
            prompt, forked_from = preview(first.prompt if first else "", 200), Origin(task=task, step=step)
            return Request(
                task=task_store.task, prompt=prompt, agent=agent, limits=given.limits, forked_from=forked_from
            )

        await self._launch(
            task_store, request, is_new=id is None, say=await self._message(task_store, say, by)
        )
        return task_store.task

    async def resume(
        self,
        task: str,
        message: str | None = None,
        *,
        limits: Limits | None = None,
        agent: str | None = None,
        by: str | None = None,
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
            if message:
                await self.say(task, message, by=by)
            await self._signal(task, "resume")
            return
        if not (request := await asyncio.to_thread(task_store.request)):
            await asyncio.to_thread(task_store.uses.refuse_if_collected)
            raise stored.unknown_task(task)
        await asyncio.to_thread(task_store.uses.add, Use(kind="start"))
        say = await self._message(task_store, message, by)
        try:
            await self._start_workflow(request, again=True, say=say, agent=agent, limits=limits or Limits())
        except WorkflowAlreadyStartedError:
            await self.resume(task, message, limits=limits, agent=agent, by=by)

    async def say(self, task: str, text: str, *, by: str | None = None) -> None:
        """The agent reads it before its next model call."""
        await self._signal(task, "say", await self._message(self._task_store(task), text, by))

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
        decision = _checked(
            Decision, approval=approval, approved=True, by=by, reason=reason, arguments=arguments
        )
        return await self.decide(task, decision)

    async def reject(
        self, task: str, approval: str, *, by: str | None = None, reason: str | None = None
    ) -> Decided | None:
        """See `decide`."""
        return await self.decide(
            task, _checked(Decision, approval=approval, approved=False, by=by, reason=reason)
        )

    async def decide(self, task: str, decision: Decision) -> Decided | None:
        """Returns the decision that stands, which is an earlier one if there was one.

        Returns None if no worker answered. The decision is then safe in Temporal, in its place in line.
        """
        task_store, description = self._task_store(task), await self._describe(task)
        sent, decided = False, None
        if description and rpc.is_open(description):
            handle = (await self.temporal()).get_workflow_handle(task)
            if sent := await decisions.is_open(description, decision.approval):
                await decisions.send(handle, decision)
            decided = await decisions.ask(handle, decision, await self.has_worker(description.task_queue))
        decided = decided or await asyncio.to_thread(stored.find_decision, task_store, decision.approval)
        if decided is None and not (sent and rpc.is_open(await self._describe(task))):
            message = f"Task {task} has no open approval {preview(decision.approval)!r}"
            raise OutlastError("unknown_approval", message)
        return decided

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

    async def _launch(
        self, task_store: TaskStore, make: Callable[[], Request], is_new: bool, say: Say | None = None
    ) -> None:
        """Store the request and start its workflow. Run again after a crash, it does what is left."""
        await self.temporal()
        if not is_new and (existing := await self._describe(task_store.task)):
            if existing.task_queue != self.settings.task_queue:
                message = (
                    f"The id {task_store.task} is taken, on task queue {existing.task_queue}; choose another"
                )
                raise OutlastError("task_exists", message)
            return
        request = None if is_new else await asyncio.to_thread(task_store.request)
        if request is not None and await asyncio.to_thread(stored.has_begun, task_store):
            return  # It ran so long ago that Temporal has forgotten it.
        if not is_new:
            await asyncio.to_thread(task_store.uses.add, Use(kind="start"))
        request = request or await asyncio.to_thread(lambda: task_store.add_request(make()))
        with suppress(WorkflowAlreadyStartedError):
            await self._start_workflow(request, again=False, say=say, agent=request.agent)

    async def _start_workflow(self, request: Request, again: bool, **fields: Any) -> None:
        title = preview(request.prompt, 120)
        given = _checked(TaskInput, prompt=title, stored=True, **fields)
        reuse = WorkflowIDReusePolicy.ALLOW_DUPLICATE if again else WorkflowIDReusePolicy.REJECT_DUPLICATE
        async with _starts.turn():
            with rpc.explained():
                await (await self.temporal()).start_workflow(
                    TASK_WORKFLOW,
                    given.model_dump(mode="json", exclude_defaults=True),
                    id=request.task,
                    task_queue=self.settings.task_queue,
                    id_reuse_policy=reuse,
                    task_timeout=WORKFLOW_TASK_TIMEOUT,
                    memo={TITLE_MEMO: title},
                    static_summary=markdown.one_line(title),
                    rpc_timeout=rpc.RPC_TIMEOUT,
                )

    async def _message(self, task_store: TaskStore, text: str | None, by: str | None = None) -> Say | None:
        if text is None:
            return None
        if len(text := _text(text)) <= MAX_INLINE_MESSAGE:
            return _checked(Say, text=text, by=by)
        return _checked(
            Say, text=preview(text, 200), by=by, stored=await asyncio.to_thread(task_store.add_text, text)
        )

    async def _signal(self, task: str, name: str, *body: object) -> None:
        await self._tell(task, lambda handle: handle.signal(name, args=body, rpc_timeout=rpc.RPC_TIMEOUT))

    async def _tell(
        self, task: str, send: Callable[[temporalio.WorkflowHandle[Any, Any]], Awaitable[None]]
    ) -> None:
        self._task_store(task)
        if rpc.is_open(await self._describe(task)):
            with rpc.explained():
                try:
                    return await send((await self.temporal()).get_workflow_handle(task))
                except temporalio.RPCError as error:
                    if not rpc.is_gone(error):
                        raise
        state = (await self.status(task)).state
        raise OutlastError("task_ended", f"Task {task} has ended ({state}); `outlast resume` starts it again")


def _new_id() -> str:
    return f"task-{secrets.token_hex(6)}"


def _text(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise OutlastError(
            "too_long", f"The text is over {MAX_TEXT_CHARACTERS:,} characters; attach it as a file"
        )
    return well_formed(text)


def _checked(kind: type[M], **fields: Any) -> M:
    try:
        return kind(**fields)
    except ValidationError as error:
        raise OutlastError("bad_input", explain(error)) from None
