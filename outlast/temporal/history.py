"""Reading a run's history, which needs no worker."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from pydantic import ValidationError
from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.history.v1 import WorkflowExecutionSignaledEventAttributes as Signal
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client

from outlast.core.contracts import Decision, TaskInput, as_received
from outlast.temporal import rpc


async def events(client: Client, task: str, run_id: str) -> Sequence[HistoryEvent]:
    with rpc.explained(client):
        handle = client.get_workflow_handle(task, run_id=run_id)
        return (await handle.fetch_history(rpc_timeout=rpc.RPC_TIMEOUT)).events


async def first_event(client: Client, task: str, run_id: str) -> HistoryEvent:
    with rpc.explained(client):
        handle = client.get_workflow_handle(task, run_id=run_id)
        return await anext(handle.fetch_history_events(page_size=1, rpc_timeout=rpc.RPC_TIMEOUT))


async def last_events(client: Client, task: str, run_id: str, count: int) -> list[HistoryEvent]:
    """About `count` events from the end of the history, oldest first."""
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace,
        execution=WorkflowExecution(workflow_id=task, run_id=run_id),
        maximum_page_size=count,
    )
    with rpc.explained(client):
        response = await client.workflow_service.get_workflow_execution_history_reverse(
            request, retry=True, timeout=rpc.RPC_TIMEOUT
        )
    return sorted(response.history.events, key=lambda event: event.event_id)


def signal_of(event: HistoryEvent) -> Signal:
    """Its `signal_name` is empty if the event is no signal."""
    return event.workflow_execution_signaled_event_attributes


async def decode(client: Client, payloads: Sequence[Payload]) -> Any:
    """The first of the arguments, as the workflow reads it. None if it cannot be read."""
    try:
        return as_received((await client.data_converter.decode(payloads[:1]))[0])
    except (LookupError, RuntimeError, ValueError):
        return None


async def input_of(client: Client, events: Sequence[HistoryEvent]) -> TaskInput | None:
    """None if the run's input is malformed, or if the run continues another."""
    body = await decode(client, events[0].workflow_execution_started_event_attributes.input.payloads)
    try:
        return TaskInput.model_validate(body)
    except ValidationError:
        return None


async def decisions(
    client: Client, events: Sequence[HistoryEvent]
) -> AsyncIterator[tuple[HistoryEvent, Decision]]:
    """The `decide` signals among the events, without the malformed ones, which the workflow ignores too."""
    for event in events:
        if signal_of(event).signal_name == "decide":
            try:
                decision = Decision.model_validate(await decode(client, signal_of(event).input.payloads))
            except ValidationError:
                continue
            yield event, decision


def is_from_first_release(events: Sequence[HistoryEvent]) -> bool:
    """Every release after 0.1.0 records a marker in a run's first workflow task."""
    for event, following in zip(events, [*events[1:], HistoryEvent()], strict=True):
        if event.HasField("workflow_task_completed_event_attributes"):
            return not following.HasField("marker_recorded_event_attributes")
    return False
