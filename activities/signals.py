"""What people send: storing it, and reading it into the conversation."""

from datetime import datetime

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.protocol import Run, Step, StepResult
from outlast.engine import signals
from outlast.engine.steps import messages
from outlast.storage.checkpoints.task_store import TaskStore


class SignalActivities(Activities):
    @activity.defn
    async def store_signals(self, run: Run) -> None:
        with self.only_if_right_for(Step(task=run.task, after=0, store=run.store)):
            await signals.store_signals(activity.client(), TaskStore(self.runtime.store, run.task), run.run)

    @activity.defn
    async def read_messages(self, step: Step) -> StepResult:
        return await self.advance(step, messages.read_messages)

    @activity.defn
    async def hold_next_step(self, step: Step) -> None:
        with self.only_if_right_for(step):
            if session := self.runtime.sessions.get(step.task):
                session.hold(step.after)

    @activity.defn
    async def find_decision_time(self, run: Run) -> datetime | None:
        assert run.decision
        return await signals.decision_time(activity.client(), run.task, run.run, run.decision)
