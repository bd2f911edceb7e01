"""Running tools."""

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.protocol import Edit, Position, Step
from outlast.engine.runtime import Frame
from outlast.engine.steps import approvals, tool


class ToolActivities(Activities):
    @activity.defn
    async def run_tool(self, step: Step) -> Position:
        turn = step.after + step.ahead
        return await self.advance(
            step, lambda frame: tool.run_tool(frame, turn - frame.parent.step, step.decision)
        )

    @activity.defn
    async def vet_edit(self, edit: Edit) -> str | None:
        """Why the call could not run with an approver's arguments, if it could not."""
        head = await self.runtime.journal.load(edit.task, edit.after)
        return await approvals.vet_edit(Frame(self.runtime, head), edit.call, edit.arguments)
