"""Sub-agents and attempts. Each is a task of its own, which runs as a child workflow."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.common import Priority
from temporalio.exceptions import ChildWorkflowError, FailureError, WorkflowAlreadyStartedError

from outlast.core.contracts import (
    PARENT_MEMO,
    STATUS_MEMO,
    TASK_WORKFLOW,
    TITLE_MEMO,
    Child,
    State,
    Status,
    TaskInput,
)
from outlast.core.markdown import one_line
from outlast.core.protocol import (
    BACKGROUND_PRIORITY,
    ROOT_MEMO,
    WORKFLOW_TASK_TIMEOUT,
    ChildReport,
    ChildStart,
    Inbox,
    RunState,
    Wait,
    fairness_key,
)
from outlast.workflows.dispatch import cancel_and_wait, uninterrupted
from outlast.workflows.failures import outcome_of
from outlast.workflows.updates import CHILD_REPORT_SIGNAL, INBOX_SIGNAL, Updates

MAX_RUNNING = 8
MAX_SHOWN = 100
LONGEST_PAUSE_S = 600
MAX_REPORTED_APPROVALS = 32
MAX_REPORTED_WAITS = 5


class Children:
    def __init__(self, state: RunState, inbox: Inbox, changed: Callable[[], None]) -> None:
        self._state, self._inbox, self._changed = state, inbox, changed
        self._runs: list[asyncio.Task[None]] = []
        self._places = asyncio.Semaphore(MAX_RUNNING)

    @property
    def running(self) -> bool:
        return not all(run.done() for run in self._runs)

    def start_wanted(self) -> None:
        """Start the children that the last step asked for. That step runs again when all have ended."""
        state, wait = self._state, self._state.last.wait
        if not (wait and wait.children):
            return
        state.last.wait = None
        wanted = {start.child.id: ChildReport(child=start.child) for start in wait.children}
        state.children = dict(list((state.children | wanted).items())[-MAX_SHOWN:])
        # Children that are restarted with higher limits stay in the batch that first started them.
        state.batch = state.batch if wanted.keys() <= set(state.batch) else list(wanted)
        self._runs = [asyncio.create_task(self._run(start, wait)) for start in wait.children]

    async def cancel(self) -> None:
        await cancel_and_wait(self._runs)

    async def _run(self, start: ChildStart, wait: Wait) -> None:
        ended: State = "completed"
        failure = step = None
        try:
            async with self._places:
                step = await self._see_through(start)
        except (ChildWorkflowError, asyncio.CancelledError) as error:
            ended, failure = outcome_of(error)
        child = start.child.model_copy(update={"state": ended, "error": failure, "step": step})
        self._state.children = self._state.children | {child.id: ChildReport(child=child)}
        self._changed()
        if wait.first_wins and ended == "completed":
            for run in self._runs:
                if run is not asyncio.current_task():
                    run.cancel()

    async def _see_through(self, start: ChildStart) -> int:
        """Returns the step at which the child completed."""
        await workflow.wait_condition(lambda: not self._inbox.paused)
        handle = await self._start(start)
        updates = Updates(handle.id, INBOX_SIGNAL, lambda: self._inbox_of(handle.id), already_sent=Inbox())
        try:
            status = await handle
        except (ChildWorkflowError, asyncio.CancelledError):
            await updates.stop()
            raise
        await updates.stop()
        return Status.model_validate(status).step

    async def _start(self, start: ChildStart) -> workflow.ChildWorkflowHandle[Any, Any]:
        state, child, root = self._state, start.child, self._state.root or self._state.task
        given = TaskInput(prompt=child.title, stored=True, limits=start.limits)
        memo = {key: value for key, value in workflow.memo().items() if key != STATUS_MEMO}
        pause_s = 1.0
        while True:
            with suppress(WorkflowAlreadyStartedError):
                starting = workflow.start_child_workflow(
                    TASK_WORKFLOW,
                    given.model_dump(mode="json", exclude_defaults=True),
                    id=child.id,
                    # Temporal's default would terminate the child, which skips the removal of its sandbox.
                    parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
                    task_timeout=WORKFLOW_TASK_TIMEOUT,
                    memo=memo | {TITLE_MEMO: child.title, PARENT_MEMO: state.task, ROOT_MEMO: root},
                    search_attributes=workflow.info().typed_search_attributes,
                    static_summary=one_line(f"{child.agent}: {child.title}"),
                    priority=Priority(BACKGROUND_PRIORITY, fairness_key=fairness_key(root)),
                )
                return await started(starting)
            # A run with the child's id is still open. If a person has resumed the child, it may stay open for
            # long, so the pauses grow to keep this history short.
            await workflow.sleep(pause_s, summary="the child's earlier run has yet to end")
            pause_s = min(LONGEST_PAUSE_S, pause_s * 1.5)

    def _inbox_of(self, child: str) -> Inbox:
        inbox, report = self._inbox, self._state.children[child]
        decided = [approval.id for approval in report.approvals if approval.id in inbox.decisions]
        may_want_an_event = report.child.kind == "attempt" and report.child.state == "waiting"
        return Inbox(
            # A change in this count makes a child look for its answer, and an attempt for its parent's
            # events.
            stored=inbox.stored if report.question or may_want_an_event else 0,
            decisions={approval: inbox.decisions[approval] for approval in decided},
            paused=inbox.paused,
        )


async def started(
    starting: Awaitable[workflow.ChildWorkflowHandle[Any, Any]],
) -> workflow.ChildWorkflowHandle[Any, Any]:
    """Wait for a child to start.

    Temporal drops a cancel that comes earlier, so it is sent after the start.
    """
    start = asyncio.ensure_future(starting)
    try:
        return await asyncio.shield(start)
    except asyncio.CancelledError:
        with suppress(FailureError):
            await cancel_and_wait([await uninterrupted(start)])
        raise


class Reports:
    """Runs in a child task, and tells the parent the child's state and what it needs from a person.

    Each report lengthens the parent's history, and a parent cannot continue as new while it has children. So
    a child that keeps waiting for times or events stops reporting each wait.
    """

    def __init__(self, parent: str, status: Callable[[], Status]) -> None:
        self._status = status
        self._is_waiting = self._is_quiet = self._waits_for_events = False
        # The count does not survive continue-as-new. A child that has run so long is taken to have used it
        # up.
        self._waits = MAX_REPORTED_WAITS if workflow.info().continued_run_id else 0
        self._updates = Updates(parent, CHILD_REPORT_SIGNAL, self._report)

    def note(self, wait: Wait | None) -> None:
        """Call this after each change of state, with what the child now waits for."""
        was_waiting, self._is_waiting = self._is_waiting, bool(wait and (wait.seconds or wait.event))
        if wait and self._is_waiting and not was_waiting:
            self._waits += 1
            self._is_quiet = self._waits > MAX_REPORTED_WAITS and workflow.patched("quiet-waits")
            self._waits_for_events |= self._is_quiet and wait.event is not None

    def _report(self) -> ChildReport:
        status = self._status()
        state = "running" if status.ended else status.state
        if self._is_quiet and state != "paused" and not (status.approvals or status.question):
            # A parent passes its events on only to an attempt that is reported as waiting.
            state = "waiting" if self._waits_for_events else "running"
        return ChildReport(
            child=Child(id=status.id, agent="", title="", state=state),
            approvals=status.approvals[:MAX_REPORTED_APPROVALS],
            question=status.question,
        )


def take_report(state: RunState, report: ChildReport) -> None:
    known = state.children.get(report.child.id)
    if known and known.child.state not in ("completed", "failed", "cancelled"):
        report.child = known.child.model_copy(update={"state": report.child.state})
        if report.question:
            report.asked_at = known.asked_at if known.question == report.question else workflow.now()
        state.children = state.children | {report.child.id: report}
