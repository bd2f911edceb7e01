"""The activities behind each of the loop's steps."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError

from outlast.activities.sandbox import SandboxActivities
from outlast.activities.signals import SignalActivities
from outlast.activities.steps import StepActivities
from outlast.core.protocol import Inbox, RunState, StepInput, StepName, StepResult
from outlast.workflows.dispatch import call_holder, call_interruptibly, cancel_and_wait, raise_if_cancelled
from outlast.workflows.state import decision_on_next_call, has_sandbox, has_unread, is_interrupted

LONGEST_REPLY = timedelta(hours=2)
PROCESSES_STOPPED = "The sandbox's background processes were stopped during this wait. Its files are kept."


class Steps:
    def __init__(self, state: RunState, inbox: Inbox, changed: Callable[[], None]) -> None:
        self._state, self._inbox, self._changed = state, inbox, changed
        self._opening: asyncio.Task[None] | None = None
        self._timer: asyncio.Task[None] | None = None

    async def run(self, name: StepName | None) -> None:
        assert name, "A task that has no next step has ended, or is waiting"
        steps = {
            "call_model": self.call_model,
            "run_tool": self.run_tool,
            "compact": self.compact,
            "read_messages": self.read_messages,
            "run_attempts": self.run_attempts,
        }
        await steps[name]()

    async def call_model(self) -> None:
        last = self._state.last
        self._open_sandbox_early()
        summary = f"model: {last.agent}, turn {last.usage.turns + 1}"
        await self._take(StepActivities.call_model, summary, self._step(), timeout=LONGEST_REPLY)

    async def compact(self) -> None:
        step, summary = self._step(overflowed=self._state.last.overflowed), "model: compact the conversation"
        await self._take(StepActivities.compact, summary, step, timeout=LONGEST_REPLY)

    async def read_messages(self) -> None:
        received = await self._all_stored()
        await self._take(StepActivities.read_messages, "message: read", self._step(hold=self._inbox.paused))
        self._state.read = received

    async def run_tool(self) -> None:
        """Run the next call, with any that can run beside it, or learn what it has to wait for."""
        state = self._state
        call, (approval, decision) = state.last.call, decision_on_next_call(state, self._inbox)
        assert call
        asking = call.gated and not decision
        if call.in_sandbox and not asking and (not decision or decision.approved):
            await self.finish_opening_sandbox()
            if not has_sandbox(state):
                await self._open_sandbox(self._announce)
        elif not asking:
            self._open_sandbox_early()

        state.polled = await self._all_stored() if state.last.wait else self._inbox.stored
        step = self._step(
            decision=decision,
            tool_version=approval.tool_version if approval else None,
            waited=state.last.wait is not None,
            timed_out=self.timed_out,
            children=[state.children[child].child for child in state.batch],
        )
        await self._take(
            StepActivities.run_tool, f"ask for approval: {call.summary}" if asking else call.summary, step
        )

    async def run_attempts(self) -> None:
        children = [self._state.children[child].child for child in self._state.batch]
        summary = "attempts: keep the best" if children else "attempts: prepare"
        await self._take(StepActivities.run_attempts, summary, self._step(children=children))

    async def save_sandbox(self) -> None:
        """Checkpoint what background processes and temporary directories hold, without ending a wait."""
        last = self._state.last
        if last.unsaved or self._inbox.paused:
            await self._take(
                SandboxActivities.save_sandbox, "sandbox: save", self._step(hold=True), keeps_wait=True
            )
            self._state.doing = None

    async def release_sandbox(self) -> None:
        state = self._state
        if state.last.processes_alive and not state.last.release_pauses:
            state.asked = [each.model_copy(update={"notice": PROCESSES_STOPPED}) for each in state.asked]
        self._announce("sandbox: release")
        with suppress(ActivityError):  # The workers' sweep removes what is left.
            await call_holder(
                SandboxActivities.release_sandbox,
                self._step(),
                "sandbox: release",
                state,
                activity_attempts=10,
            )
        raise_if_cancelled()
        if state.sandbox:
            state.sandbox = state.sandbox.model_copy(update={"state": "released"})
        state.last.unsaved = state.last.processes_alive = state.last.leaves_sandbox = False
        # The worker has closed the task's session, so any worker may take the step after the wait.
        state.holder, state.pinned, state.doing = None, False, None
        self._changed()

    @property
    def timed_out(self) -> bool:
        deadline = self._state.deadline
        return bool(deadline and deadline[1] <= workflow.now()) or bool(self._timer and self._timer.done())

    def start_deadline_timer(self) -> None:
        if self._state.deadline and not self._timer:
            left_s = max((self._state.deadline[1] - workflow.now()).total_seconds(), 0.001)
            self._timer = asyncio.create_task(workflow.sleep(left_s, summary="the call's wait"))

    async def finish_opening_sandbox(self) -> None:
        if self._opening:
            await asyncio.shield(self._opening)
            self._opening = None

    async def stop(self) -> None:
        await cancel_and_wait([task for task in (self._opening, self._timer) if task])

    def _open_sandbox_early(self) -> None:
        """Start the sandbox while the next step runs. Both must reach one worker, so this needs a holder."""
        state = self._state

        async def open_sandbox() -> None:
            with suppress(ActivityError):  # The step that needs the sandbox reports what is wrong with it.
                await self._open_sandbox(lambda _: None)

        if state.last.needs_sandbox and state.holder and not (has_sandbox(state) or self._opening):
            self._opening = asyncio.create_task(open_sandbox())

    async def _open_sandbox(self, announce: Callable[[str], None]) -> None:
        state, step = self._state, self._step()
        announce(summary := "sandbox: start")
        started = await call_holder(SandboxActivities.start_sandbox, step, summary, state)
        state.holder, state.sandbox = started.worker or state.holder, started.sandbox or state.sandbox
        raise_if_cancelled()
        if started.needs_restore:
            announce(summary := f"workspace: restore step {step.after}")
            await call_holder(SandboxActivities.restore_workspace, step, summary, state)
        self._changed()

    async def _take(
        self,
        activity: Callable[[Any, StepInput], Awaitable[StepResult]],
        summary: str,
        step: StepInput,
        keeps_wait: bool = False,
        **limits: Any,
    ) -> None:
        self._announce(summary)
        watching = None if step.hold else asyncio.create_task(self._stop_early_start_on_input(step))
        try:
            result = await call_interruptibly(activity, step, summary, self._state, self._inbox, **limits)
        except (Exception, asyncio.CancelledError):
            await cancel_and_wait([watching] if watching else [])
            raise
        await cancel_and_wait([watching] if watching else [])
        if keeps_wait:
            last = self._state.last
            result.leaves_sandbox = last.leaves_sandbox
            # If the save has found a change to review, the call goes on waiting after that review.
            result.wait = last.wait if result.call == last.call else None
        self._move_to(result)

    async def _stop_early_start_on_input(self, step: StepInput) -> None:
        """Tell the worker of a pause or a message at once, before it starts the step after this one early."""
        inbox, received = self._inbox, self._inbox.received
        await workflow.wait_condition(lambda: inbox.paused or inbox.received > received)
        with suppress(ActivityError):
            await call_holder(
                SignalActivities.hold_next_step, step, "hold the next step", self._state, activity_attempts=1
            )

    async def _all_stored(self) -> int:
        inbox = self._inbox
        await workflow.wait_condition(lambda: inbox.stored == inbox.received)
        return inbox.received

    def _announce(self, doing: str) -> None:
        self._state.doing = doing
        self._changed()
        raise_if_cancelled()

    def _step(self, **fields: Any) -> StepInput:
        state, inbox = self._state, self._inbox
        fields.setdefault("hold", inbox.paused or has_unread(state, inbox))
        fields["interrupt"] = is_interrupted(state, inbox)
        return StepInput(task=state.task, after=state.last.step, store=state.options.store, **fields)

    def _move_to(self, result: StepResult) -> None:
        state, key = self._state, result.call.key if result.call else None
        state.holder, state.sandbox = result.worker or state.holder, result.sandbox or state.sandbox
        # A call that is asked again has changed, so its earlier approval no longer counts.
        asked = {approval.call: approval for approval in result.asks} | {
            approval.call: approval for approval in state.asked if approval.call != key or not result.asks
        }
        state.asked = sorted(
            (approval for call, approval in asked.items() if key and _is_still_pending(call, key)),
            key=lambda approval: _place_of(approval.call),
        )
        if state.deadline and state.deadline[0] != key and not (key and _is_review(key)):
            if self._timer:
                self._timer.cancel()
            state.deadline = self._timer = None
        if (wait := result.wait) and wait.seconds is not None and not state.deadline:
            state.deadline = (wait.call, workflow.now() + timedelta(seconds=wait.seconds))
        if result.next not in ("tool", "attempts"):
            state.batch = []
        state.last = result.model_copy(update={"worker": None, "sandbox": None, "asks": []})
        raise_if_cancelled()


def _is_still_pending(call: str, next_call: str) -> bool:
    """Whether `call` has yet to run, given that `next_call` is next.

    Both are keys of the form "STEP.PLACE", where STEP is the step of the model's reply. PLACE is the call's
    number in that reply, or begins with `r` for a review, `v` for a check or `h` for a harness's turn.
    """
    if _is_review(call):
        return call == next_call
    (reply, _), (next_reply, next_place) = call.split("."), next_call.split(".")
    return (
        reply == next_reply
        and not next_place.startswith(("v", "h"))
        and _place_of(call) >= _place_of(next_call)
    )


def _is_review(call: str) -> bool:
    return ".r" in call


def _place_of(call: str) -> int:
    """A review comes before all of the reply's calls."""
    return -1 if _is_review(call) else int(call.partition(".")[2])
