"""Calls with effects outside the workspace: marked in the store before they start, so none starts twice."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from outlast.agents import prompts
from outlast.agents.tools.registry import Allowed
from outlast.core.contracts import Decided
from outlast.core.faults import fault_point
from outlast.engine.attempts import ensure_current
from outlast.storage.checkpoints.cache import LoadedCheckpoint
from outlast.storage.checkpoints.records import CallResult, CallStarted

UNKNOWN = CallResult(text=prompts.OUTCOME_UNKNOWN, is_error=True, outcome="unknown")


@dataclass
class _Entry:
    step: int
    screened: Allowed
    owner: str = field(default_factory=lambda: secrets.token_hex(8))
    running: "asyncio.Future[CallResult] | None" = None
    touched: float = field(default_factory=time.monotonic)


class InFlightCalls:
    """This worker's function calls, until their results are committed.

    A call is not tied to the activity attempt that started it. If Temporal or the store is away for a
    while, the next attempt joins the call, or picks up its result, and nothing becomes unknown.
    """

    def __init__(self) -> None:
        self._entries: dict[str, dict[str, _Entry]] = {}

    @staticmethod
    def idempotency_key(head: LoadedCheckpoint, call: str) -> str:
        identity = f"{head.checkpoint.state.nonce}/{head.task_store.task}/{call}"
        return hashlib.sha256(identity.encode()).hexdigest()[:32]

    @staticmethod
    async def claim(
        head: LoadedCheckpoint, call: str, step: int, owner: str, decision: Decided | None
    ) -> bool:
        """Whether `owner` is the one who may start the call."""
        fault_point("call.before_mark", step)
        mark = await asyncio.to_thread(
            head.task_store.add_call_started, call, CallStarted(owner=owner, decision=decision)
        )
        fault_point("call.marked", step)
        return mark.owner == owner

    async def run(
        self,
        head: LoadedCheckpoint,
        call: str,
        step: int,
        screened: Allowed,
        decision: Decided | None,
        start: Callable[[], Awaitable[CallResult]],
    ) -> CallResult:
        task = head.task_store.task
        entry = self._entries.setdefault(task, {}).setdefault(call, _Entry(step, screened))
        # An idempotent call is marked too, or one that is cut off and not repeated would pass for never run.
        is_ours = entry.running or await self.claim(head, call, step, entry.owner, decision)
        if not (is_ours or screened.tool.idempotent):
            return await asyncio.to_thread(head.task_store.call_result, call) or UNKNOWN
        await ensure_current()
        if entry.running is None:
            entry.running = asyncio.ensure_future(start())
            entry.running.add_done_callback(lambda _: setattr(entry, "touched", time.monotonic()))
        return await asyncio.shield(entry.running)

    async def earlier(self, head: LoadedCheckpoint, call: str) -> CallResult | None:
        """What an earlier attempt made of the call. None if it was never started, or left nothing behind."""
        entry = self._entries.get(head.task_store.task, {}).get(call)
        mark = await asyncio.to_thread(head.task_store.call_started, call)
        decision = mark.decision if mark else None
        if entry and entry.running:
            return (await asyncio.shield(entry.running)).but(decision=decision)
        if result := await asyncio.to_thread(head.task_store.call_result, call):
            return result
        return UNKNOWN.but(decision=decision) if mark and not (entry and entry.owner == mark.owner) else None

    def started(self, task: str, call: str) -> Allowed | None:
        """The call as this worker started it, if it did."""
        entry = self._entries.get(task, {}).get(call)
        return entry.screened if entry and entry.running else None

    def at_risk(self, task: str, step: int) -> bool:
        """Whether stopping now could turn the outcome of that step's call unknown."""
        entries = self._entries.get(task, {}).values()
        return any(entry.step == step and not entry.screened.tool.idempotent for entry in entries)

    def settle(self, task: str, call: str) -> None:
        entries = self._entries.get(task, {})
        entries.pop(call, None)
        if not entries:
            self._entries.pop(task, None)

    def forget_idle(self, idle_s: float) -> None:
        """Drop results that no attempt has come for, since their task has ended or moved."""
        for task, entries in list(self._entries.items()):
            for call, entry in list(entries.items()):
                if (
                    entry.running is None or entry.running.done()
                ) and time.monotonic() - entry.touched > idle_s:
                    self.settle(task, call)

    def abandon(self, task: str) -> None:
        """The task's run has ended. Async tools are cancelled; a thread cannot be."""
        for entry in self._entries.pop(task, {}).values():
            if entry.running:
                entry.running.cancel()
