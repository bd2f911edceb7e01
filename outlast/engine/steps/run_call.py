"""How a call gets its result: guardrails, approval, hooks, and then the tool. `tool.py` records it."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from outlast.agents import prompts
from outlast.agents.registry import Allowed, Refused
from outlast.agents.tools.builtin import run_by_harness
from outlast.agents.tools.context import ToolContext
from outlast.agents.tools.waits import Delegate
from outlast.core.errors import Error
from outlast.core.faults import fault_point
from outlast.core.protocol import Wait
from outlast.core.text import mask, warning_line, well_formed
from outlast.engine.context import StepContext
from outlast.engine.outcomes import NeedsApproval
from outlast.engine.sandboxes.commands import SandboxTooOld
from outlast.engine.steps import approvals, hooks, protect, required_tools, waits
from outlast.engine.steps.calls import call_of, screen
from outlast.engine.steps.delegate import delegate
from outlast.engine.steps.harness.operation import go_on
from outlast.engine.workspace import NotYet, TooEarly
from outlast.sandboxes.operations import Shell
from outlast.storage.checkpoints.checkpoint import CallResult, Checkpoint
from outlast.storage.checkpoints.child_ids import unmerged_key
from outlast.storage.checkpoints.state import Pending
from outlast.storage.checkpoints.views import call_key, side_by_side

Ran = CallResult | Wait | SandboxTooOld
"""What comes of running a call: its result, or what has to happen before it can have one."""


async def run_call(ctx: StepContext, pending: Pending) -> Ran | NeedsApproval | Checkpoint:
    """Run or join the first pending call, and start those that may run beside it.

    A result is ready for the model: its secrets are masked. Only a harness's turn gives a checkpoint.
    """
    in_parallel = await _run_in_parallel(ctx) if pending.parallel else None
    ran = in_parallel or await _screen_and_run(ctx, pending)
    return _for_the_model(ctx, pending, ran) if isinstance(ran, CallResult) else ran


async def _run_in_parallel(ctx: StepContext) -> CallResult | None:
    """Start the calls that may run beside this one. Returns this one's result if it was started that way."""
    calls, (first, *others) = ctx.calls, side_by_side(ctx.state)
    own = calls[call_key(ctx.state, first)]
    if not own.turn.done():
        own.turn.set_result(ctx.parent.workspace)
    for ahead, pending in enumerate(others, 1):
        call = calls[call_key(ctx.state, pending)]
        call.in_parallel = call.in_parallel or asyncio.ensure_future(_result_ahead(ctx, pending, ahead))
    return await asyncio.shield(own.in_parallel) if own.in_parallel else None


async def _result_ahead(ctx: StepContext, pending: Pending, ahead: int) -> CallResult | None:
    """Run a call in parallel.

    Returns None if it must run in order; its own step then joins what has started.
    """
    key = call_key(ctx.state, pending)
    # The step's decision is for its own call, and must not approve this one.
    ctx = replace(ctx, input=ctx.input.model_copy(update={"decision": None}))
    try:
        result = await _screen_and_run(ctx, pending, ahead)
    except (TooEarly, Error):
        return None
    if not isinstance(result, CallResult):
        return None
    result = _for_the_model(ctx, pending, result, ahead).but(final=True)
    if not ctx.calls[key].turn.done():
        # The call's own step may be far off, and a crash before then must not lose the result.
        with suppress(Error):
            await asyncio.to_thread(ctx.head.task_store.add_call_result, key, result)
            fault_point("call.outcome_stored", ctx.step + ahead)
    return result


