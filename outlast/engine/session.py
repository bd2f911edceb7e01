"""A session is all that a worker has of one task. It orders how the task's steps run and are committed.

A step's work belongs to the session, and the step's activity only joins it. So a retry and an early start are
one mechanism: the activity finds the work under way, or finished, or starts it.

These invariants hold in every order of events. `tests/engine/test_session.py` tries random ones.

1. Only an activity commits. No checkpoint is written for a step that the workflow has not asked for.
2. A step is committed on the parent that it ran on. When another worker's checkpoint wins, all work that
   builds on ours is dropped.
3. Work is joined only by an activity that asks for the same step function, parent and decision. Any other
   request drops it, together with the work that started early behind it.
4. A step has no effect outside the sandbox until its parent is committed and its activity has come.
5. After `stop_early_starts(n)`, no step starts early until the workflow asks for one later than step n.
6. Each charge is counted by one committed checkpoint, also if the step that paid it is dropped.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from outlast.core.error_kinds import SUPERSEDED
from outlast.core.errors import Error, Outage
from outlast.core.faults import fault_point
from outlast.core.protocol import StepInput
from outlast.engine.activity_attempts import JoinedActivityAttempts
from outlast.engine.charges import Charges
from outlast.engine.context import StepContext, StepFunction, WorkerServices
from outlast.engine.effects import Effects
from outlast.engine.in_flight import InFlightCalls
from outlast.engine.outcomes import NoCheckpoint, StepOutcome
from outlast.engine.sandboxes.task_sandbox import TaskSandbox
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.loaded import LoadedCheckpoint, load
from outlast.storage.checkpoints.task_store import TaskStore

Standing = Literal["committed", "confirmed", "early"]
"""How far a checkpoint has come.

A "committed" one is stored. A "confirmed" one has an activity that is about to store it. An "early" one has
no activity yet.
"""
EarlyStep = Callable[[Checkpoint, Standing], StepFunction | None]
"""Gives the step that may start after a checkpoint, before the workflow asks for it."""


class Advanced(NamedTuple):
    checkpoint: Checkpoint
    """The task's last committed checkpoint."""
    stopped: NoCheckpoint | None = None
    """Why the step committed nothing, if it did not."""


