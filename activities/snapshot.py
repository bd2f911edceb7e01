"""Restoring the workspace from the store. Snapshots are taken inside each tool step, to commit with it."""

from contextlib import suppress

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.protocol import Step, StepResult
from outlast.engine.runtime import StepContext
from outlast.sandboxes.guest_client import Stale
from outlast.storage.checkpoints.views import result_at


class SnapshotActivities(Activities):
    @activity.defn
    async def restore_workspace(self, step: Step) -> StepResult:
        async def restore(ctx: StepContext) -> StepResult:
            with suppress(Stale):  # The tool step then makes a new sandbox.
                async with self.runtime.sandboxes.lease(ctx.head, ctx.agent):
                    pass
            return result_at(ctx.parent)

        return await self.advance(step, restore)
