"""Copies the signals `say` and `event` from a run's history to the store, in order and each once.

History already has the signals, so they never travel through an activity's input, whatever their size. Anyone
may do the copying: the workflow's activity, the sender, or whoever resumes a terminated run.
"""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import ValidationError
from pydantic_core import to_json
from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError

from outlast.core.contracts import STATUS_MEMO, Decision, Question, Say, SentEvent, Status
from outlast.core.faults import fault_point
from outlast.core.text import well_formed
from outlast.storage.checkpoints.actions import ActionLog, Actor, kind_of
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.records import MessageId, StoredMessage
from outlast.storage.checkpoints.task_store import TaskStore, numbered
from outlast.temporal import history, rpc

WITH_A_CHILD = 0
"""Recorded in place of a message's number if it answered a child's question and is stored with that child."""
MAX_EARLIER_RUNS = 4

_MAY_HAVE_UNSTORED = set(WorkflowExecutionStatus) - {
    WorkflowExecutionStatus.COMPLETED,
    WorkflowExecutionStatus.CONTINUED_AS_NEW,
}


class _Signal(NamedTuple):
    name: str
    payloads: Sequence[Payload]
    identity: str
    status: Payload | None
    """The task's status memo at the time when Temporal took the signal."""


async def store_signals(client: Client, task_store: TaskStore, run_id: str) -> None:
    """Store the run's signals. The message in the run's input goes first, since it may not be stored yet."""
    events = await history.events(client, task_store.task, run_id)
    if history.is_from_first_release(events):
        return  # The first release numbered and stored its messages by itself.
    run = events[0].workflow_execution_started_event_attributes.original_execution_run_id
    given = await history.input_of(client, events)
    if given and given.say and not await asyncio.to_thread(task_store.upgrade, run):
        await asyncio.to_thread(store_first_message, task_store, given.say, run)

    signals = _signals(events)
    if signals and (status := signals[-1].status) and await history.decode(client, [status]) is None:
        # This client lacks the task's payload codec. Going on would skip every message as malformed.
        raise rpc.undecodable(task_store.task, "its status is in an unknown encoding")
    done = await asyncio.to_thread(task_store.highest, f"signals/{run}") or 0
    for position, signal in enumerate(signals[done:], done + 1):
        body, default_id = await history.decode(client, signal.payloads), f"{run}:{position}"
        with suppress(ValidationError):  # The workflow has already logged a malformed signal.
            if signal.name == "event":
                await asyncio.to_thread(_store_event, task_store, SentEvent.model_validate(body), default_id)
                continue
            shown = await history.decode(client, [signal.status]) if signal.status else None
            question = Status.model_validate(shown).question if shown else None
            say = Say.model_validate(body)
            # If `Client` sent the message, it has recorded the sender under this id, and that record wins.
            by, id = Actor.claimed(say.by or signal.identity), f"say/{say.id or default_id}"
            await asyncio.to_thread(ActionLog(task_store).add, kind_of(say, question), by, id)
            await asyncio.to_thread(_store_say, task_store, say, default_id, question)
        fault_point("message.stored")
    if len(signals) > done:
        await asyncio.to_thread(note_stored, task_store, run, len(signals))


async def store_from_earlier_runs(client: Client, task_store: TaskStore, own_run_id: str) -> None:
    """Store the signals of the id's earlier runs, which may have been terminated before they could."""
    if await asyncio.to_thread(task_store.request):
        # The query includes open runs, because Temporal's list lags and may show a closed run as running.
        query = f"WorkflowId={json.dumps(task_store.task, ensure_ascii=False)}"
        with suppress(RPCError):  # Temporal's visibility store may be unavailable.
            runs = [run async for run in client.list_workflows(query, limit=MAX_EARLIER_RUNS + 1)]
            for run in sorted(runs, key=lambda run: run.start_time):
                if run.run_id != own_run_id and run.status in _MAY_HAVE_UNSTORED:
                    await store_signals(client, task_store, run.run_id)


def store_first_message(task_store: TaskStore, say: Say, run: str) -> None:
    """Store the message that a run was resumed or forked with."""
    MessageLog(task_store).append(stored_message(task_store, say, f"{run}:0").but(interrupts=True))


def note_stored(task_store: TaskStore, run: str, signals: int) -> None:
    task_store.add(numbered(f"signals/{run}", signals), MessageId(number=signals))


def stored_message(task_store: TaskStore, say: Say, default_id: str | None) -> StoredMessage:
    content = (task_store.text(say.stored) if say.stored else None) or StoredMessage(
        text=well_formed(say.text)
    )
    return content.but(by=say.by, id=say.id or default_id, reply_to=say.reply_to, interrupts=say.interrupt)


async def decision_time(client: Client, task: str, run_id: str, decision: Decision) -> datetime | None:
    async for event, sent in history.decisions(client, await history.events(client, task, run_id)):
        if sent == decision:
            return event.event_time.ToDatetime(UTC)
    return None


def _signals(events: Sequence[HistoryEvent]) -> list[_Signal]:
    shown = [(0, events[0].workflow_execution_started_event_attributes.memo.fields.get(STATUS_MEMO))]
    signals = []
    for event in events:
        at = event.event_time.ToNanoseconds()
        upserted = event.workflow_properties_modified_event_attributes.upserted_memo.fields
        if status := upserted.get(STATUS_MEMO):
            shown.append((at, status))
        signal = history.signal_of(event)
        if signal.signal_name in ("say", "event"):
            # Match by time, since history lists a signal that came during a workflow task after that task.
            status = next(status for since, status in reversed(shown) if since <= at)
            signals.append(_Signal(signal.signal_name, signal.input.payloads, signal.identity, status))
    return signals


def _store_say(task_store: TaskStore, say: Say, default_id: str, question: Question | None) -> None:
    message, log = stored_message(task_store, say, default_id), MessageLog(task_store)
    if not question or say.interrupt or say.reply_to not in (None, question.id):
        log.append(message)
    elif question.task == task_store.task:
        log.append(message.but(reply_to=question.id))
    elif log.number_of(say.id or default_id) is None:
        child_log = MessageLog(TaskStore(task_store.store, question.task))
        first = next((each for _, each in child_log.after(0) if each.reply_to == question.id), message)
        if first.id == message.id:
            child_log.append(message.but(reply_to=question.id))
            log.claim(say.id or default_id, WITH_A_CHILD)
        else:
            # The status was out of date. The child already has its answer, so the parent gets this message.
            log.append(message)


def _store_event(task_store: TaskStore, event: SentEvent, default_id: str) -> None:
    MessageLog(task_store, event.name).append(stored_event(event, default_id))


def stored_event(event: SentEvent, default_id: str) -> StoredMessage:
    return StoredMessage(text=to_json(event.data).decode(), id=event.id or default_id)
