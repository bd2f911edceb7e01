"""Moves the runs that release 0.1.0 began to new runs, which go on from their checkpoints.

The run is reset to its start. That keeps its id, input and parent, and Temporal sends its signals again.
What only the old history knew (approvals, decisions, messages not yet stored) is put in the store first.

This module is frozen. It stays only so that tasks which 0.1.0 left in flight can go on, and is not to grow.
Later releases keep their workflows' commands compatible instead, with `workflow.patched`.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import ResetReapplyExcludeType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.service import RPCError

from outlast.core.contracts import TASK_WORKFLOW, Approval, Decided, Decision, Say
from outlast.core.error_kinds import WRONG_STORE
from outlast.core.errors import Error, OutlastError
from outlast.core.protocol import PROTOCOL_MEMO
from outlast.engine import signals
from outlast.storage.checkpoints.records import Upgrade
from outlast.storage.checkpoints.task_store import TaskStore, numbered
from outlast.storage.checkpoints.views import call_key
from outlast.storage.stores.base import Store
from outlast.temporal import history, rpc, workers
from outlast.temporal.identity import Identity

logger = logging.getLogger(__name__)

HEAD_START_S = 3
RETRY_S = 10
LISTED_WITHIN_S = 60
"""Temporal's listing lags, so a second pass finds what the old workers began just before they stopped."""
RUNS_AT_ONCE = 8
REASON = "Moved to a newer release of Outlast"


async def refuse_first_release(client: Client, task_queue: str, home: Path) -> None:
    """A worker of release 0.1.0 does not pass on what it cannot run, so none may share the queue."""
    if None not in await workers.pollers(client, task_queue, home):
        return
    # Temporal goes on listing dead workers. A live one refuses this workflow, and names those that it has.
    with rpc.explained(client):
        probe = await workers.start_question(client, task_queue)
        async for event in probe.fetch_history_events(wait_new_event=True):
            failed = event.workflow_task_failed_event_attributes
            if TASK_WORKFLOW in failed.failure.message and not Identity.parse(failed.identity):
                raise OutlastError(
                    "older_worker",
                    f"Worker {failed.identity} of release 0.1.0 serves the task queue {task_queue!r}; "
                    "stop it first. Its tasks then go on under this one",
                )
            if failed.identity:
                return


@asynccontextmanager
async def upgrading(client: Client, store: Store, task_queue: str) -> AsyncIterator[None]:
    """Moves the queue's runs, most often before the worker polls and fails their workflow tasks."""

    async def again() -> None:
        await first
        await asyncio.sleep(LISTED_WITHIN_S)
        await _upgrade_runs(client, store, task_queue)

    first = asyncio.create_task(_upgrade_runs(client, store, task_queue))
    second = asyncio.create_task(again())
    try:
        await asyncio.wait([first], timeout=HEAD_START_S)
        yield
    finally:
        first.cancel()
        second.cancel()


async def _upgrade_runs(client: Client, store: Store, task_queue: str) -> None:
    """Until a pass over the queue's open tasks has left none behind. Several workers may do it at once."""
    while not await _upgrade_all(client, store, task_queue):
        await asyncio.sleep(RETRY_S)


async def _upgrade_all(client: Client, store: Store, task_queue: str) -> bool:
    turns = asyncio.Semaphore(RUNS_AT_ONCE)

    async def is_moved(task: str) -> bool:
        try:
            async with turns:
                await upgrade(client, TaskStore(store, task))
        except Exception as error:  # One task must not hold up the others.
            unexpected = not isinstance(error, Error)
            logger.warning(
                "Task %r cannot be moved to this release yet: %s", task, error, exc_info=unexpected
            )
            return False
        return True

    queue = json.dumps(task_queue, ensure_ascii=False)
    runs = client.list_workflows(
        f"WorkflowType='{TASK_WORKFLOW}' AND ExecutionStatus='Running' AND TaskQueue={queue}"
    )
    try:
        tasks = [run.id async for run in runs if PROTOCOL_MEMO not in run.raw_info.memo.fields]
    except RPCError as error:
        logger.warning("Tasks of an older release could not be looked for: %s", error.message)
        return False
    return all(await asyncio.gather(*map(is_moved, tasks)))


