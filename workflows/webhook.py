"""Webhooks. Each is a workflow of its own that outlives the task, so a dead receiver holds nothing up."""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from outlast.activities.webhook import WebhookActivities
from outlast.core.contracts import Event, Status
from outlast.core.protocol import Inbox

GIVE_UP_AFTER = timedelta(days=3)


@workflow.defn
class AgentWebhook:
    @workflow.run
    async def run(self, event: Event) -> None:
        await workflow.execute_activity_method(
            WebhookActivities.send_webhook,
            event,
            summary=f"webhook: {event.type}",
            start_to_close_timeout=timedelta(seconds=30),
            schedule_to_close_timeout=GIVE_UP_AFTER,
            retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=10)),
        )


class Announcer:
    """Turns the changes in a task's status into webhooks."""

    def __init__(self, announced: Status) -> None:
        self._announced = announced
        self._starting: list[asyncio.Future[object]] = []

    def announce(self, status: Status, inbox: Inbox) -> None:
        before, self._announced = self._announced, status
        was_open, is_open = ({approval.id for approval in each.approvals} for each in (before, status))
        base = {"task": status.id, "timestamp": workflow.now()}
        for approval in before.approvals:
            if approval.id not in is_open:
                decision = inbox.decisions.get(approval.id)
                self._send(Event(type="approval.closed", approval=approval, decision=decision, **base))
        for approval in status.approvals:
            if approval.id not in was_open:
                self._send(Event(type="approval.opened", approval=approval, **base))
        if before.question != status.question:
            if before.question:
                self._send(Event(type="question.closed", question=before.question, **base))
            if status.question:
                self._send(Event(type="question.opened", question=status.question, **base))
        if status.ended:
            self._send(Event(type="task.ended", status=status, **base))

    @property
    def idle(self) -> bool:
        """Whether every webhook's workflow has started. Closing the task earlier would lose the others."""
        return all(start.done() for start in self._starting)

    def _send(self, event: Event) -> None:
        start = workflow.start_child_workflow(
            AgentWebhook.run,
            event,
            id=f"{event.task}:webhook:{workflow.uuid4().hex}",
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
            static_summary=f"webhook: {event.type}",
        )
        self._starting = [
            *(start for start in self._starting if not start.done()),
            asyncio.ensure_future(start),
        ]
