"""Sending a webhook."""

import asyncio

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.contracts import Event
from outlast.engine import webhooks
from outlast.engine.reviews import with_whole_review
from outlast.storage.checkpoints.task_store import TaskStore

MAX_DIFF = 500_000
"""Receivers refuse large bodies. A review with a longer diff comes cut short, and says so."""


class WebhookActivities(Activities):
    @activity.defn
    async def send_webhook(self, event: Event) -> None:
        if (approval := event.approval) and approval.review:
            task_store = TaskStore(self.runtime.store, approval.task or event.task)
            event.approval = await asyncio.to_thread(with_whole_review, task_store, approval, MAX_DIFF)
        # The delivery's workflow id is the same on every retry, so receivers can drop repeats by it.
        await webhooks.send(self.runtime.settings, activity.info().workflow_id or "", event)
