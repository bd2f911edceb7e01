"""The tool `delegate`: sub-agents work on forks of the workspace, and each call merges one of them."""

import asyncio
import json

from outlast.agents import prompts
from outlast.agents.registry import Allowed, Refused
from outlast.agents.tools.waits import Delegate
from outlast.core.contracts import Child
from outlast.core.error_kinds import WORKSPACE_LIMIT
from outlast.core.errors import OutlastError
from outlast.core.protocol import ChildStart, Wait
from outlast.core.text import clip, warning_line
from outlast.engine.context import StepContext
from outlast.engine.steps import child_tasks, hooks
from outlast.engine.steps.calls import call_of, screen
from outlast.storage.checkpoints.checkpoint import CallResult
from outlast.storage.checkpoints.child_ids import child_id
from outlast.storage.checkpoints.records import Origin, Request
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import call_key

MAX_DEPTH = 3
MAX_ANSWER_CHARACTERS = 40_000
MAX_DELEGATED_AT_ONCE = 32


async def delegate(ctx: StepContext, key: str, call: Delegate) -> CallResult | Wait:
    if call.agent not in ctx.agent.subagent_names:
        names = ", ".join(ctx.agent.subagent_names)
        return CallResult(text=f"{ctx.agent.name} can only delegate to: {names}.", is_error=True)
    if ctx.head.request.depth >= MAX_DEPTH:
        return CallResult(text=prompts.too_deep(MAX_DEPTH), is_error=True)

    batch = [child.id for child in ctx.input.children]
    if (own := child_id(ctx.parent, call.agent, key)) not in batch:
        later = await _later_delegations(ctx)
        calls = {key: call} | {k: c for k, c in later.items() if c.agent in ctx.agent.subagent_names}
        return Wait(call=key, children=await ctx.effects.perform(asyncio.to_thread, _prepare, ctx, calls))
    if (
        own == batch[0]
        and not ctx.interrupted.is_set()
        and (starved := await asyncio.to_thread(child_tasks.restart_starved, ctx, ctx.input.children))
    ):
        return Wait(call=key, children=starved)
    return await asyncio.to_thread(_merge, ctx, key, ctx.input.children[batch.index(own)])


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


def _prepare(ctx: StepContext, calls: dict[str, Delegate]) -> list[ChildStart]:
    wanted, origin = [], Origin(task=ctx.task, step=ctx.parent.step)
    for key, call in calls.items():
        task = child_id(ctx.parent, call.agent, key)
        wanted.append(Child(id=task, agent=call.agent, title=ctx.app.preview(call.task, 120)))
    starts = child_tasks.with_shares(ctx, wanted, kept=1)  # The parent keeps a share, to review the results.
    for child, call in zip(wanted, calls.values(), strict=True):
        request = Request(task=child.id, prompt=call.task, agent=call.agent, workspaces=(origin,))
        child_tasks.add_request(ctx, request)
    return starts


def _merge(ctx: StepContext, key: str, child: Child) -> CallResult:
    task_store = TaskStore(ctx.store, child.id)
    progress = child_tasks.progress_of(ctx.store, child.id)
    warnings = _warnings_of(task_store, progress)
    result = CallResult(text="", is_error=True, child=child.id, usage=progress.usage, warnings=warnings)
    if child.step is None:
        cause = child.error.message if child.error else "It was cancelled."
        warning = warning_line(f"Sub-agent {child.id} did not complete: {cause}")
        return result.but(text=prompts.child_failed(child.id, cause), warnings=(*warnings, warning))

    last = task_store.at(child.step)  # This may not be its latest step, if a person has resumed it.
    assert last.state.answer, "A task that has completed has an answer"
    [answer] = last.state.answer
    answer = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
    answer = clip(answer, MAX_ANSWER_CHARACTERS)
    base = task_store.at(0).workspace
    label = f"{child.agent}-{key.replace('.', '-')}"
    try:
        merged = ctx.snapshots.merge(
            ctx.task, base, ctx.parent.workspace, last.workspace, label, in_use=ctx.parent.has_processes
        )
    except OutlastError as error:
        if error.kind != WORKSPACE_LIMIT:
            raise
        return result.but(text=f"{answer}\n\n{prompts.child_failed(child.id, error.message)}")
    conflicts = [*map(str, merged.conflicts)]
    if paths := ", ".join(conflict.path for conflict in merged.conflicts[:20]):
        warnings += (warning_line(f"Step {ctx.step}: merge conflict in {paths}"),)
    return result.but(
        text=prompts.child_merged(answer, merged.changed, conflicts, merged.notes),
        is_error=False,
        workspace=merged.snapshot,
        warnings=warnings,
    )


def _warnings_of(child: TaskStore, progress: child_tasks.ChildProgress) -> tuple[str, ...]:
    """A child's warnings, for its parent to show. Those that every child has at its start are left out."""
    at_start = child.at(0).state.warnings if progress.warnings else ()
    return tuple(warning_line(f"{child.task}: {each}") for each in progress.warnings if each not in at_start)
