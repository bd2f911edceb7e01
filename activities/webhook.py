"""Sending a webhook."""

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.contracts import Event
from outlast.engine import webhooks


class WebhookActivities(Activities):
    @activity.defn
    async def send_webhook(self, event: Event) -> None:
        # The delivery's workflow id is the same for every attempt, so receivers can drop repeats by it.
        await webhooks.send(self.runtime.settings, activity.info().workflow_id or "", event)
