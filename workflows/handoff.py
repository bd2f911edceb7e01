"""A handoff: the next agent works in a child workflow, on the same checkpoints.

The root stays the task's one address. It takes decisions and messages and tells the child, which reports
back. A child that hands off in turn returns, and the root starts the next, so a chain stays flat.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from outlast.core.contracts import STATUS_MEMO, Status
from outlast.core.protocol import WORKFLOW_TASK_TIMEOUT, ChildReport, ContinueState, Inbox, RunState
from outlast.workflows.children import take_report
from outlast.workflows.dispatch import raise_if_cancelled
from outlast.workflows.loop import Loop
from outlast.workflows.publisher import show
from outlast.workflows.state import all_asked, history_is_full, is_over, require_this_protocol, status_of
from outlast.workflows.updates import (
    CHILD_REPORT_SIGNAL,
    HANDOFF_REPORT_SIGNAL,
    INBOX_SIGNAL,
    Updates,
    forward,
    parse_update,
)

REPORT_EVERY_S = 3
"""The seconds of work between two progress reports. Waits and approvals are reported at once."""
MAX_WORKFLOW_ID_BYTES = 255
_EVENTS_TO_START_A_CHILD = 50


async def hand_off(state: RunState, inbox: Inbox, changed: Callable[[], None]) -> None:
    """Run the loop in a child workflow, until its agent has finished or the root's history is full."""

    def for_child() -> Inbox:
        decided = [approval.id for approval in all_asked(state) if approval.id in inbox.decisions]
        return Inbox(
            received=inbox.received,
            stored=inbox.stored,
            interrupted=inbox.interrupted,
            decisions={approval: inbox.decisions[approval] for approval in decided},
            paused=inbox.paused,
            hand_back=history_is_full(state.options.max_history_events + _EVENTS_TO_START_A_CHILD),
        )

    state.doing = f"handed off to {state.last.agent}"
    changed()
    first = for_child()
    child = await workflow.start_child_workflow(
        AgentHandoff.run,
        ContinueState(state=state, inbox=first),
        id=_workflow_id(state),
        static_summary=f"handoff: {state.last.agent}",
        task_timeout=WORKFLOW_TASK_TIMEOUT,
        memo={key: value for key, value in workflow.memo().items() if key != STATUS_MEMO},
        search_attributes=workflow.info().typed_search_attributes,
    )
    updates = Updates(child.id, INBOX_SIGNAL, for_child, already_sent=first)
    try:
        if workflow.cancellation_reason() is not None:
            child.cancel()
        state.become(await child)
    except (Exception, asyncio.CancelledError):
        await updates.stop()
        raise
    await updates.stop()
    raise_if_cancelled()


def _workflow_id(state: RunState) -> str:
    named = f"{state.task}:{state.last.agent}:{state.last.step}"
    return named if len(named.encode()) <= MAX_WORKFLOW_ID_BYTES else f"{state.task}:{state.last.step}"


@workflow.defn
class AgentHandoff:
    @workflow.init
    def __init__(self, carried: ContinueState) -> None:
        require_this_protocol()
        self._state, self._inbox = carried.state, carried.inbox

    @workflow.run
    async def run(self, carried: ContinueState) -> RunState:
        state, inbox = self._state, self._inbox
        handoffs = state.last.handoffs
        updates = Updates(state.task, HANDOFF_REPORT_SIGNAL, self._report, self._facts, self._facts())
        try:
            await Loop(state, inbox, self._show).run()
        except (ActivityError, asyncio.CancelledError) as error:
            await updates.stop()
            await forward(state.task, HANDOFF_REPORT_SIGNAL, self._report())  # The root ends the task.
            raise_if_cancelled()
            raise (error.__cause__ if isinstance(error.__cause__, ApplicationError) else error) from None
        await updates.stop()
        await workflow.wait_condition(workflow.all_handlers_finished)
        raise_if_cancelled()
        if not is_over(state, inbox) and state.last.handoffs == handoffs and not inbox.hand_back:
            await forward(state.task, HANDOFF_REPORT_SIGNAL, self._report())
            raise_if_cancelled()  # Sending a signal swallows a cancellation, and a new run inherits none.
            workflow.continue_as_new(ContinueState(state=state, inbox=inbox))
        return state

    @workflow.signal(name=INBOX_SIGNAL)
    def _take_inbox(self, body: Any = None, *_: Any) -> None:
        if inbox := parse_update(Inbox, body):
            self._inbox.become(inbox)

    @workflow.signal(name=CHILD_REPORT_SIGNAL)
    def _take_child_report(self, body: Any = None, *_: Any) -> None:
        if report := parse_update(ChildReport, body):
            take_report(self._state, report)

    @workflow.signal
    async def decide(self, body: Any = None, *_: Any) -> None:
        """Pass a decision on to the root. A person may send one here from Temporal's UI."""
        await forward(self._state.task, "decide", body)

    @workflow.signal
    async def say(self, body: Any = None, *_: Any) -> None:
        await forward(self._state.task, "say", body)

    @workflow.query
    def status(self) -> Status:
        return status_of(self._state, self._inbox)

    def _show(self) -> None:
        show(self.status())

    def _report(self) -> RunState:
        return self._state.model_copy(update={"doing": f"handed off to {self._state.last.agent}"})

    def _facts(self) -> object:
        """The values whose change makes this workflow send a report to the root."""
        state, last = self._state, self._state.last
        waits = (state.asked, last.question, last.wait, state.children, state.paused)
        return (*waits, state.sandbox, state.holder, last.usage.seconds // REPORT_EVERY_S)
