"""What a task has been told and has yet to act on, from its history and its store. It needs no worker."""

import asyncio
from collections.abc import AsyncIterator

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecutionDescription

from outlast.client import stored
from outlast.client.types import PendingAction
from outlast.core.contracts import STATUS_MEMO, Question
from outlast.core.text import clip
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.temporal import history, rpc

RECENT_EVENTS = 100
"""How far back history is read. A pending action takes effect within one step, which adds few events."""
MAX_TEXT = 2000


async def of_open(
    client: Client, task_store: TaskStore, description: WorkflowExecutionDescription
) -> list[PendingAction]:
    status = await rpc.published_status(description)
    events = await history.last_events(client, description.id, description.run_id, RECENT_EVENTS)
    actions = [] if STATUS_MEMO in description.raw_info.memo.fields else [PendingAction(action="start")]
    actions += await asyncio.to_thread(unread_messages, task_store, status.question)
    actions += [action async for action in _unseen_decisions(client, events)]
    signals = (history.signal_of(event).signal_name for event in events)
    pauses = [name for name in signals if name in ("pause", "resume")]
    if pauses and (pauses[-1] == "pause") != (status.state == "paused"):
        actions.append(PendingAction(action="pause" if pauses[-1] == "pause" else "resume"))
    if description.raw_description.workflow_extended_info.cancel_requested:
        actions.append(PendingAction(action="cancel"))
    return actions


async def _unseen_decisions(client: Client, events: list[HistoryEvent]) -> AsyncIterator[PendingAction]:
    """The decisions that came after a worker last ran the workflow."""
    seen = max(
        (event.workflow_task_completed_event_attributes.started_event_id for event in events), default=0
    )
    async for _, sent in history.decisions(client, [event for event in events if event.event_id > seen]):
        verdict = "approve" if sent.approved else "reject"
        yield PendingAction(action="decide", id=sent.id, by=sent.by, text=verdict, answers=sent.approval)


def unread_messages(task_store: TaskStore, question: Question | None = None) -> list[PendingAction]:
    """The messages that the agent has yet to read.

    An empty one counts only if it answers the open question.
    """
    return [
        PendingAction(
            action="say", id=said.id, by=said.by, text=clip(said.text, MAX_TEXT), answers=said.reply_to
        )
        for said in stored.unread_messages(task_store)
        if said.text.strip() or (question and said.reply_to == question.id)
    ]
