"""All that a worker holds of one task.

A step's work belongs to the session, and its activity joins that work. So a retry, a handover and an early
start are one mechanism: the activity finds the work under way, or finished, or starts it. Only the activity
commits, so a checkpoint is never written for a step that the workflow has not asked for.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from outlast.core.contracts import Usage
from outlast.core.error_kinds import SUPERSEDED
from outlast.core.errors import Error, Outage
from outlast.core.faults import fault_point
from outlast.core.protocol import Step, StepResult
from outlast.engine import attempts
from outlast.engine.charges import Charges
from outlast.engine.context import StepContext, StepFunction, StepOutcome
from outlast.engine.in_flight import InFlightCalls
from outlast.engine.sandboxes.task_sandbox import TaskSandbox
from outlast.engine.steps.model import call_model
from outlast.engine.steps.tool import run_tool
from outlast.storage.checkpoints.loaded import LoadedCheckpoint, load
from outlast.storage.checkpoints.records import Checkpoint
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import result_at

if TYPE_CHECKING:
    from outlast.engine.runtime import Runtime


@dataclass(eq=False)
class Work:
    run: StepFunction
    ctx: StepContext
    task: "asyncio.Task[StepOutcome]"
    next: "Work | None" = None
    """The step after this one, if it has started early."""

    def is_for(self, run: StepFunction, parent: Checkpoint, step: Step) -> bool:
        return (self.run, self.ctx.parent.at, self.ctx.decision) == (run, parent.at, step.decision)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """Once the work has finished with one."""
        if not self.task.done() or self.task.cancelled() or self.task.exception():
            return None
        return outcome if isinstance(outcome := self.task.result(), Checkpoint) else None


class Session:
    def __init__(self, runtime: "Runtime", task: str) -> None:
        self.task_store = TaskStore(runtime.store, task)
        self.head: LoadedCheckpoint | None = None
        """The last committed checkpoint that this worker knows of."""
        self.sandbox = TaskSandbox(runtime.sandboxes, task)
        self.calls = InFlightCalls(self.task_store)
        self.attempts = attempts.JoinedAttempts()
        self.charges = Charges(self.task_store)
        self.head_at = self.used_at = time.monotonic()
        self._runtime = runtime
        self._work: Work | None = None
        self._held_through = -1
        """Nothing starts early after the steps that go on from this checkpoint or an earlier one."""
        self._may_start_early = False

    async def load(self, step: int) -> LoadedCheckpoint:
        """Does not move `head`, since the step may be an earlier one."""
        if self.head and self.head.checkpoint.step == step:
            return self.head
        return await asyncio.to_thread(load, self.task_store, step, self.head)

    async def advance(
        self, run: StepFunction, step: Step, attempt: int, may_be_committed: bool
    ) -> StepResult:
        """Join or start the step, and commit it. Calls that run beside it are committed with it."""
        has_finished = self._work and self._work.ctx.parent.step == step.after and self._work.checkpoint
        look_up = may_be_committed and not has_finished
        if look_up and (committed := await asyncio.to_thread(self.task_store.checkpoint, step.after + 1)):
            return self._result_at(committed)
        if look_up:
            await self.charges.load(step.after)
        self.head = await self.load(step.after)
        while isinstance(outcome := await self._join(run, step, attempt), Checkpoint):
            if not self._next_call_has_started(outcome):
                return self._result_at(outcome)
            step = Step(task=step.task, after=outcome.step, hold=not self._may_start_early)
        return outcome

    def hold(self, after: int) -> None:
        """A pause or a message has come during the step after `after`, so start nothing behind it."""
        self._held_through, self._may_start_early = max(self._held_through, after), False

    def begin_at(self, head: LoadedCheckpoint, hold: bool) -> None:
        self.head, self.head_at, self._may_start_early = head, time.monotonic(), not hold
        self._start_early()

    async def commit(self, ctx: StepContext, ours: Checkpoint) -> LoadedCheckpoint:
        """Returns the step's stored checkpoint, which is another worker's if that was written first."""
        fault_point("checkpoint.before_write", ours.step)
        stored = await asyncio.to_thread(self.task_store.add_checkpoint, ours)
        fault_point("checkpoint.written", ours.step)
        if stored is ours:
            self._runtime.on_commit(ctx.parent, ours)
            if ours.state.handoffs > ctx.state.handoffs:
                self._runtime.tracer.agent_ended(ctx.head)
        if self.head and self.head.checkpoint.step > ours.step:
            return ctx.head.then([stored])  # A retry has committed it too, and the task has gone on.
        work = self._work if self._work and self._work.ctx is ctx else None
        if stored.at != ours.at:  # An earlier try at our own write has the same time.
            await self.drop_work()
        elif work:
            self._work = work.next
        early = self._work.ctx.head if self._work and self._work.ctx.parent is ours else None
        self.head, self.head_at = early or ctx.head.then([stored]), time.monotonic()
        self.calls.keep_only(stored.state)
        if ours.sandbox and ours.sandbox.step == ours.step:
            await self.sandbox.discard_if_unused(ours.sandbox, stored)
        return self.head

    def touch(self) -> None:
        self.used_at = time.monotonic()

    async def store_charges(self) -> None:
        """So that the next worker counts them. A store outage must not fail a cancel or a shutdown."""
        if self.head:
            with suppress(Error):
                await self.charges.store(self.head.checkpoint.step)

    async def leave(self) -> None:
        """No activity is left in the step. Finished work is kept, for a retry to commit."""
        self._may_start_early = False
        if self._work and self._work.checkpoint:
            # The checkpoint may or may not have been written. Charges that are stored beside its parent
            # count only if it was not, so they count once either way.
            self.charges.add(self._work.ctx.counted)
            self._work.ctx.counted = Usage()
        else:
            await self.drop_work()
        await self.store_charges()

    async def drop_work(self) -> None:
        """A command goes on in its sandbox, and a function call in `calls`. A later step may join them."""
        self._may_start_early = False
        dropped: list[Work] = []
        while self._work:
            dropped.append(self._work)
            self._work.task.cancel()
            self._work = self._work.next
        await asyncio.gather(*(work.task for work in dropped), return_exceptions=True)
        for work in dropped:
            self.charges.add(work.ctx.counted)

    async def close(self) -> None:
        """The sandbox and its command go on, for the next worker."""
        await self.drop_work()
        await self.store_charges()
        self.calls.abandon()
        await self.sandbox.disconnect()

    @property
    def size(self) -> int:
        return self.head.context_bytes if self.head else 0

    async def _join(self, run: StepFunction, step: Step, attempt: int) -> StepOutcome:
        assert self.head
        work = self._work
        if not (work and work.is_for(run, self.head.checkpoint, step)):
            await self.drop_work()
            work = self._work = self._start(run, self.head, step, attempt)
        self._may_start_early = not step.hold and step.after > self._held_through
        work.ctx.is_wanted.set()
        fault_point("step.joined", work.ctx.step)
        self._start_early()
        await asyncio.wait([work.task])
        if work.task.cancelled():
            raise Outage(SUPERSEDED, "Another attempt has taken the step over")
        if not (checkpoint := work.checkpoint):
            if self._work is work:
                self._work, self._may_start_early = None, False
            return work.task.result()
        head = await self.commit(work.ctx, checkpoint)
        self._start_early()
        return head.checkpoint

    def _start(self, run: StepFunction, head: LoadedCheckpoint, step: Step, attempt: int = 1) -> Work:
        async def work() -> StepOutcome:
            attempts.current.set(self.attempts)
            return await run(ctx)

        ctx = StepContext(self._runtime, self, head, step, attempt)
        task = asyncio.create_task(work())
        task.add_done_callback(lambda _: self._start_early())
        return Work(run, ctx, task)

    def _start_early(self) -> None:
        """Start the step after the last finished one, without waiting for its commit or for Temporal."""
        last = self._work
        while last and last.next:
            last = last.next
        checkpoint = last.checkpoint if last else self.head and self.head.checkpoint
        if not (checkpoint and self._may_start_early and self.attempts.seems_current):
            return
        if not (run := _early_step(checkpoint, last)):
            return
        head = last.ctx.head.then([checkpoint]) if last else self.head
        assert head
        work = self._start(run, head, Step(task=checkpoint.task, after=checkpoint.step))
        fault_point("step.started_early", work.ctx.step)
        if last:
            last.next = work
        else:
            self._work = work

    def _result_at(self, checkpoint: Checkpoint) -> StepResult:
        result = result_at(checkpoint)
        # A pause that dropped an early command would lose the sandbox's unsaved files, so it waits.
        has_command = self._work is not None and self._work.run is run_tool
        result.must_finish = (has_command and result.unsaved) or self._next_call_has_started(checkpoint)
        return result

    def _next_call_has_started(self, checkpoint: Checkpoint) -> bool:
        """Beside the call that `checkpoint` ends. After any other step, such as a save, it is waiting."""
        return checkpoint.kind == "tool" and self.calls.has_started(checkpoint.state)


def _early_step(checkpoint: Checkpoint, uncommitted: Work | None) -> StepFunction | None:
    """What may start early after `checkpoint`. `uncommitted` is the work that made it, until it is stored."""
    state = checkpoint.state
    if state.attempts or (checkpoint.kind == "tool" and checkpoint.agent != state.agent):
        return None
    if state.next == "model":
        # Never two uncommitted replies in a row, or a model that replies with nothing would run ahead.
        return None if uncommitted and uncommitted.run is call_model else call_model
    if state.next != "tool" or not state.pending[0].in_sandbox or state.pending[0].gated:
        return None
    # The guest keeps only its last result, so that must be committed before the next command.
    after_a_command = checkpoint.sandbox is not None and checkpoint.sandbox.step == checkpoint.step
    if uncommitted and (after_a_command or not uncommitted.ctx.is_wanted.is_set()):
        return None
    return run_tool
