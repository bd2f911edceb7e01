"""Following a task from any machine: its steps and live output from the store, its status from Temporal."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from temporalio.client import Client as Temporal
from temporalio.client import WorkflowExecutionDescription
from temporalio.service import RPCError

from outlast.client import stored
from outlast.client.types import Output, StatusChange, Update
from outlast.core.contracts import Status
from outlast.core.errors import Outage
from outlast.storage.checkpoints.records import Live
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshots
from outlast.temporal import rpc

STATUS_EVERY_S = 0.5
LONGEST_WAIT_S = 300
_PAGE = 64


async def watch(
    task_store: TaskStore,
    snapshots: Snapshots,
    status_of: Callable[[], Awaitable[Status]],
    temporal: Callable[[], Awaitable[Temporal]],
    step: int,
) -> AsyncIterator[Update]:
    """Every step from `step` on, once and in order. The last update is the status of the ended task."""
    poll_s = 0.25 if task_store.store.url.startswith("s3://") else 0.05
    status, checked = await status_of(), time.monotonic()
    shown: Status | None = None
    live: Live | None = None
    entry_of = stored.EntryMaker(task_store, snapshots)
    while True:
        with suppress(Outage):  # A task survives an outage, so its watcher does too.
            waiting: WorkflowExecutionDescription | None = None
            if time.monotonic() - checked >= STATUS_EVERY_S:
                # Note the history's length before reading the status, so that no change between is missed.
                if status.state != "running":
                    waiting = await rpc.describe(await temporal(), task_store.task)
                status, checked = await status_of(), time.monotonic()
            # A status is shown after the steps that led to it. The status's own step is read apart from the
            # earlier ones, because a task that has not begun reports step 0 and has no checkpoint yet.
            while step < status.step:
                checkpoints = task_store.between(step, min(step + _PAGE, status.step))
                page = await asyncio.to_thread(list, map(entry_of, checkpoints))
                for entry in page:
                    yield entry
                    step = entry.step + 1
            newest = await asyncio.to_thread(task_store.checkpoint, step)
            if newest:
                yield await asyncio.to_thread(entry_of, newest)
                step += 1
            if shown is None or _gist(status) != _gist(shown):
                shown = status
                yield StatusChange(status=status)
            if status.ended:
                return
            if newest:
                will_ask = any(call.gated for call in newest.state.pending)
                if will_ask or newest.state.next in ("done", "failed", "input"):
                    # The status is about to change, so read it again sooner than usual.
                    checked = min(checked, time.monotonic() - STATUS_EVERY_S + 2 * poll_s)
                continue
            if (
                status.state == "running"
                and (latest := await asyncio.to_thread(task_store.live))
                and latest.step == step
            ):
                if output := _news(latest, live):
                    yield output
                live = latest
            if waiting and status.state != "running":
                await _next_event(await temporal(), waiting)
        await asyncio.sleep(poll_s)


async def _next_event(temporal: Temporal, since: WorkflowExecutionDescription) -> None:
    """Wait for the workflow's next event.

    A waiting task changes only then, so the store need not be polled.
    """
    handle = temporal.get_workflow_handle(since.id, run_id=since.run_id)
    with suppress(TimeoutError, RPCError):
        async with asyncio.timeout(LONGEST_WAIT_S):
            async for event in handle.fetch_history_events(wait_new_event=True):
                if event.event_id > since.history_length:
                    return


def _gist(status: Status) -> object:
    return status.model_dump(exclude={"step", "usage", "doing"})


def _news(latest: Live, before: Live | None) -> Output | None:
    if before is None or before.step != latest.step:
        return Output(step=latest.step, text=latest.text, restart=True)
    seen = before.offset + len(before.text) - latest.offset
    if before.attempt != latest.attempt or seen < 0:
        return Output(step=latest.step, text=latest.text, restart=True)
    return Output(step=latest.step, text=latest.text[seen:]) if seen < len(latest.text) else None
