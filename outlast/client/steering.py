"""Messages, events, pausing and cancelling: what is sent to a task that has not ended."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal

from temporalio import client as temporalio

from outlast.client import stored, unseen
from outlast.client.apply.sync import store_changes
from outlast.client.inputs import By, actor, checked, message_content, name_of
from outlast.client.reader import TaskReader
from outlast.core.contracts import Say, SentEvent, plain_json
from outlast.core.error_kinds import BAD_INPUT, TASK_ENDED, WRONG_STORE
from outlast.core.errors import Error, OutlastError
from outlast.core.media import MediaSource
from outlast.core.text import preview
from outlast.engine import signals
from outlast.storage.checkpoints.actions import ActionKind, ActionLog, kind_of
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.records import Incoming, StoredMessage
from outlast.storage.checkpoints.task_store import TaskStore, content_digest
from outlast.temporal import rpc

logger = logging.getLogger(__name__)

MAX_INLINE_MESSAGE = 1000
MAX_SIGNAL_BYTES = 500_000
RECORD_TIMEOUT_S = 5
FILES_CHANGED = "I have changed some files."
"""The message that carries changes which were sent with no text."""


class Steering(TaskReader):
    async def say(
        self,
        task: str,
        text: str,
        *,
        media: Sequence[MediaSource] = (),
        by: By = None,
        id: str | None = None,
        reply_to: str | None = None,
        answers: bool = True,
        interrupt: bool = False,
        sync: bool = False,
        merge: Sequence[Incoming] = (),
    ) -> None:
        """Send a message, which the agent reads before its next model call. It answers any open question.

        A message that is sent again with the same `id` is read once. With `reply_to`, it is refused if
        that question is no longer open. With `sync`, what has changed in the attached directories is merged
        into the workspace first. `merge` does the same for changes that the caller has stored.
        With `interrupt`, the reply or the command that is under way is stopped first.
        """
        task_store, content = self._task_store(task), await message_content(text, media)
        assert content
        if await was_sent(MessageLog(task_store), id, content):
            return
        whole = await self._with_changes(task_store, content, sync, merge)
        message_id = secrets.token_hex(8) if id is None else id
        say = await self._message(
            task_store,
            whole,
            by,
            id=message_id,
            reply_to=reply_to or (None if answers else unseen.NO_QUESTION),
            interrupt=interrupt,
        )
        assert say
        if await self._say(task_store, say, by):
            await was_sent(MessageLog(task_store), id, content)  # Another sender may have taken the id.

    async def send(self, task: str, name: str, data: Any = None, *, id: str | None = None) -> None:
        """Send an event to the tool `wait_for_event`. One that comes early is kept."""
        try:
            data = plain_json(data)
        except ValueError as error:
            raise OutlastError(BAD_INPUT, f"data: {error}") from None
        task_store, event = self._task_store(task), checked(SentEvent, name=name, data=data, id=id)
        log, content = MessageLog(task_store, name), signals.stored_event(event, "")
        if len(content.text.encode()) > MAX_SIGNAL_BYTES:
            raise OutlastError("too_long", f"The event's data is over {MAX_SIGNAL_BYTES:,} bytes")
        if await was_sent(log, id, content):
            return
        if await self._send(task_store, await self._open_run(task), "event", event):
            await was_sent(log, id, content)

    async def pause(self, task: str, *, by: By = None) -> None:
        """Stop after the step under way, and release the sandbox."""
        await self._pause_or_resume(task, "pause", by)

    async def cancel(self, task: str, *, by: By = None) -> None:
        """End the task, and any command that it is running. Its last checkpoint stays."""
        task_store, run = self._task_store(task), await self._open_run(task)
        await record(task_store, "cancel", by, f"cancel/{run.run_id}")
        await self._tell(task, lambda handle: handle.cancel(rpc_timeout=rpc.RPC_TIMEOUT))

    async def _pause_or_resume(self, task: str, name: Literal["pause", "resume"], by: By) -> None:
        task_store = self._task_store(task)
        await self._open_run(task)
        await record(task_store, name, by)
        await self._signal(task, name)

    async def _say(self, task_store: TaskStore, say: Say, by: By) -> bool:
        """Send the message. Returns whether it has also reached the store."""
        run = await self._open_run(task_store.task)
        status = await rpc.published_status(run)
        question = None if say.reply_to == unseen.NO_QUESTION else status.question
        if say.reply_to not in (None, unseen.NO_QUESTION, question and question.id):
            message = f"Task {run.id} has no open question {preview(str(say.reply_to))!r}"
            raise OutlastError("question_closed", message)
        if not (say.text.strip() or say.reply_to or say.interrupt):
            say = unseen.addressed(self.settings.home, say, status)
        await record(task_store, kind_of(say, question), by, f"say/{say.id}")
        return await self._send(task_store, run, "say", say)

    async def _with_changes(
        self,
        task_store: TaskStore,
        content: StoredMessage | None,
        sync: bool,
        merge: Sequence[Incoming],
        step: int | None = None,
    ) -> StoredMessage | None:
        if sync:
            synced = await asyncio.to_thread(
                store_changes, task_store, self.snapshots, self.settings.home, step
            )
            merge = [*merge, *synced]
        return (content or StoredMessage(text=FILES_CHANGED)).but(merge=tuple(merge)) if merge else content

    async def _message(
        self, task_store: TaskStore, content: StoredMessage | None, by: By, **fields: object
    ) -> Say | None:
        """The signal's body. Long text, media and changes go to the store, so that history stays small."""
        if content is None:
            return None
        say = checked(Say, text=content.text, by=name_of(by), **fields)
        if len(say.text) <= MAX_INLINE_MESSAGE and not (content.media or content.merge):
            return say
        description = await self._describe(task_store.task)
        if description and not await asyncio.to_thread(task_store.request):
            if (await rpc.published_status(description)).agent:
                raise stored.wrong_store(task_store)
            if content.media or content.merge or len(say.text.encode()) > MAX_SIGNAL_BYTES:
                message = f"{stored.wrong_store(task_store)}, or wait until a worker has begun the task"
                raise OutlastError(WRONG_STORE, message)
            return say
        name = await asyncio.to_thread(task_store.add_text, content)
        return say.model_copy(update={"text": preview(say.text, 200), "stored": name})

    async def _send(
        self, task_store: TaskStore, run: temporalio.WorkflowExecution, name: str, body: Say | SentEvent
    ) -> bool:
        """Send a signal, so that Temporal decides the order.

        Returns whether it has also reached the store.
        """
        await self._signal(task_store.task, name, body.model_dump(mode="json", exclude_none=True))
        return await self._store_at_once(task_store, run.run_id)

    async def _store_at_once(self, task_store: TaskStore, run_id: str) -> bool:
        """Copy the run's signals to the store, so that they outlast it even with no worker.

        False if that fails.
        """
        try:
            if await asyncio.to_thread(task_store.request):
                await signals.store_signals(await self.temporal(), task_store, run_id)
                return True
        except Error as error:
            logger.debug("A worker will store the message, which Temporal has: %s", error)
        return False

    async def _signal(self, task: str, name: str, *body: object) -> None:
        await self._tell(task, lambda handle: handle.signal(name, args=body, rpc_timeout=rpc.RPC_TIMEOUT))

    async def _tell(
        self, task: str, send: Callable[[temporalio.WorkflowHandle[Any, Any]], Awaitable[None]]
    ) -> None:
        temporal = await self.temporal()
        with rpc.explained(temporal):
            try:
                return await send(temporal.get_workflow_handle(task))
            except temporalio.RPCError as error:
                if not rpc.is_gone(error):
                    raise
        raise await self._has_ended(task)

    async def _open_run(self, task: str) -> temporalio.WorkflowExecution:
        if (description := await self._describe(task)) and rpc.is_open(description):
            return description
        raise await self._has_ended(task)

    async def _has_ended(self, task: str) -> OutlastError:
        state = (await self.status(task)).state
        return OutlastError(TASK_ENDED, f"Task {task} has ended ({state}); `outlast resume` starts it again")


async def record(
    task_store: TaskStore, kind: ActionKind, by: By, id: str | None = None, *, approval: str | None = None
) -> None:
    """Record who acted, if the store answers.

    A task must be steerable in an outage, so a failure only warns.
    """
    who = actor(by)

    def add() -> None:
        if task_store.request():
            ActionLog(task_store).add(kind, who, id, approval=approval)

    try:
        await asyncio.wait_for(asyncio.to_thread(add), RECORD_TIMEOUT_S)
    except (Error, TimeoutError) as error:
        logger.warning(
            "The store has no record of this %s by %s: %s", kind, who.name, str(error) or "no answer"
        )


async def was_sent(log: MessageLog, message_id: str | None, content: StoredMessage) -> bool:
    """Whether a message with this id is already stored. Raises if that message has other content."""
    if not message_id or (number := await asyncio.to_thread(log.number_of, message_id)) is None:
        return False
    earlier = await asyncio.to_thread(log.get, number)
    if earlier and content_digest(earlier) != content_digest(content):
        raise OutlastError("id_reused", f"The id {preview(message_id)!r} was sent with other content")
    return True
