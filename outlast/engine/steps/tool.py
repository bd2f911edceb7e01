"""The step that gives one call its result."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from outlast.agents import prompts
from outlast.agents.project import Briefing, mentioned_paths
from outlast.agents.registry import Allowed, Refused
from outlast.agents.tools.builtin import run_by_harness
from outlast.agents.tools.context import ToolContext
from outlast.agents.tools.waits import Delegate
from outlast.core.conversation import Message
from outlast.core.errors import Error
from outlast.core.faults import fault_point
from outlast.core.protocol import Wait
from outlast.core.text import mask, preview, well_formed
from outlast.engine import transitions
from outlast.engine.context import StepContext
from outlast.engine.outcomes import NeedsApproval, StepOutcome
from outlast.engine.sandboxes.commands import SandboxTooOld
from outlast.engine.steps import approvals, hooks, limits, prepare, protect, required_tools, review, waits
from outlast.engine.steps.calls import call_of, screen
from outlast.engine.steps.delegate import delegate
from outlast.engine.steps.handoff import add_manifest
from outlast.engine.steps.harness.operation import go_on, harness_of
from outlast.engine.steps.harness.result import Taken, take
from outlast.engine.steps.save import retire, run_setup
from outlast.engine.workspace import NotYet, TooEarly
from outlast.sandboxes.operations import Shell
from outlast.storage.checkpoints.child_ids import unmerged_key
from outlast.storage.checkpoints.records import CallRecord, CallResult, Candidate, Checkpoint, Pending
from outlast.storage.checkpoints.views import call_key, review_key, side_by_side
from outlast.storage.snapshots import Snapshot

MAX_DELEGATED_AT_ONCE = 32

Ran = CallResult | Wait | SandboxTooOld
"""What comes of running a call: its result, or what has to happen before it can have one."""


async def run_tool(ctx: StepContext) -> StepOutcome:
    if ctx.decision:
        await approvals.store_decision(ctx, ctx.decision)
    if candidate := ctx.parent.candidate:
        is_decided = ctx.decision or ctx.interrupted.is_set()
        return await (_end_review(ctx, candidate) if is_decided else review.ask(ctx, candidate))

    limits.check_before_call(ctx.agent, ctx.state)
    pending = ctx.state.pending[0]
    key = call_key(ctx.state, pending)
    if pending.in_sandbox and prepare.is_due(ctx):
        return await prepare.prepare(ctx)
    if protect.needs_setup_step(ctx):
        return await run_setup(ctx, key)
    settled = (await _run_in_parallel(ctx) if pending.parallel else None) or await _settle(ctx, pending)
    if isinstance(settled, SandboxTooOld):
        return await retire(ctx)
    if not isinstance(settled, CallResult):
        return settled

    result = await protect.undo_violations(ctx, _for_the_model(ctx, pending, settled))
    if candidate := await review.candidate_of_call(ctx, result):
        files = _files_of(result.but(workspace=None))
        summary, call = f"waits for a review: {pending.summary}", _record_of(ctx, result)
        return ctx.checkpoint("sandbox", summary, ctx.state, call=call, candidate=candidate, **files)
    return await _with_result(ctx, result)


async def _end_review(ctx: StepContext, candidate: Candidate) -> Checkpoint:
    result = (await review.decided(ctx, candidate)).but(decision=ctx.decision)
    if candidate.result:
        return await _with_result(ctx, result)
    state = ctx.state.but(notices=(*ctx.state.notices, *result.notices))
    call = CallRecord(
        key=review_key(ctx.state, candidate), tool="review", outcome="ran", decision=ctx.decision
    )
    summary = f"{'undid' if result.is_error else 'kept'} what background jobs had changed"
    return ctx.checkpoint("sandbox", summary, state, call=call, candidate=None, **_files_of(result))


async def _with_result(ctx: StepContext, result: CallResult) -> Checkpoint:
    """The checkpoint that gives the first pending call its result."""
    pending, interrupted = ctx.state.pending[0], ctx.interrupted.is_set()
    if pending.source == "harness" or call_of(ctx, ctx.head.reply, pending).built_in:
        taken = take(ctx, result)
    else:
        taken = Taken(
            *transitions.after_result(ctx.app, ctx.state, ctx.head.reply, result, interrupted=interrupted)
        )
    state, messages = taken.state, taken.messages
    # Project instructions come after a reply's last result, never between two. A harness reads them by
    # itself.
    if not (state.pending or ctx.agent.harness) and pending.source != "verify":
        messages += await _brief(ctx, result.workspace or ctx.parent.workspace)
    state, workspace, described = await add_manifest(ctx, state, result.workspace or ctx.parent.workspace)
    result, messages = result.but(workspace=workspace), (*messages, *described)
    if state.mounts != ctx.state.mounts and (sandbox := result.sandbox or ctx.parent.sandbox):
        result = result.but(sandbox=sandbox.retired())  # A sandbox gets its mounts when it is made.
    fields = {"messages": messages, "call": _record_of(ctx, result), "candidate": None, **_files_of(result)}
    return ctx.checkpoint(
        taken.kind, taken.summary or pending.summary, state, relayed=taken.relayed, **fields
    )


def _record_of(ctx: StepContext, result: CallResult) -> CallRecord:
    pending = ctx.state.pending[0]
    tool = harness_of(ctx) if pending.source == "harness" else call_of(ctx, ctx.head.reply, pending)
    return CallRecord(
        key=call_key(ctx.state, pending),
        tool=preview(tool.name),
        outcome=result.outcome,
        decision=result.decision,
        child=result.child,
    )


def _files_of(result: CallResult) -> dict[str, Any]:
    return {name: value for name in ("workspace", "home", "sandbox") if (value := getattr(result, name))}


async def _brief(ctx: StepContext, workspace: Snapshot) -> tuple[Message, ...]:
    """The instructions and skills of the directories in which the model has begun to work."""
    if not (workspace.files and (paths := mentioned_paths(ctx.head.reply))):
        return ()
    briefing = Briefing(ctx.snapshots, workspace, ctx.head.context, ctx.app.secret_values())
    return tuple(await asyncio.to_thread(briefing.for_paths, paths))


async def _run_in_parallel(ctx: StepContext) -> CallResult | None:
    """Start the calls that may run beside this one. Returns this one's result if it was started that way."""
    calls, (first, *others) = ctx.calls, side_by_side(ctx.state)
    own = calls[call_key(ctx.state, first)]
    if not own.turn.done():
        own.turn.set_result(ctx.parent.workspace)
    for ahead, pending in enumerate(others, 1):
        call = calls[call_key(ctx.state, pending)]
        call.in_parallel = call.in_parallel or asyncio.ensure_future(_settle_ahead(ctx, pending, ahead))
    return await asyncio.shield(own.in_parallel) if own.in_parallel else None