async def _screen_and_run(
    ctx: StepContext, pending: Pending, ahead: int = 0
) -> Ran | NeedsApproval | Checkpoint:
    """Screen the call and run it. `ahead` is how many calls before it may still be running."""
    key, decision = call_key(ctx.state, pending), ctx.decision
    if pending.source == "harness":
        return await go_on(ctx, key)
    if pending.source == "verify":
        return await ctx.sandbox.run(key, await protect.command_of(ctx, ctx.state.checks[pending.index]))

    call, tool_ctx = call_of(ctx, ctx.head.reply, pending), ctx.tool_context(key, NotYet() if ahead else None)
    # An earlier activity attempt may have run this call under other rules. So each path below looks for its
    # result before it reports the call as not run.
    if decision and not decision.approved:
        rejection = CallResult(text=prompts.rejected(decision), is_error=True, outcome="rejected")
        return await _earlier_result(ctx, key, tool_ctx) or rejection
    asked = call
    if decision and decision.arguments is not None:
        call = approvals.edit(call, decision.arguments)

    await required_tools.for_call(ctx, pending, call)
    screened = await screen(ctx, call, tool_ctx)
    if isinstance(screened, Allowed) and _is_called_off(ctx, key, screened):
        not_run = CallResult(text=prompts.NOT_RUN, is_error=True, outcome="refused")
        return await _earlier_result(ctx, key, tool_ctx) or not_run
    if isinstance(screened, Allowed) and approvals.must_ask(ctx, screened):
        # A new approval runs the model's own arguments, so it must not show an earlier one's edit.
        screened = screened if call is asked else await screen(ctx, asked, tool_ctx)
        if isinstance(screened, Allowed):
            return await _earlier_result(ctx, key, tool_ctx) or await approvals.ask_for(ctx, screened)
    if isinstance(screened, Allowed) and not _is_under_way(ctx, key):
        screened = await hooks.before(ctx, screened, tool_ctx)
    if isinstance(screened, Refused):
        refusal = CallResult(text=well_formed(screened.reason), is_error=True, outcome="refused")
        return await _earlier_result(ctx, key, tool_ctx) or refusal
    with ctx.tracer.tool(ctx.head, call) as span:
        result = await _run(ctx, key, ahead, screened)
        if isinstance(result, CallResult):
            result = await hooks.after(ctx, screened, tool_ctx, result)
        span.returned(result if isinstance(result, CallResult) else None)
    return result


async def _earlier_result(ctx: StepContext, key: str, tool_ctx: ToolContext) -> CallResult | None:
    """What an earlier try at the step made of a call that is not to run now, with its hooks run."""
    result, call = await ctx.calls.earlier(key), ctx.calls.started_as(key)
    return await hooks.after(ctx, call, tool_ctx, result) if result and call else result


def _is_under_way(ctx: StepContext, key: str) -> bool:
    """Whether the call has begun already.

    A call that waits runs again, but its `before` hooks run only once.
    """
    return ctx.input.waited or _has_child(ctx, key)


def _has_child(ctx: StepContext, key: str) -> bool:
    return any(unmerged_key(ctx.parent, child.id) == key for child in ctx.input.children)


def _is_called_off(ctx: StepContext, key: str, call: Allowed) -> bool:
    """Whether an interrupt keeps the call from starting.

    Only the guest knows whether a command has already started, so commands are left for it to decide.
    """
    may_be_running = call.tool.in_sandbox and not approvals.must_ask(ctx, call)
    return ctx.interrupted.is_set() and not (may_be_running or ctx.input.waited or _has_child(ctx, key))


async def _run(ctx: StepContext, key: str, ahead: int, call: Allowed) -> Ran:
    if call.tool.function is run_by_harness:
        return CallResult(text="")  # The harness runs the call when it is given the reply.
    if not (call.tool.in_sandbox or call.tool.waits):
        workspace, tool_context = None if ahead else ctx.parent.workspace, partial(ctx.tool_context, key)
        step = ctx.step + ahead
        return await ctx.calls.run(ctx.effects, key, step, call, ctx.decision, tool_context, workspace)
    if ahead:
        raise TooEarly
    wanted = call.tool.function(**call.arguments)
    if isinstance(wanted, Delegate):
        return await delegate(ctx, key, wanted)
    if call.tool.waits:
        polled = await waits.poll(ctx, key, wanted)
        is_cut_short = isinstance(polled, Wait) and ctx.interrupted.is_set()
        return CallResult(text=prompts.WAIT_INTERRUPTED) if is_cut_short else polled
    if isinstance(wanted, Shell):
        wanted.timeout_s = min(wanted.timeout_s, call.tool.timeout_s)
    # An `after` hook may be there to redact the output, and it sees that only at the end.
    return await ctx.sandbox.run(key, wanted, live=not (call.tool.after or ctx.agent.after_tool))


def _for_the_model(ctx: StepContext, pending: Pending, result: CallResult, ahead: int = 0) -> CallResult:
    result = result.but(text=mask(result.text, ctx.app.secret_values()))
    if result.outcome == "unknown" and not result.final:
        warning = warning_line(f"Step {ctx.step + ahead}: outcome unknown: {pending.summary}")
        result = result.but(warnings=(*result.warnings, warning))
    return approvals.with_decision(result, ctx.decision)
