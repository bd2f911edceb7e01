"""Undoes a step that changed protected paths, whether by its call, a merge or a background job."""

import asyncio
import shlex

from outlast.agents import prompts
from outlast.agents.protection import Protection
from outlast.core.text import preview
from outlast.engine.context import StepContext
from outlast.engine.sandboxes.overlays import homes_at
from outlast.engine.sandboxes.profile import setup_of
from outlast.storage.checkpoints.records import CallResult
from outlast.storage.snapshots import Snapshot


def needs_setup_step(ctx: StepContext) -> bool:
    """What `setup` changes is usually stored with the first call, which would then be undone for it."""
    if not (ctx.state.protected and ctx.state.pending[0].in_sandbox):
        return False
    return setup_of(ctx.sandbox.agent) not in ("", *(ctx.parent.sandbox.set_up if ctx.parent.sandbox else ()))


async def violations(ctx: StepContext, workspace: Snapshot | None) -> list[str]:
    before = ctx.parent.workspace
    if not (ctx.state.protected and workspace and workspace.id != before.id):
        return []
    return await asyncio.to_thread(_protection(ctx).violations, before, workspace)


async def undo_violations(ctx: StepContext, result: CallResult) -> CallResult:
    if not (paths := await violations(ctx, result.workspace)):
        return result
    # The sandbox is given up, which also ends any process that would change the paths again.
    sandbox = result.sandbox and result.sandbox.retired(workspace=ctx.parent.workspace.id)
    return result.but(
        is_error=True,
        workspace=None,
        home=sandbox and homes_at(ctx.parent).get(sandbox.home_key or "", Snapshot()),
        sandbox=sandbox,
        notices=(*result.notices, prompts.step_undone(paths)),
        warnings=(*result.warnings, warning(ctx, paths)),
    )


def warning(ctx: StepContext, paths: list[str]) -> str:
    return preview(f"Step {ctx.step} was undone, since it changed protected paths: {', '.join(paths)}", 160)


async def check_script(ctx: StepContext, command: str) -> str:
    """A check's command, after one that removes the caches among the protected files."""
    if not ctx.state.protected:
        return command
    caches = await asyncio.to_thread(_protection(ctx).caches, ctx.parent.workspace)
    removals = (f"{shlex.join(['rm', '-rf', '--', path])} || exit\n" for path in caches)
    return "".join(removals) + command


def _protection(ctx: StepContext) -> Protection:
    return Protection(ctx.snapshots, ctx.state.protected, lambda: ctx.head.task_store.at(0).workspace)
