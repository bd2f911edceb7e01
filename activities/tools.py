"""Running tools."""

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.protocol import Edit, Step, StepResult
from outlast.engine.runtime import StepContext
from outlast.engine.steps import approvals, tool


class ToolActivities(Activities):
    @activity.defn
    async def run_tool(self, step: Step) -> StepResult:
        turn = step.after + step.ahead
        return await self.advance(step, lambda ctx: tool.run_tool(ctx, turn - ctx.parent.step, step.decision))

    @activity.defn
    async def vet_edit(self, edit: Edit) -> str | None:
        """Why the call could not run with an approver's arguments, if it could not."""
        head = await self.runtime.checkpoints.load(edit.task, edit.after)
        return await approvals.vet_edit(StepContext(self.runtime, head), edit.call, edit.arguments)
