"""Beginning and ending a run."""

import asyncio
from typing import Any

from pydantic_core import to_json
from temporalio import activity

from outlast.activities.base import Activities, passing_on
from outlast.core.contracts import Failure, Status, WorkspaceRef
from outlast.core.error_kinds import NEEDS_ANOTHER_WORKER
from outlast.core.errors import OutlastError
from outlast.core.protocol import Begin, Begun, StepInput, StepResult
from outlast.core.queues import project_queue
from outlast.engine import begin, end, senders, signals
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.records import Upgrade
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import result_at
from outlast.temporal import workers

MAX_PASSES = 12
"""How often workers pass a new task on. After that, the task fails, as no worker has its agent or store."""
MAX_RESULT_BYTES = 1_500_000


class LifecycleActivities(Activities):
    @activity.defn
    async def begin_task(self, start: Begin) -> Begun:
        """Begin a run. One that fails here still gets the worker's options, so that its webhook is sent."""
        try:
            return await self._begin(start)
        except OutlastError as error:
            if error.kind in NEEDS_ANOTHER_WORKER and await self._others_may_serve():
                raise passing_on(error) from None
            failure = Failure(kind=error.kind, message=self.runtime.app.preview(error.message, 1000))
            result = StepResult(step=0, agent="", next="failed", failure=failure, worker=self.worker)
            title = self.runtime.app.preview(start.input.prompt, 120)
            return Begun(result=result, options=self.options, title=title)

    @activity.defn
    async def end_task(self, step: StepInput) -> Status:
        with self.only_if_right_for(step):
            session, follows_on = await self.session_for(step)
            with self.joined(session):
                if step.state == "cancelled":
                    await senders.record_cancel(activity.client(), session.task_store, _run_id())
                return await end.end(self.runtime, step, self.effects, may_be_committed=not follows_on)

    @activity.defn
    async def read_result(self, ended: WorkspaceRef) -> list[Any]:
        """A list that holds the task's whole result, or an empty list if Temporal cannot carry that much."""
        assert ended.step is not None
        checkpoint = await asyncio.to_thread(TaskStore(self.runtime.store, ended.task).at, ended.step)
        answer = list(checkpoint.state.answer or ())
        return answer if len(to_json(answer)) <= MAX_RESULT_BYTES else []

    async def _begin(self, start: Begin) -> Begun:
        if start.task in self.runtime.sessions:  # A terminated run had no chance to close its session.
            await self.effects.perform(self.runtime.close_session, start.task)
        session = self.runtime.session(start.task)
        with self.joined(session):
            if not start.input.stored:  # `Client.resume` does this itself.
                await signals.store_from_earlier_runs(activity.client(), session.task_store, start.run)
            (head, upgrade), messages = await asyncio.gather(
                begin.begin(self.runtime, session, start, self.effects),
                asyncio.to_thread(MessageLog(session.task_store).count),
            )
            checkpoint, request = head.checkpoint, head.request
            if not start.input.stored and checkpoint.run == start.run:
                is_first = checkpoint.step == 0
                await senders.record_start(
                    activity.client(), session.task_store, _run_id(), is_first=is_first
                )
            unread = bool(start.input.say) or messages > checkpoint.state.messages_read
            if start.hold or unread or upgrade:
                session.stop_early_starts(checkpoint.step)
            session.begin_at(head)
        ended = (
            await asyncio.to_thread(session.task_store.end, checkpoint.step - 1) if checkpoint.step else None
        )
        upgrade = upgrade or Upgrade()
        result, settings = self.with_findings(session, result_at(checkpoint), None), self.runtime.settings
        queue = project_queue(settings.task_queue, checkpoint.state.project)
        if queue != settings.project_queue:
            # This worker has only upgraded another project's task, so it is not the holder.
            result.worker = None
        return Begun(
            result=result,
            task_queue=queue if checkpoint.state.project and queue != activity.info().task_queue else None,
            options=self.options,
            title=self.runtime.app.preview(request.prompt, 120),
            labels=request.labels,
            parent=request.parent,
            root=request.root,
            unread=unread,
            children=list(ended.children) if ended else [],
            approvals=list(upgrade.approvals),
            decisions=list(upgrade.decisions),
            paused=upgrade.paused,
        )

    async def _others_may_serve(self) -> bool:
        info, settings = activity.info(), self.runtime.settings
        if not self.runtime.app.agents or info.task_queue != settings.project_queue:
            # On the shared queue, the task may belong to a project whose worker is not running now.
            return True
        if info.attempt > MAX_PASSES:
            return False
        listed = await workers.pollers(activity.client(), info.task_queue, settings.home)
        return any(not (each and each.worker == self.worker) for each in listed)


def _run_id() -> str:
    run_id = activity.info().workflow_run_id
    assert run_id, "A task's workflow schedules these activities"
    return run_id
