"""What a task has been told and has yet to act on, from its history and its store. It needs no worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from pydantic import ValidationError
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.history.v1 import WorkflowExecutionSignaledEventAttributes as Signal
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client, WorkflowExecutionDescription

from outlast.client import stored
from outlast.client.types import PendingAction
from outlast.core.contracts import STATUS_MEMO, Decision, Question
from outlast.core.text import clip
from outlast.engine import signals
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.temporal import rpc

RECENT_EVENTS = 100
"""What is pending takes effect when the step under way ends, and a step adds only a few events."""
MAX_TEXT = 2000


async def of_open(
    client: Client, task_store: TaskStore, description: WorkflowExecutionDescription
) -> list[PendingAction]:
    status, events = await rpc.published_status(description), await _recent_events(client, description)
    actions = [] if STATUS_MEMO in description.raw_info.memo.fields else [PendingAction(action="start")]
    actions += await asyncio.to_thread(unread_messages, task_store, status.question)
    actions += [action async for action in _unseen_decisions(client, events)]
    holds = [name for event in events if (name := _signal(event).signal_name) in ("pause", "resume")]
    if holds and (holds[-1] == "pause") != (status.state == "paused"):
        actions.append(PendingAction(action="pause" if holds[-1] == "pause" else "resume"))
    if description.raw_description.workflow_extended_info.cancel_requested:
        actions.append(PendingAction(action="cancel"))
    return actions


async def _recent_events(client: Client, description: WorkflowExecutionDescription) -> list[HistoryEvent]:
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace,
        execution=WorkflowExecution(workflow_id=description.id, run_id=description.run_id),
        maximum_page_size=RECENT_EVENTS,
    )
    with rpc.explained():
        response = await client.workflow_service.get_workflow_execution_history_reverse(
            request, retry=True, timeout=rpc.RPC_TIMEOUT
        )
    return sorted(response.history.events, key=lambda event: event.event_id)


def _signal(event: HistoryEvent) -> Signal:
    return event.workflow_execution_signaled_event_attributes


async def _unseen_decisions(client: Client, events: list[HistoryEvent]) -> AsyncIterator[PendingAction]:
    """Those that came after a worker last ran the workflow."""
    seen = max(
        (event.workflow_task_completed_event_attributes.started_event_id for event in events), default=0
    )
    for signal in (_signal(event) for event in events if event.event_id > seen):
        if signal.signal_name == "decide":
            with suppress(ValidationError):  # The workflow will drop it too.
                sent = Decision.model_validate(await signals.decode(client, signal.input.payloads))
                verdict = "approve" if sent.approved else "reject"
                yield PendingAction(
                    action="decide", id=sent.id, by=sent.by, text=verdict, answers=sent.approval
                )


def unread_messages(task_store: TaskStore, question: Question | None = None) -> list[PendingAction]:
    """Empty text takes effect only as the answer to the open question."""
    return [
        PendingAction(
            action="say", id=said.id, by=said.by, text=clip(said.text, MAX_TEXT), answers=said.reply_to
        )
        for said in stored.unread_messages(task_store)
        if said.text.strip() or (question and said.reply_to == question.id)
    ]
