"""Runs calls that have effects outside the workspace.

Each is first marked in the store, so a call that was cut off runs again only if its tool is idempotent.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from outlast.agents import prompts
from outlast.agents.registry import Allowed
from outlast.agents.tools.context import ToolContext
from outlast.agents.tools.files import Stored
from outlast.core.contracts import Decided
from outlast.core.errors import Outage
from outlast.core.faults import fault_point
from outlast.engine.effects import Effects
from outlast.engine.functions import call_function, wait_for_turn
from outlast.engine.workspace import StoredWorkspace
from outlast.storage.checkpoints.checkpoint import CallResult, Checkpoint
from outlast.storage.checkpoints.records import CallStarted
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import call_key, side_by_side
from outlast.storage.snapshots import Snapshot, Snapshots

UNKNOWN = CallResult(text=prompts.OUTCOME_UNKNOWN, is_error=True, outcome="unknown")
MAX_STARTS = 4
"""How many workers may die during one idempotent call. The call is then given up, as the likely cause."""
MAX_OUTAGES = 6
"""How often an idempotent call may raise `Outage` before the model is told."""


@dataclass
class InFlightCall:
    owner: str = field(default_factory=lambda: secrets.token_hex(8))
    screened: Allowed | None = None
    running: "asyncio.Future[CallResult] | None" = None
    outages: int = 0
    in_parallel: "asyncio.Future[CallResult | None] | None" = None
    """The result of a call that was started in parallel, with its hooks run. None if it must run in order."""
    turn: "asyncio.Future[Snapshot]" = field(default_factory=asyncio.Future)
    """Resolves, once the earlier calls are committed, to the workspace that they leave."""


class InFlightCalls:
    """A task's function calls on this worker, until their results are committed.

    If Temporal or the store is away for a while, the next activity attempt joins the call or picks up its
    result, so the outcome does not become unknown.
    """

    def __init__(self, task_store: TaskStore, snapshots: Snapshots) -> None:
        self._task_store, self._snapshots = task_store, snapshots
        self._calls: dict[str, InFlightCall] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def __getitem__(self, key: str) -> InFlightCall:
        return self._calls.get(key) or self._calls.setdefault(key, InFlightCall())

    async def claim(
        self, effects: Effects, key: str, step: int, owner: str, decision: Decided | None
    ) -> bool:
        """Mark the call as started. Returns whether `owner` is the one who may start it."""

        async def mark() -> CallStarted:
            fault_point("call.before_mark", step)
            started = CallStarted(owner=owner, decision=decision)
            return await asyncio.to_thread(self._task_store.add_call_started, key, started)

        stored = await effects.perform(mark)
        fault_point("call.marked", step)
        return stored.owner == owner

    async def run(
        self,
        effects: Effects,
        key: str,
        step: int,
        screened: Allowed,
        decision: Decided | None,
        tool_context: Callable[[Stored], ToolContext],
        workspace: Snapshot | None,
    ) -> CallResult:
        """Run a function tool, or join it.

        With no `workspace`, it waits for earlier calls before it uses a file.
        """
        call = self[key]

        async def call_once() -> CallResult:
            deadline = asyncio.timeout(screened.tool.timeout_s)
            base = partial(wait_for_turn, call.turn, deadline) if workspace is None else workspace
            files = StoredWorkspace(self._snapshots, self._task_store.task, base)
            result = await call_function(screened, files, deadline, tool_context)
            fault_point("call.returned", step)
            return result

        async def start_or_join() -> CallResult:
            call.running = call.running or asyncio.ensure_future(call_once())
            return await self._result_of(call)

        call.screened = screened
        # An idempotent call is marked too. Otherwise, if it were cut off and not repeated, it would be
        # reported as never run.
        if not (call.running or await self.claim(effects, key, step, call.owner, decision)):
            if stored := await asyncio.to_thread(self._task_store.call_result, key):
                return stored
            if not screened.tool.idempotent:
                return UNKNOWN
            if not await asyncio.to_thread(self._claim_another_start, key, call.owner):
                return UNKNOWN.but(text=prompts.kept_killing_workers(MAX_STARTS))
        return await effects.perform(start_or_join)

    async def _result_of(self, call: InFlightCall) -> CallResult:
        assert call.running
        try:
            return await asyncio.shield(call.running)
        except Outage as outage:
            call.running, call.outages = None, call.outages + 1
            if call.outages >= MAX_OUTAGES:
                return CallResult(text=prompts.outage_lasted(outage.message, MAX_OUTAGES), is_error=True)
            wait_s = 0.25 * 2**call.outages if outage.retry_after is None else outage.retry_after
            raise Outage(outage.kind, outage.message, wait_s) from None

    async def earlier(self, key: str) -> CallResult | None:
        """The call's result from an earlier activity attempt.

        None if there is no sign that the call has started.
        """
        call = self._calls.get(key)
        mark = await asyncio.to_thread(self._task_store.call_started, key)
        decision = mark.decision if mark else None
        if call and call.running:
            return (await asyncio.shield(call.running)).but(decision=decision)
        if result := await asyncio.to_thread(self._task_store.call_result, key):
            return result
        return UNKNOWN.but(decision=decision) if mark and not (call and call.owner == mark.owner) else None

    def started_as(self, key: str) -> Allowed | None:
        """The call as this worker started it, if it did."""
        call = self._calls.get(key)
        return call.screened if call and call.running else None

    def runs_in_parallel_after(self, checkpoint: Checkpoint) -> bool:
        """Whether the next call already runs in parallel with the one that `checkpoint` ends."""
        state = checkpoint.state
        if checkpoint.kind != "tool" or state.next != "tool":
            return False
        call = self._calls.get(call_key(state, state.pending[0]))
        return call is not None and call.in_parallel is not None

    @property
    def running(self) -> bool:
        return any(call.running and not call.running.done() for call in self._calls.values())

    @property
    def at_risk(self) -> bool:
        """Whether stopping now could turn a call's outcome unknown."""
        return any(call.screened and not call.screened.tool.idempotent for call in self._calls.values())

    def keep_only(self, state: TaskState) -> None:
        """Forget the calls whose results are committed."""
        if self._calls:
            pending = {call_key(state, call) for call in side_by_side(state)}
            self._calls = {key: call for key, call in self._calls.items() if key in pending}

    def abandon(self) -> None:
        """Drop all calls, because the run has ended. Async tools are cancelled; a thread cannot be."""
        calls, self._calls = self._calls, {}
        for call in calls.values():
            for future in (call.running, call.in_parallel):
                if future:
                    future.cancel()

    def _claim_another_start(self, key: str, owner: str) -> bool:
        marks = (
            self._task_store.add_call_started(f"{key}.{start}", CallStarted(owner=owner))
            for start in range(2, MAX_STARTS + 1)
        )
        return any(mark.owner == owner for mark in marks)
