"""Running tools."""

import asyncio

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.protocol import EditCheck, Step, StepResult
from outlast.engine.context import StepContext
from outlast.engine.steps import approvals, best_of, tool


class ToolActivities(Activities):
    @activity.defn
    async def run_tool(self, step: Step) -> StepResult:
        return await self.advance(step, tool.run_tool)

    @activity.defn
    async def run_attempts(self, step: Step) -> StepResult:
        return await self.advance(step, best_of.run_attempts)

    @activity.defn
    async def vet_edit(self, edit: EditCheck) -> str | None:
        """Why the call could not run with an approver's arguments, if it could not."""
        step = Step(task=edit.task, after=0, store=edit.store)
        with self.only_if_right_for(step):
            session = self.runtime.session(edit.task)
            latest = await asyncio.to_thread(session.task_store.latest)
            assert latest, "A task that asks for approval has a checkpoint"
            ctx = StepContext(self.runtime, session, await session.load(latest.step), step)
            return await approvals.vet_edit(ctx, edit.call, edit.arguments)
