"""Calling the model."""

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.protocol import Step, StepResult
from outlast.engine.steps import model


class ModelActivities(Activities):
    @activity.defn
    async def call_model(self, step: Step) -> StepResult:
        return await self.advance(step, model.call_model)

    @activity.defn
    async def compact(self, step: Step) -> StepResult:
        return await self.advance(step, model.compact)
