"""A handoff: the next agent works in a child workflow, on the same checkpoints.

The root stays the task's one address. It takes decisions and messages and copies them to the child, which
reports back. A child that hands off in turn returns, and the root starts the next, so a chain stays flat.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError, FailureError

from outlast.core.contracts import Status
from outlast.core.protocol import WORKFLOW_TASK_TIMEOUT, ContinueState, Inbox, RunState
from outlast.workflows import publisher
from outlast.workflows.dispatch import raise_if_cancelled
from outlast.workflows.loop import Loop, history_is_full, is_over

REPORT_SIGNAL = "handoff_progress"
REPORT_EVERY = timedelta(seconds=3)
"""How often plain progress is reported. What people wait for is reported at once."""
_EVENTS_TO_START_A_CHILD = 50


async def hand_off(progress: RunState, inbox: Inbox, changed: Callable[[], None]) -> None:
    """In the root: have a child run the loop, until it is through or the root's history is full."""

    def for_child() -> Inbox:
        full = history_is_full(progress.options.max_history_events + _EVENTS_TO_START_A_CHILD)
        decisions = {a.id: inbox.decisions[a.id] for a in progress.asked if a.id in inbox.decisions}
        return Inbox(said=inbox.said, decisions=decisions, paused=inbox.paused, renew=full)

    async def forward_mail(sent: Inbox) -> None:
        while True:
            await workflow.wait_condition(lambda: _has_news(for_child(), sent))  # noqa: B023
            sent = for_child()
            with suppress(FailureError):  # The child has just returned.
                await child.signal(AgentHandoff.handoff_mail, sent)

    position = progress.position
    progress.doing = f"handed off to {position.agent}"
    changed()
    first_mail = for_child()
    child = await workflow.start_child_workflow(
        AgentHandoff.run,
        ContinueState(progress=progress, mail=first_mail),
        id=f"{progress.task}:{position.agent}:{position.step}",
        static_summary=f"handoff: {position.agent}",
        task_timeout=WORKFLOW_TASK_TIMEOUT,
    )
    forwarding = asyncio.ensure_future(forward_mail(first_mail))
    try:
        if workflow.cancellation_reason() is not None:
            child.cancel()
        progress.become(await child)
    finally:
        forwarding.cancel()
    raise_if_cancelled()


def _has_news(inbox: Inbox, sent: Inbox) -> bool:
    flags = (inbox.said, inbox.paused, inbox.renew) != (sent.said, sent.paused, sent.renew)
    return flags or not inbox.decisions.keys() <= sent.decisions.keys()


@workflow.defn
class AgentHandoff:
    @workflow.init
    def __init__(self, carried: ContinueState) -> None:
        self._progress, self._inbox = carried.progress, carried.mail
        self._root = workflow.get_external_workflow_handle(carried.progress.task)
        self._reported: object = None
        self._reported_at = workflow.info().start_time

    @workflow.run
    async def run(self, carried: ContinueState) -> RunState:
        progress, inbox = self._progress, self._inbox
        handoffs = progress.position.handoffs
        try:
            await Loop(progress, inbox, self._report).run()
        except ActivityError as error:
            raise_if_cancelled()
            raise (error.cause if isinstance(error.cause, ApplicationError) else error) from None
        await workflow.wait_condition(workflow.all_handlers_finished)
        raise_if_cancelled()
        if not is_over(progress, inbox) and progress.position.handoffs == handoffs and not inbox.renew:
            workflow.continue_as_new(ContinueState(progress=progress, mail=inbox))
        return progress

    @workflow.signal
    def handoff_mail(self, inbox: Inbox) -> None:
        self._inbox.become(inbox)

    @workflow.signal
    async def decide(self, body: Any = None, *_: Any) -> None:
        """For someone who has this workflow open in Temporal's UI."""
        await self._tell_root("decide", body)

    @workflow.signal
    async def say(self, body: Any = None, *_: Any) -> None:
        await self._tell_root("say", body)

    @workflow.query
    def status(self) -> Status:
        return publisher.status_of(self._progress, self._inbox)

    async def _report(self) -> None:
        progress, status = self._progress, self.status()
        publisher.show(status)
        waits = progress.position.next == "input" and progress.position.heard
        facts = (
            progress.asked,
            progress.sandbox,
            progress.holder,
            progress.paused,
            status.awaiting_input,
            waits,
        )
        overdue = progress.position.next == "model" and workflow.now() - self._reported_at >= REPORT_EVERY
        if facts != self._reported or overdue:
            self._reported, self._reported_at = facts, workflow.now()
            await self._tell_root(
                REPORT_SIGNAL, progress.model_copy(update={"doing": f"handed off to {status.agent}"})
            )

    async def _tell_root(self, signal: str, body: object) -> None:
        with suppress(FailureError):  # The root is gone, and Temporal is about to end this workflow too.
            await self._root.signal(signal, body)
