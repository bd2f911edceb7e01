"""The activities that add a step to the conversation."""

import asyncio

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.protocol import EditCheck, StepInput, StepResult
from outlast.engine.steps import approvals, best_of, messages, model, tool


class StepActivities(Activities):
    @activity.defn
    async def call_model(self, step: StepInput) -> StepResult:
        return await self.advance(step, model.call_model)

    @activity.defn
    async def compact(self, step: StepInput) -> StepResult:
        return await self.advance(step, model.compact)

    @activity.defn
    async def read_messages(self, step: StepInput) -> StepResult:
        return await self.advance(step, messages.read_messages)

    @activity.defn
    async def run_tool(self, step: StepInput) -> StepResult:
        return await self.advance(step, tool.run_tool)

    @activity.defn
    async def run_attempts(self, step: StepInput) -> StepResult:
        return await self.advance(step, best_of.run_attempts)

    @activity.defn
    async def vet_edit(self, edit: EditCheck) -> str | None:
        """Why the call could not run with an approver's arguments, if it could not."""
        step = StepInput(task=edit.task, after=0, store=edit.store)
        with self.only_if_right_for(step):
            session = self.runtime.session(edit.task)
            latest = await asyncio.to_thread(session.task_store.latest)
            assert latest, "A task that asks for approval has a checkpoint"
            ctx = session.context(await session.load(latest.step), step, self.effects)
            return await approvals.vet_edit(ctx, edit.call, edit.arguments)
