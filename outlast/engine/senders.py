"""Records who started or cancelled a task straight through Temporal. `Client` records its own requests.

The name is not verified. It is the workflow that sent the request, or the Temporal client's identity.
"""

import asyncio

from temporalio.client import Client

from outlast.storage.checkpoints.actions import FIRST, ActionLog, Actor
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.temporal import history

RECENT_EVENTS = 100
"""How far back the request to cancel is looked for. A task ends within a few events of it."""


async def record_start(client: Client, task_store: TaskStore, run_id: str, *, is_first: bool) -> None:
    event = await history.first_event(client, task_store.task, run_id)
    started, log = event.workflow_execution_started_event_attributes, ActionLog(task_store)
    by = _actor(started.parent_workflow_execution.workflow_id, started.identity)
    await asyncio.to_thread(log.add, "start" if is_first else "resume", by, FIRST if is_first else run_id)


async def record_cancel(client: Client, task_store: TaskStore, run_id: str) -> None:
    for event in await history.last_events(client, task_store.task, run_id, RECENT_EVENTS):
        if event.HasField("workflow_execution_cancel_requested_event_attributes"):
            request = event.workflow_execution_cancel_requested_event_attributes
            by = _actor(request.external_workflow_execution.workflow_id, request.identity)
            await asyncio.to_thread(ActionLog(task_store).add, "cancel", by, f"cancel/{run_id}")


def _actor(workflow_id: str, identity: str) -> Actor:
    return Actor.claimed(f"workflow {workflow_id}" if workflow_id else identity)
