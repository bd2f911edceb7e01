"""How an activity finds the checkpoint that it goes on from."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from outlast.core.errors import Outage
from outlast.core.protocol import HELD_ELSEWHERE, Step, StepResult
from outlast.engine.attempts import ensure_current
from outlast.engine.runtime import Runtime, StepContext
from outlast.sandboxes.guest_client import Superseded
from outlast.storage.checkpoints.cache import LoadedCheckpoint
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import result_at


@dataclass
class Activities:
    runtime: Runtime
    worker: str

    async def advance(self, step: Step, work: Callable[[StepContext], Awaitable[StepResult]]) -> StepResult:
        """Do the step's work, unless an earlier attempt has committed it."""
        self.leave_to_holder(step)
        attempt = step.tries + activity.info().attempt
        # A first attempt on the worker that made the last step has nothing to look up.
        head = self._at_hand(step) if attempt == 1 and step.holder == self.worker else None
        await (ensure_current(scheduled_after=head.loaded_at) if head else ensure_current())
        position = None if head else await self._committed(step)
        if position is None:
            head = head or await self.runtime.checkpoints.load(step.task, step.after)
            try:
                position = await work(StepContext(self.runtime, head, attempt))
            except Superseded:
                if not (position := await self._committed(step)):
                    raise Outage("superseded", "The sandbox has moved on to a later step") from None
        if step.holder != self.worker:
            position.worker = self.worker
        return position

    def leave_to_holder(self, step: Step) -> None:
        if step.holder and step.holder != self.worker:
            raise ApplicationError(
                f"Passing this step to worker {step.holder}, which holds the task",
                activity.info().attempt - 1,
                type=HELD_ELSEWHERE,
                non_retryable=True,
                category=ApplicationErrorCategory.BENIGN,
            )

    def _at_hand(self, step: Step) -> LoadedCheckpoint | None:
        """Some of the calls before this one may have committed since it was scheduled."""
        heads = (
            self.runtime.checkpoints.cached(step.task, step.after + done) for done in range(step.ahead + 1)
        )
        head = next(filter(None, heads), None)
        return (
            head if head and (head.checkpoint.step == step.after or head.checkpoint.kind == "tool") else None
        )

    async def _committed(self, step: Step) -> StepResult | None:
        task_store = TaskStore(self.runtime.store, step.task)
        checkpoint = await asyncio.to_thread(task_store.checkpoint, step.after + step.ahead + 1)
        return result_at(checkpoint) if checkpoint else None