async def _settle_ahead(ctx: StepContext, pending: Pending, ahead: int) -> CallResult | None:
    """Run a call in parallel.

    Returns None if it must run in order; its own step then joins what has started.
    """
    key, ctx = (
        call_key(ctx.state, pending),
        replace(ctx, input=ctx.input.model_copy(update={"decision": None})),
    )
    try:
        result = await _settle(ctx, pending, ahead)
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


async def _settle(ctx: StepContext, pending: Pending, ahead: int = 0) -> Ran | NeedsApproval | Checkpoint:
    """Screen the call and run it. `ahead` is how many calls before it may still be running."""
    key, decision = call_key(ctx.state, pending), ctx.decision
    if pending.source == "harness":
        return await go_on(ctx, key)
    if pending.source == "verify":
        check = ctx.state.checks[pending.index]
        script = await protect.check_script(ctx, check.command)
        return await ctx.sandbox.run(key, Shell(script=script, timeout_s=check.timeout_s))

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
        return await delegate(ctx, key, wanted, partial(_later_delegations, ctx))
    if call.tool.waits:
        polled = await waits.poll(ctx, key, wanted)
        is_cut_short = isinstance(polled, Wait) and ctx.interrupted.is_set()
        return CallResult(text=prompts.WAIT_INTERRUPTED) if is_cut_short else polled
    if isinstance(wanted, Shell):
        wanted.timeout_s = min(wanted.timeout_s, call.tool.timeout_s)
    # An `after` hook may be there to redact the output, and it sees that only at the end.
    return await ctx.sandbox.run(key, wanted, live=not (call.tool.after or ctx.agent.after_tool))


async def _later_delegations(ctx: StepContext) -> dict[str, Delegate]:
    """The `delegate` calls that follow this one. Any other call ends the list, since it may change files."""
    calls = {}
    for pending in ctx.state.pending[1:MAX_DELEGATED_AT_ONCE]:
        key = call_key(ctx.state, pending)
        screened = await screen(ctx, call_of(ctx, ctx.head.reply, pending), ctx.tool_context(key))
        if isinstance(screened, Refused):
            continue
        wanted = screened.tool.function(**screened.arguments) if screened.tool.waits else None
        if screened.gated or not isinstance(wanted, Delegate):
            break
        if isinstance(await hooks.before(ctx, screened, ctx.tool_context(key)), Allowed):
            calls[key] = wanted
    return calls


def _for_the_model(ctx: StepContext, pending: Pending, result: CallResult, ahead: int = 0) -> CallResult:
    result = result.but(text=mask(result.text, ctx.app.secret_values()))
    if result.outcome == "unknown" and not result.final:
        warning = preview(f"Step {ctx.step + ahead}: outcome unknown: {pending.summary}", 160)
        result = result.but(warnings=(*result.warnings, warning))
    return approvals.with_decision(result, ctx.decision)
