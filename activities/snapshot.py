"""Restoring the workspace from the store. Snapshots are taken inside each tool step, to commit with it."""

from contextlib import suppress

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.protocol import Position, Step
from outlast.engine.runtime import Frame
from outlast.sandboxes.guest_client import Stale
from outlast.storage.checkpoints.views import position_at


class SnapshotActivities(Activities):
    @activity.defn
    async def restore_workspace(self, step: Step) -> Position:
        async def restore(frame: Frame) -> Position:
            with suppress(Stale):  # The tool step then makes a new sandbox.
                async with self.runtime.sandboxes.lease(frame.head, frame.agent):
                    pass
            return position_at(frame.parent)

        return await self.advance(step, restore)
