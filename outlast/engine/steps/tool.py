"""The step that gives one call its result."""

import asyncio
from dataclasses import replace

from outlast.agents import prompts
from outlast.agents.tools.registry import Allowed, Refused
from outlast.core.contracts import Decided
from outlast.core.conversation import ToolCall
from outlast.core.faults import fault_point
from outlast.core.protocol import Position
from outlast.core.text import mask, preview, well_formed
from outlast.engine import transitions
from outlast.engine.runtime import Frame
from outlast.engine.steps import approvals, hooks, limits
from outlast.engine.steps.calls import call_of
from outlast.engine.steps.commands import run_command
from outlast.engine.steps.functions import earlier_result, run_function
from outlast.engine.steps.workspace import NotYet, TooEarly
from outlast.sandboxes.operations import Shell
from outlast.storage.checkpoints.records import CallRecord, Pending, Returned
from outlast.storage.checkpoints.views import call_key, position_at


class _NeedsApproval(Exception):
    def __init__(self, call: Allowed) -> None:
        self.call = call


async def run_tool(frame: Frame, ahead: int, decision: Decided | None) -> Position:
    """Settle the pending call that has `ahead` others before it. It is committed after them."""
    limits.check_before_call(frame.agent, frame.state)
    pending = frame.state.pending[ahead]
    key, call = call_key(frame.state, pending), call_of(frame, frame.head.reply, pending)
    try:
        returned = await _settle(replace(frame, decision=decision), pending, ahead, call)
    except TooEarly:
        frame = await _in_turn(frame, ahead)
        return await run_tool(frame, 0, decision) if _is_next(frame, key) else position_at(frame.parent)
    except _NeedsApproval as gate:
        frame = await _in_turn(frame, ahead)
        asks = await approvals.ask_for(frame, gate.call) if _is_next(frame, key) else []
        return position_at(frame.parent).model_copy(update={"asks": asks})

    secrets = frame.runtime.app.secret_values()
    returned = approvals.with_decision(returned.but(text=mask(returned.text, secrets)), decision)
    if returned.outcome == "unknown" and not returned.final:
        warning = preview(f"Step {frame.step + ahead}: outcome unknown: {pending.summary}", 160)
        returned = returned.but(warnings=(*returned.warnings, warning))
    if ahead and not frame.runtime.journal.cached(frame.parent.task, frame.parent.step + ahead):
        # The wait for its turn may be long, and a crash in it must not lose the result.
        await asyncio.to_thread(frame.head.archive.add_returned, key, returned.but(final=True))
        fault_point("call.outcome_stored", frame.step + ahead)
    frame = await _in_turn(frame, ahead)
    if not _is_next(frame, key):
        return position_at(frame.parent)

    state, messages = transitions.after_result(frame.runtime.app, frame.state, frame.head.reply, returned)
    head = await frame.commit(
        "tool",
        pending.summary,
        state,
        messages=messages,
        workspace=frame.parent.workspace if returned.workspace is None else returned.workspace,
        sandbox=returned.sandbox or frame.parent.sandbox,
        call=CallRecord(
            key=key, tool=preview(call.name), outcome=returned.outcome, decision=returned.decision
        ),
    )
    frame.runtime.ledger.settle(frame.parent.task, key)
    if returned.sandbox:
        await frame.runtime.sandboxes.discard_if_unused(returned.sandbox, head.checkpoint)
    return position_at(head.checkpoint)


async def _settle(frame: Frame, pending: Pending, ahead: int, call: ToolCall) -> Returned:
    key, decision = call_key(frame.state, pending), frame.decision
    if pending.source == "verify":
        check = frame.state.checks[pending.index]
        return await run_command(frame, key, Shell(script=check.command, timeout_s=check.timeout_s))

    ctx = frame.context(key, NotYet() if ahead else None)
    # Whatever says "not run" asks the ledger first: an earlier attempt may have run it under other rules.
    if decision and not decision.approved:
        rejection = Returned(text=prompts.rejected(decision), is_error=True, outcome="rejected")
        return await earlier_result(frame, key, ctx) or rejection
    if decision and decision.arguments is not None:
        call = approvals.edit(call, decision.arguments)

    screened = await frame.registry.screen(call, ctx)
    if isinstance(screened, Allowed) and screened.gated and not decision:
        if earlier := await earlier_result(frame, key, ctx):
            return earlier
        raise _NeedsApproval(screened)
    if isinstance(screened, Allowed):
        screened = await hooks.before(frame, screened, ctx)
    if isinstance(screened, Refused):
        refusal = Returned(text=well_formed(screened.reason), is_error=True, outcome="refused")
        return await earlier_result(frame, key, ctx) or refusal
    return await hooks.after(frame, screened, ctx, await _run(frame, key, ahead, screened))


async def _run(frame: Frame, key: str, ahead: int, call: Allowed) -> Returned:
    if not call.tool.in_sandbox:
        return await run_function(frame, key, ahead, call)
    operation = call.tool.function(**call.arguments)
    if isinstance(operation, Shell):
        operation.timeout_s = min(operation.timeout_s, call.tool.timeout_s)
    return await run_command(await _in_turn(frame, ahead), key, operation)


async def _in_turn(frame: Frame, ahead: int) -> Frame:
    if not ahead:
        return frame
    return replace(frame, head=await frame.runtime.journal.wait_for(frame.head, frame.parent.step + ahead))


def _is_next(frame: Frame, key: str) -> bool:
    """False if the task was ended and resumed while this call waited for its turn."""
    return bool(frame.state.pending) and call_key(frame.state, frame.state.pending[0]) == key
