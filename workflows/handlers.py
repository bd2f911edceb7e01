"""A task's signals, queries and updates: its one address for decisions, messages, events and status."""

from typing import Any

from pydantic import BaseModel, ValidationError
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from outlast.core.contracts import Decided, Say, SentEvent, Status, Verdict, as_received, explain
from outlast.core.error_kinds import UNKNOWN_APPROVAL
from outlast.core.protocol import ChildReport, ContinueState, Inbox, RunState
from outlast.workflows.approvals import Approvals
from outlast.workflows.children import take_report
from outlast.workflows.publisher import StatusPublisher
from outlast.workflows.signals import SignalStore
from outlast.workflows.state import all_asked, status_of
from outlast.workflows.updates import (
    CHILD_REPORT_SIGNAL,
    HANDOFF_REPORT_SIGNAL,
    INBOX_SIGNAL,
    forward,
    parse_update,
)
from outlast.workflows.webhook import Announcer


class TaskHandlers:
    def __init__(self, start: ContinueState, begun: bool) -> None:
        self._state, self._inbox, self._begun = start.state, start.inbox, begun
        self._ended: Status | None = None
        self._pause_was_signalled = False
        self._approvals = Approvals(self._state, self._inbox, self._publish)
        self._signals = SignalStore(self._state, self._inbox, lambda: self._ended is not None)
        self._publisher = StatusPublisher()
        self._announcer = Announcer(self.status())

    def _publish(self) -> None:
        status, options = self.status(), self._state.options
        self._publisher.publish(status, options.search_attributes)
        if not self._state.root:
            self._approvals.watch_expiry()
            if options.webhooks:
                self._announcer.announce(status, self._inbox)

    async def _until_begun(self) -> bool:
        # Waiting on a true condition still yields, so an approval's expiry could overtake the signal.
        if not self._begun:
            await workflow.wait_condition(lambda: self._begun or self._ended is not None)
        return self._begun

    async def _receive(self, kind: type[BaseModel], body: Any) -> None:
        try:
            sent = kind.model_validate(as_received(body))
        except ValidationError as error:
            workflow.logger.warning("Ignored a signal: %s", explain(error))
            return
        # Release 0.2.0 ignored a signal with this field, and its histories have to replay.
        if "interrupt" in sent.model_fields_set and not workflow.patched("interrupts"):
            return
        self._inbox.received += 1  # This comes before any wait, so that no model call overtakes the message.
        if isinstance(sent, Say) and sent.interrupt:
            self._inbox.interrupted = self._inbox.received
        if await self._until_begun():
            await self._signals.store()

    @workflow.query
    def status(self) -> Status:
        return self._ended or status_of(self._state, self._inbox)

    @workflow.query
    def decision(self, approval: str, decision_id: str = "") -> Verdict:
        return self._approvals.verdict(approval, decision_id) if self._begun else Verdict()

    @workflow.signal
    async def decide(self, body: Any = None, *_: Any) -> None:
        await self._until_begun()
        try:
            decision = self._approvals.parse(body)
            if self._state.root:
                await forward(self._state.root, "decide", body)
            else:
                await self._approvals.decide_patiently(decision)
        except ApplicationError as error:
            workflow.logger.warning("Ignored a decision. %s", error.message)

    @workflow.update
    async def submit_decision(self, body: Any = None, *_: Any) -> Decided:
        await self._until_begun()
        return await self._approvals.decide(self._approvals.parse(body))

    @submit_decision.validator
    def _check_decision(self, body: Any = None, *_: Any) -> None:
        if root := self._state.root:
            raise ApplicationError(f"Task {root} takes this task's decisions", type=UNKNOWN_APPROVAL)
        decision = self._approvals.parse(body)
        if self._begun:
            self._approvals.check_known(decision)

    @workflow.signal
    async def say(self, body: Any = None, *_: Any) -> None:
        await self._receive(Say, body)

    @workflow.signal
    async def event(self, body: Any = None, *_: Any) -> None:
        await self._receive(SentEvent, body)

    @workflow.signal
    def pause(self, *_: Any) -> None:
        self._inbox.paused = self._pause_was_signalled = True

    @workflow.signal
    def resume(self, *_: Any) -> None:
        self._inbox.paused, self._pause_was_signalled = False, True

    @workflow.signal(name=HANDOFF_REPORT_SIGNAL)
    def _take_handoff_report(self, body: Any = None, *_: Any) -> None:
        if state := parse_update(RunState, body):
            self._state.become(state)
            self._publish()

    @workflow.signal(name=CHILD_REPORT_SIGNAL)
    def _take_child_report(self, body: Any = None, *_: Any) -> None:
        if report := parse_update(ChildReport, body):
            take_report(self._state, report)
            self._publish()

    @workflow.signal(name=INBOX_SIGNAL)
    def _take_inbox(self, body: Any = None, *_: Any) -> None:
        if not (sent := parse_update(Inbox, body)):
            return
        inbox, needed = self._inbox, {approval.id for approval in all_asked(self._state)}
        inbox.decisions = {
            key: each for key, each in (sent.decisions | inbox.decisions).items() if key in needed
        }
        if sent.paused != inbox.parent_paused:
            inbox.paused = inbox.parent_paused = sent.paused
        if sent.stored:
            inbox.received += 1
            inbox.stored += 1
        self._publish()