@dataclass(eq=False)
class Work:
    """One run of a step function."""

    run: StepFunction
    ctx: StepContext
    task: "asyncio.Task[StepOutcome]"
    confirmed: asyncio.Event
    """Set when the step's activity joins the work. `ctx.effects` waits for this before any action."""

    def is_for(self, run: StepFunction, parent: Checkpoint, step: StepInput) -> bool:
        return (self.run, self.ctx.parent.at, self.ctx.decision) == (run, parent.at, step.decision)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint that the work has finished with, if any."""
        if not self.task.done() or self.task.cancelled() or self.task.exception():
            return None
        return outcome if isinstance(outcome := self.task.result(), Checkpoint) else None


class Session:
    def __init__(
        self,
        task_store: TaskStore,
        services: WorkerServices,
        sandbox: TaskSandbox,
        early_step: EarlyStep,
        on_commit: Callable[[LoadedCheckpoint, Checkpoint], None],
    ) -> None:
        self.task_store, self.sandbox = task_store, sandbox
        self.head: LoadedCheckpoint | None = None
        """The last committed checkpoint that this worker knows of."""
        self.calls = InFlightCalls(task_store, services.snapshots)
        self.activities = JoinedActivityAttempts()
        self.charges = Charges(task_store)
        self.head_at = self.used_at = time.monotonic()
        self._services, self._early_step, self._on_commit = services, early_step, on_commit
        self._chain: list[Work] = []
        """Uncommitted work.

        The first entry goes on from `head`, and each later one from the entry before it.
        """
        self._asked_for: int | None = None
        """The step that the workflow asked for last. None once that step has been given up."""
        self._no_early_start_after = -1

    async def advance(
        self, run: StepFunction, step: StepInput, activity_attempt: int, may_be_committed: bool
    ) -> Advanced:
        """Join or start the step, and commit it. Calls that ran in parallel with it are committed too."""
        has_finished = any(work.ctx.parent.step == step.after and work.checkpoint for work in self._chain[:1])
        if may_be_committed and not has_finished:
            if committed := await asyncio.to_thread(self.task_store.checkpoint, step.after + 1):
                self.charges.note_committed(committed)
                return Advanced(committed)
            await self.charges.load(step.after)
        head = await self.load(step.after)
        while True:
            advanced = await self._join(run, head, step, activity_attempt)
            if advanced.stopped or not self.calls.runs_in_parallel_after(advanced.checkpoint):
                return advanced
            hold, after = not self._may_start_early, advanced.checkpoint.step
            step = StepInput(task=step.task, after=after, hold=hold, interrupt=step.interrupt)
            head = await self.load(step.after)

    def begin_at(self, head: LoadedCheckpoint) -> None:
        """Go on from a run's first checkpoint, which `begin` has committed."""
        self._move_head(head)
        self.head_at, self._asked_for = time.monotonic(), head.checkpoint.step
        self._start_early()

    def stop_early_starts(self, step: int) -> None:
        """A pause or a message is waiting, so the workflow may not ask for the usual step after `step`."""
        self._no_early_start_after = max(self._no_early_start_after, step)

    def context(
        self, head: LoadedCheckpoint, step: StepInput, effects: Effects, activity_attempt: int = 1
    ) -> StepContext:
        return StepContext(
            head, step, effects, self.calls, self.charges, self._services, self.sandbox, activity_attempt
        )

    async def load(self, step: int) -> LoadedCheckpoint:
        """Load a committed step. This does not move `head`, since the step may be an earlier one."""
        if self.head and self.head.checkpoint.step == step:
            return self.head
        return await asyncio.to_thread(load, self.task_store, step, self.head)

    async def commit(self, ctx: StepContext, ours: Checkpoint) -> LoadedCheckpoint:
        """Returns the step's stored checkpoint, which is another worker's if that was written first."""
        fault_point("checkpoint.before_write", ours.step)
        stored = await asyncio.to_thread(self.task_store.add_checkpoint, ours)
        fault_point("checkpoint.written", ours.step)
        if stored is ours:
            self._on_commit(ctx.head, ours)
        # Compare timestamps, not identity: a retry may find the checkpoint that its first try stored.
        has_won = stored.at == ours.at
        if self.head and self.head.checkpoint.step > ours.step:
            return ctx.head.then([stored])  # A retry has committed this step too, and the task has gone on.
        if not has_won:
            await self.drop_work()
        elif self._chain and self._chain[0].ctx is ctx:
            del self._chain[0]
        # Work that started early has already loaded this checkpoint, and a long conversation is slow to copy.
        loaded = next((work.ctx.head for work in self._chain[:1] if work.ctx.parent is ours), None)
        self._move_head(head := loaded or ctx.head.then([stored]))
        self.head_at = time.monotonic()
        self.calls.keep_only(stored.state)
        if ours.sandbox and ours.sandbox.step == ours.step:
            await self.sandbox.discard_if_unused(ours.sandbox, stored)
        return head

    async def leave(self) -> None:
        """Call this when the step's last activity is cancelled.

        Finished work is kept, for a retry to commit.
        """
        self._asked_for = None
        if not (self._chain and self._chain[0].checkpoint):
            await self.drop_work()
        await self._store_charges()

    async def drop_work(self) -> None:
        """Cancel all uncommitted work.

        Commands and function calls keep running, and a later step may join them.
        """
        dropped, self._chain, self._asked_for = self._chain, [], None
        for work in dropped:
            work.task.cancel()
        await asyncio.gather(*(work.task for work in dropped), return_exceptions=True)

    async def close(self) -> None:
        """Give the task up on this worker. Its sandbox and any command keep running, for the next worker."""
        await self.drop_work()
        await self._store_charges()
        self.calls.abandon()
        await self.sandbox.disconnect()

    def touch(self) -> None:
        self.used_at = time.monotonic()

    @property
    def size(self) -> int:
        return self.head.context_bytes if self.head else 0

    @property
    def has_early_command(self) -> bool:
        """Whether the call after `head` has already started in the sandbox."""
        return bool(self._chain) and self._chain[0].ctx.state.next == "tool"

    async def _join(
        self, run: StepFunction, head: LoadedCheckpoint, step: StepInput, activity_attempt: int
    ) -> Advanced:
        self._move_head(head)
        while self._chain and not self._chain[0].is_for(run, head.checkpoint, step):
            await self.drop_work()
        self._chain = self._chain or [self._start(run, head, step, activity_attempt)]
        work, self._asked_for = self._chain[0], step.after + 1
        if step.hold:
            self.stop_early_starts(work.ctx.step)
        if step.interrupt:
            work.ctx.interrupted.set()
        work.confirmed.set()
        fault_point("step.joined", work.ctx.step)
        self._start_early()

        await asyncio.wait([work.task])
        if work.task.cancelled():
            raise Outage(SUPERSEDED, "Another attempt has taken the step over")
        if not work.checkpoint and work in self._chain:
            self._chain, self._asked_for = [], None  # The workflow asks again, and the step then runs anew.
        if not isinstance(outcome := work.task.result(), Checkpoint):
            return Advanced(head.checkpoint, outcome)
        head = await self.commit(work.ctx, outcome)
        self._start_early()
        return Advanced(head.checkpoint)

    def _start(
        self, run: StepFunction, head: LoadedCheckpoint, step: StepInput, activity_attempt: int = 1
    ) -> Work:
        confirmed = asyncio.Event()
        ctx = self.context(head, step, Effects(self.activities, confirmed), activity_attempt)
        task = asyncio.ensure_future(run(ctx))
        task.add_done_callback(lambda _: self._start_early())
        return Work(run, ctx, task, confirmed)

    @property
    def _may_start_early(self) -> bool:
        return self._asked_for is not None and self._asked_for > self._no_early_start_after

    def _start_early(self) -> None:
        """Start the step after the last finished one, without waiting for its commit or for Temporal."""
        if not (self.head and self._may_start_early and self.activities.seems_current):
            return
        last = self._chain[-1] if self._chain else None
        parent = last.checkpoint if last else self.head.checkpoint
        standing: Standing = "committed" if not last else "confirmed" if last.confirmed.is_set() else "early"
        if parent and (run := self._early_step(parent, standing)):
            head = last.ctx.head.then([parent]) if last else self.head
            self._chain.append(self._start(run, head, StepInput(task=parent.task, after=parent.step)))
            fault_point("step.started_early", parent.step + 1)

    def _move_head(self, head: LoadedCheckpoint) -> None:
        self.head = head
        self.charges.note_committed(head.checkpoint)

    async def _store_charges(self) -> None:
        """Store the charges for the next worker to count.

        An outage is ignored, so that it cannot fail a cancel.
        """
        if self.head:
            with suppress(Error):
                await self.charges.store(self.head.checkpoint)
