"""The step that gives one call its result."""

import asyncio
from dataclasses import replace

from outlast.agents import prompts
from outlast.agents.tools.registry import Allowed, Refused
from outlast.core.contracts import Decided
from outlast.core.conversation import ToolCall
from outlast.core.faults import fault_point
from outlast.core.protocol import StepResult
from outlast.core.text import mask, preview, well_formed
from outlast.engine import transitions
from outlast.engine.runtime import StepContext
from outlast.engine.steps import approvals, hooks, limits
from outlast.engine.steps.calls import call_of
from outlast.engine.steps.commands import run_command
from outlast.engine.steps.functions import earlier_result, run_function
from outlast.engine.steps.workspace import NotYet, TooEarly
from outlast.sandboxes.operations import Shell
from outlast.storage.checkpoints.records import CallRecord, CallResult, Pending
from outlast.storage.checkpoints.views import call_key, result_at


class _NeedsApproval(Exception):
    def __init__(self, call: Allowed) -> None:
        self.call = call


async def run_tool(ctx: StepContext, ahead: int, decision: Decided | None) -> StepResult:
    """Settle the pending call that has `ahead` others before it. It is committed after them."""
    limits.check_before_call(ctx.agent, ctx.state)
    pending = ctx.state.pending[ahead]
    key, call = call_key(ctx.state, pending), call_of(ctx, ctx.head.reply, pending)
    try:
        result = await _settle(replace(ctx, decision=decision), pending, ahead, call)
    except TooEarly:
        ctx = await _in_turn(ctx, ahead)
        return await run_tool(ctx, 0, decision) if _is_next(ctx, key) else result_at(ctx.parent)
    except _NeedsApproval as gate:
        ctx = await _in_turn(ctx, ahead)
        asks = await approvals.ask_for(ctx, gate.call) if _is_next(ctx, key) else []
        return result_at(ctx.parent).model_copy(update={"asks": asks})

    secrets = ctx.runtime.app.secret_values()
    result = approvals.with_decision(result.but(text=mask(result.text, secrets)), decision)
    if result.outcome == "unknown" and not result.final:
        warning = preview(f"Step {ctx.step + ahead}: outcome unknown: {pending.summary}", 160)
        result = result.but(warnings=(*result.warnings, warning))
    if ahead and not ctx.runtime.checkpoints.cached(ctx.parent.task, ctx.parent.step + ahead):
        # The wait for its turn may be long, and a crash in it must not lose the result.
        await asyncio.to_thread(ctx.head.task_store.add_call_result, key, result.but(final=True))
        fault_point("call.outcome_stored", ctx.step + ahead)
    ctx = await _in_turn(ctx, ahead)
    if not _is_next(ctx, key):
        return result_at(ctx.parent)

    state, messages = transitions.after_result(ctx.runtime.app, ctx.state, ctx.head.reply, result)
    head = await ctx.commit(
        "tool",
        pending.summary,
        state,
        messages=messages,
        workspace=ctx.parent.workspace if result.workspace is None else result.workspace,
        sandbox=result.sandbox or ctx.parent.sandbox,
        call=CallRecord(key=key, tool=preview(call.name), outcome=result.outcome, decision=result.decision),
    )
    ctx.runtime.in_flight.settle(ctx.parent.task, key)
    if result.sandbox:
        await ctx.runtime.sandboxes.discard_if_unused(result.sandbox, head.checkpoint)
    return result_at(head.checkpoint)


async def _settle(ctx: StepContext, pending: Pending, ahead: int, call: ToolCall) -> CallResult:
    key, decision = call_key(ctx.state, pending), ctx.decision
    if pending.source == "verify":
        check = ctx.state.checks[pending.index]
        return await run_command(ctx, key, Shell(script=check.command, timeout_s=check.timeout_s))

    tool_ctx = ctx.context(key, NotYet() if ahead else None)
    # Whatever says "not run" asks the ledger first: an earlier attempt may have run it under other rules.
    if decision and not decision.approved:
        rejection = CallResult(text=prompts.rejected(decision), is_error=True, outcome="rejected")
        return await earlier_result(ctx, key, tool_ctx) or rejection
    if decision and decision.arguments is not None:
        call = approvals.edit(call, decision.arguments)

    screened = await ctx.registry.screen(call, tool_ctx)
    if isinstance(screened, Allowed) and screened.gated and not decision:
        if earlier := await earlier_result(ctx, key, tool_ctx):
            return earlier
        raise _NeedsApproval(screened)
    if isinstance(screened, Allowed):
        screened = await hooks.before(ctx, screened, tool_ctx)
    if isinstance(screened, Refused):
        refusal = CallResult(text=well_formed(screened.reason), is_error=True, outcome="refused")
        return await earlier_result(ctx, key, tool_ctx) or refusal
    return await hooks.after(ctx, screened, tool_ctx, await _run(ctx, key, ahead, screened))


async def _run(ctx: StepContext, key: str, ahead: int, call: Allowed) -> CallResult:
    if not call.tool.in_sandbox:
        return await run_function(ctx, key, ahead, call)
    operation = call.tool.function(**call.arguments)
    if isinstance(operation, Shell):
        operation.timeout_s = min(operation.timeout_s, call.tool.timeout_s)
    return await run_command(await _in_turn(ctx, ahead), key, operation)


async def _in_turn(ctx: StepContext, ahead: int) -> StepContext:
    if not ahead:
        return ctx
    return replace(ctx, head=await ctx.runtime.checkpoints.wait_for(ctx.head, ctx.parent.step + ahead))


def _is_next(ctx: StepContext, key: str) -> bool:
    """False if the task was ended and resumed while this call waited for its turn."""
    return bool(ctx.state.pending) and call_key(ctx.state, ctx.state.pending[0]) == key
