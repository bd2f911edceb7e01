"""The step for one call. `run_call.py` gets the result, and this file makes the checkpoint of it.

Some checkpoints may have to come first: for `prepare`, for `setup`, or to replace an old sandbox. The call
then stays pending, so the workflow asks for this step again. The same step ends a review.
"""

import asyncio
from typing import Any

from outlast.agents.project import Briefing, mentioned_paths
from outlast.core.conversation import Message
from outlast.core.text import preview
from outlast.engine import transitions
from outlast.engine.context import StepContext
from outlast.engine.outcomes import StepOutcome
from outlast.engine.sandboxes.commands import SandboxTooOld
from outlast.engine.steps import approvals, limits, prepare, protect, review
from outlast.engine.steps.calls import call_of
from outlast.engine.steps.handoff import add_manifest
from outlast.engine.steps.harness.operation import harness_of
from outlast.engine.steps.harness.result import Taken, take
from outlast.engine.steps.run_call import run_call
from outlast.engine.steps.save import retire, run_setup
from outlast.storage.checkpoints.checkpoint import CallRecord, CallResult, Candidate, Checkpoint
from outlast.storage.checkpoints.views import call_key, review_key
from outlast.storage.snapshots import Snapshot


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
    ran = await run_call(ctx, pending)
    if isinstance(ran, SandboxTooOld):
        return await retire(ctx)
    if not isinstance(ran, CallResult):
        return ran

    result = await protect.undo_violations(ctx, ran)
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
    # Project instructions follow a reply's last result, never an earlier one. A harness reads them itself.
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
    briefing = Briefing(
        ctx.snapshots, workspace, ctx.head.context, ctx.app.secret_values(), ctx.agent.harness
    )
    return tuple(await asyncio.to_thread(briefing.for_paths, paths))
