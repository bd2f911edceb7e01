"""Beginning and ending a run, and taking in what people say."""

import asyncio
from dataclasses import dataclass

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.contracts import Failure, Status
from outlast.core.errors import OutlastError
from outlast.core.protocol import Begin, Begun, Messages, Options, Step, StepResult
from outlast.engine.steps import begin, end, messages
from outlast.storage.checkpoints.records import End
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import result_at


@dataclass
class LifecycleActivities(Activities):
    options: Options

    @activity.defn
    async def begin_task(self, request: Begin) -> Begun:
        """A task that cannot begin still gets the options, so that its end is announced like any other."""
        said = 0
        try:
            task_store = TaskStore(self.runtime.store, request.task)
            counting = asyncio.ensure_future(asyncio.to_thread(task_store.message_count))
            try:
                checkpoint, title = await begin.begin(self.runtime, request.task, request.input, request.run)
            finally:
                said = await counting
            position = result_at(checkpoint)
        except OutlastError as error:
            failure = Failure(kind=error.kind, message=self.runtime.app.preview(error.message, 1000))
            position = StepResult(step=0, agent="", next="failed", failure=failure)
            title = self.runtime.app.preview(request.input.prompt, 120)
        position.worker = self.worker
        return Begun(position=position, title=title, said=said, options=self.options)

    @activity.defn
    async def keep_messages(self, batch: Messages) -> None:
        await asyncio.to_thread(
            messages.keep, TaskStore(self.runtime.store, batch.task), batch.first, batch.messages
        )

    @activity.defn
    async def hear_messages(self, step: Step) -> StepResult:
        return await self.advance(step, lambda ctx: messages.hear(ctx, step.said))

    @activity.defn
    async def end_task(self, step: Step) -> Status:
        self.leave_to_holder(step)
        return await end.end(self.runtime, step.task, step.after, End(state=step.state, error=step.failure))
