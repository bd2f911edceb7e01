"""The activities that follow from a signal."""

from datetime import datetime

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.protocol import Run, StepInput
from outlast.engine import signals
from outlast.storage.checkpoints.task_store import TaskStore


class SignalActivities(Activities):
    @activity.defn
    async def store_signals(self, run: Run) -> None:
        with self.only_if_right_for(StepInput(task=run.task, after=0, store=run.store)):
            await signals.store_signals(activity.client(), TaskStore(self.runtime.store, run.task), run.run)

    @activity.defn
    async def hold_next_step(self, step: StepInput) -> None:
        with self.only_if_right_for(step):
            if session := self.runtime.sessions.get(step.task):
                session.stop_early_starts(step.after + 1)

    @activity.defn
    async def find_decision_time(self, run: Run) -> datetime | None:
        assert run.decision
        return await signals.decision_time(activity.client(), run.task, run.run, run.decision)
