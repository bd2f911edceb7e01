"""Letting a paused task go on, and starting an ended one again."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress

from temporalio import client as temporalio
from temporalio.exceptions import WorkflowAlreadyStartedError

from outlast.client import stored
from outlast.client.inputs import By, actor, message_content
from outlast.client.launch import Launcher
from outlast.client.steering import was_sent
from outlast.core.contracts import STATUS_MEMO, Limits, Say
from outlast.core.error_kinds import BAD_INPUT, TASK_ENDED
from outlast.core.errors import Outage, OutlastError
from outlast.core.media import MediaSource
from outlast.core.protocol import PROTOCOL_MEMO
from outlast.engine import signals
from outlast.engine.task_request import request_from_input
from outlast.storage.checkpoints.actions import ActionLog
from outlast.storage.checkpoints.child_ids import is_unmerged
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.records import Incoming, Request
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Use
from outlast.temporal import history, rpc

ENDING_TIMEOUT_S = 30
ENDING_POLL_S = 0.1


class Resumer(Launcher):
    async def resume(
        self,
        task: str,
        message: str | None = None,
        *,
        media: Sequence[MediaSource] = (),
        limits: Limits | None = None,
        agent: str | None = None,
        by: By = None,
        message_id: str | None = None,
        project: str | None = None,
        sync: bool = False,
        merge: Sequence[Incoming] = (),
    ) -> None:
        """Let a paused task go on, or start an ended one again from its last checkpoint.

        With a message, calls that had not run when the task ended are not run: the model hears it first.
        A completed task goes on only with a message or another agent. `sync` and `merge` are as for `say`.
        """
        task_store, limits = self._task_store(task), limits or Limits()
        content = await message_content(message, media)
        if content:
            await was_sent(MessageLog(task_store), message_id, content)
        content = await self._with_changes(task_store, content, sync, merge)
        # The task may end or start between our requests, so the message may be sent both as a signal and in a
        # new run's input. Its id makes it count once.
        say = await self._message(task_store, content, by, id=message_id or secrets.token_hex(8))
        while True:
            if await self._is_under_way(task):
                if agent or limits != Limits():
                    raise OutlastError(
                        "still_running", f"Task {task} has not ended, so its limits and agent stand"
                    )
                has_content = message or media or (content and content.merge)
                if await self._unpause(task_store, say if has_content else None, by):
                    return None
            else:
                await self._refuse_if_parent_waits(task_store)
                with suppress(WorkflowAlreadyStartedError):
                    return await self._start_again(task_store, say, agent, limits, project, by)

    async def _refuse_if_parent_waits(self, task_store: TaskStore) -> None:
        """Refuse to resume a child whose parent is still running and has not merged it yet.

        The parent has noted where the child ended, and would merge nothing that comes later.
        """
        request = await asyncio.to_thread(task_store.request)
        if not (request and request.parent):
            return
        parent = await asyncio.to_thread(TaskStore(self.store, request.parent).latest)
        if parent and is_unmerged(parent, request.task) and rpc.is_open(await self._describe(request.parent)):
            raise OutlastError(
                "lead_waits",
                f"Task {request.task} works for {request.parent}, which would not get any more of its work. "
                f"Send the message to {request.parent}, or fork this task",
            )

    async def _is_under_way(self, task: str) -> bool:
        """Whether the task is open. If it is about to end, wait until it has."""
        for _ in range(round(ENDING_TIMEOUT_S / ENDING_POLL_S)):
            description = await self._describe(task)
            if not (description and rpc.is_open(description)):
                return False
            cancelled = description.raw_description.workflow_extended_info.cancel_requested
            if not (cancelled or (await rpc.published_status(description)).ended):
                return True
            if not {PROTOCOL_MEMO, STATUS_MEMO} & set(description.raw_info.memo.fields):
                await self._terminate_unbegun(description)
            await asyncio.sleep(ENDING_POLL_S)
        raise Outage("still_ending", f"Task {task} is still ending, which needs a worker; try again then")

    async def _terminate_unbegun(self, run: temporalio.WorkflowExecutionDescription) -> None:
        """A cancelled run that no worker has seen has nothing to clean up, so it needs no worker to end."""
        handle = (await self.temporal()).get_workflow_handle(run.id, run_id=run.run_id)
        with suppress(temporalio.RPCError):
            await handle.terminate(reason="Cancelled before it began", rpc_timeout=rpc.RPC_TIMEOUT)

    async def _unpause(self, task_store: TaskStore, say: Say | None, by: By) -> bool:
        """Send the message, if any, and the signal `resume`.

        Returns False if the task has ended meanwhile.
        """
        try:
            if say:
                await self._say(task_store, say, by)
            await self._pause_or_resume(task_store.task, "resume", by)
        except OutlastError as error:
            if error.kind != TASK_ENDED:
                raise
            return False
        return True

    async def _start_again(
        self,
        task_store: TaskStore,
        say: Say | None,
        agent: str | None,
        limits: Limits,
        project: str | None,
        by: By,
    ) -> None:
        ended = await self._describe(task_store.task)
        request = await asyncio.to_thread(task_store.request) or await self._first_request(task_store, ended)
        await asyncio.to_thread(task_store.uses.add, Use(kind="start"))
        log = ActionLog(task_store)
        await asyncio.to_thread(log.add, "resume", actor(by))
        if say:
            await asyncio.to_thread(log.add, "message", actor(by), f"say/{say.id}")
        if ended:
            await signals.store_signals(await self.temporal(), task_store, ended.run_id)
        project = project or await self._project_of(task_store)
        run_id = await self._start_workflow(
            request, project, again=True, like=ended, say=say, agent=agent, limits=limits
        )
        if say:
            await self._store_at_once(task_store, run_id)

    async def _first_request(
        self, task_store: TaskStore, ended: temporalio.WorkflowExecutionDescription | None
    ) -> Request:
        """Only history has the request of a task that a service started, until a worker has begun it."""
        await asyncio.to_thread(task_store.uses.refuse_if_collected)
        if not ended:
            raise stored.unknown_task(task_store.task)
        client = await self.temporal()
        given = await history.input_of(client, await history.events(client, ended.id, ended.run_id))
        if (await rpc.published_status(ended)).agent or (given and given.stored):
            raise stored.wrong_store(task_store)
        if not given:
            raise OutlastError(BAD_INPUT, f"Task {ended.id} was started with bad input; start it again")
        return await asyncio.to_thread(
            lambda: task_store.add_request(
                request_from_input(task_store, self.snapshots, given, ended.task_queue)
            )
        )