async def upgrade(client: Client, task_store: TaskStore) -> None:
    described = await rpc.describe(client, task_store.task)
    if not (described and rpc.is_open(described)):
        return
    events = await history.events(client, task_store.task, described.run_id)
    if not history.is_from_first_release(events):
        return
    old = await _read(client, events)
    # A reset forgets a request to cancel. The task takes no step before that has been made again.
    is_cancelled = described.raw_description.workflow_extended_info.cancel_requested
    old.paused |= is_cancelled
    if old.messages_before is not None:  # Or else it has not begun, and its input says all.
        run = events[0].workflow_execution_started_event_attributes.original_execution_run_id
        await asyncio.to_thread(_store, task_store, run, old)

    first_task = next(event for event in events if event.HasField("workflow_task_completed_event_attributes"))
    request = ResetWorkflowExecutionRequest(
        namespace=client.namespace,
        workflow_execution=WorkflowExecution(workflow_id=task_store.task, run_id=described.run_id),
        reason=REASON,
        workflow_task_finish_event_id=first_task.event_id,
        request_id=described.run_id,  # So that a second worker's request changes nothing.
        reset_reapply_exclude_types=[ResetReapplyExcludeType.RESET_REAPPLY_EXCLUDE_TYPE_UPDATE],
    )
    with rpc.explained(client):
        await client.workflow_service.reset_workflow_execution(request, retry=True)
        if is_cancelled:
            await client.get_workflow_handle(task_store.task).cancel()
    for child in described.raw_description.pending_children:
        if child.workflow_type_name == "AgentHandoff":
            with suppress(RPCError):
                await client.get_workflow_handle(child.workflow_id).terminate(reason=REASON)
    logger.info("Moved task %r to this release", task_store.task)


@dataclass
class _OldRun:
    messages_before: int | None = None
    messages: list[Say] = field(default_factory=list)
    signals: int = 0
    approvals: dict[str, Approval] = field(default_factory=dict)
    decisions: dict[str, Decided] = field(default_factory=dict)
    edited: set[str] = field(default_factory=set)
    paused: bool = False

    def note_asked(self, approvals: Sequence[Any]) -> None:
        for approval in map(Approval.model_validate, approvals):
            self.approvals.setdefault(approval.call, approval)

    def note_decision(self, decision: Decision, event: HistoryEvent) -> None:
        """An edit has to be checked, so it and all after it are left to the signals that are sent again."""
        approval = next((each for each in self.approvals.values() if each.id == decision.approval), None)
        sent_at = event.event_time.ToDatetime(UTC)
        if decision.approved and decision.arguments is not None:
            self.edited.add(decision.approval)
        elif approval and approval.id not in self.edited and (approval.expires_at or sent_at) >= sent_at:
            decided = Decided(**decision.model_dump(exclude={"id", "arguments"}), at=sent_at)
            self.decisions.setdefault(approval.id, decided)


async def _read(client: Client, events: Sequence[HistoryEvent]) -> _OldRun:
    old, inputs = _OldRun(), events[0].workflow_execution_started_event_attributes.input.payloads
    if carried := await history.decode(client, inputs[1:]):
        mail = carried["mail"]
        old.messages_before, old.paused = mail.get("said", 0), mail.get("paused", False)
        old.decisions = {key: Decided.model_validate(each) for key, each in mail.get("decisions", {}).items()}
        old.note_asked(carried["progress"].get("asked", []))
    else:
        with suppress(ValidationError, AttributeError):
            old.messages.append(Say.model_validate((await history.decode(client, inputs)).get("say")))

    for event in events:
        signal = event.workflow_execution_signaled_event_attributes
        payloads = (
            signal.input.payloads
            or event.activity_task_completed_event_attributes.result.payloads
            or event.workflow_execution_update_completed_event_attributes.outcome.success.payloads
        )
        old.signals += signal.signal_name in ("say", "event")
        if not isinstance(body := await history.decode(client, payloads), dict):
            continue
        with suppress(ValidationError):
            if signal.signal_name == "say":
                old.messages.append(Say.model_validate(body))
            elif signal.signal_name == "decide":
                old.note_decision(Decision.model_validate(body), event)
            elif signal.signal_name == "handoff_progress":
                old.note_asked(body.get("asked", []))
            elif event.HasField("workflow_execution_update_completed_event_attributes"):
                old.decisions[body["approval"]] = Decided.model_validate(body)
            elif not signal.signal_name:
                old.note_asked(body.get("asks", []))
                old.messages_before = body.get("said", old.messages_before)
    return old


def _store(task_store: TaskStore, run: str, old: _OldRun) -> None:
    """Messages get the numbers that the older release gave them, so those that it stored stay as they are."""
    if task_store.request() is None:
        raise OutlastError(WRONG_STORE, f"It is not in this worker's store, {task_store.store.url}")
    for number, say in enumerate(old.messages, (old.messages_before or 0) + 1):
        task_store.add(numbered("said", number), signals.stored_message(task_store, say, None))
    signals.note_stored(task_store, run, old.signals)
    latest = task_store.latest()
    pending = {call_key(latest.state, call) for call in latest.state.pending} if latest else set()
    approvals = tuple(approval for call, approval in old.approvals.items() if call in pending)
    decisions = tuple(old.decisions.values())
    task_store.add_upgrade(run, Upgrade(approvals=approvals, decisions=decisions, paused=old.paused))
