"""The steps that checkpoint a sandbox and run no call: before it is given up, and after its setup."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from outlast.agents import prompts
from outlast.core.error_kinds import BAD_SNAPSHOT, WORKSPACE_LIMIT
from outlast.core.errors import OutlastError
from outlast.core.text import warning_line
from outlast.engine.context import StepContext
from outlast.engine.outcomes import NothingToSave, StepOutcome
from outlast.engine.sandboxes.commands import SandboxTooOld
from outlast.engine.sandboxes.lease import SandboxState
from outlast.engine.steps import protect, review
from outlast.engine.transitions import with_warnings
from outlast.sandboxes.guest_client import HOME, TEMPORARY, Superseded
from outlast.sandboxes.operations import Sync
from outlast.sandboxes.provider import SandboxLost
from outlast.storage.checkpoints.checkpoint import Checkpoint


async def save(ctx: StepContext) -> StepOutcome:
    """Save what the sandbox has beyond the last checkpoint.

    There is no new checkpoint if nothing has changed.
    """
    processes_alive = False
    # A sandbox that is gone, or that another worker has taken further, has nothing to save.
    with suppress(SandboxLost, Superseded):
        try:
            after, warnings = await _sync_what_fits(ctx)
        except OutlastError as error:
            warning = _too_much("What background processes wrote was", error)
            return _not_saved(ctx, warning, notice=warning)
        if after and (warnings or _differs(after, ctx.parent)):
            return await _keep(ctx, after, warnings)
        processes_alive = after is not None and after.sandbox.processes_alive
    await ctx.charges.store(ctx.parent)
    return NothingToSave(processes_alive)


async def retire(ctx: StepContext) -> Checkpoint:
    """Save the sandbox and give it up, in place of a call. That call then runs in a new one."""
    saved = await ctx.effects.perform(save, ctx)
    if not isinstance(saved, Checkpoint):
        saved = ctx.checkpoint("sandbox", "saved the sandbox", ctx.state)
    return saved.but(sandbox=saved.sandbox and saved.sandbox.retired(step=ctx.step))


async def run_setup(ctx: StepContext, key: str) -> Checkpoint:
    """Only start the sandbox, and store what the agent's setup commands changed."""
    result = await ctx.sandbox.run(key, Sync())
    if isinstance(result, SandboxTooOld):
        return await retire(ctx)
    if result.is_error:
        raise OutlastError("setup_failed", f"What the setup commands did cannot be kept. {result.text}")
    state = with_warnings(ctx.state.but(notices=(*ctx.state.notices, *result.notices)), result.warnings)
    files: dict[str, Any] = {"workspace": result.workspace, "home": result.home, "sandbox": result.sandbox}
    return ctx.checkpoint("sandbox", "ran the setup commands", state, **files)


async def _keep(ctx: StepContext, after: SandboxState, warnings: list[str]) -> Checkpoint:
    """The checkpoint with the sandbox's files.

    `protect` and `review` apply to background jobs as to calls.
    """
    if paths := await protect.violations(ctx, after.workspace):
        return _not_saved(ctx, protect.warning(ctx, paths), notice=prompts.jobs_undone(paths))
    state, files = with_warnings(ctx.state, warnings), after._asdict()
    if candidate := await review.candidate_of_jobs(ctx, after.workspace):
        if candidate.step == ctx.step and ctx.input.state != "running":
            notice = prompts.change_rejected(candidate.paths, None, by_jobs=True)
            return _not_saved(ctx, warning_line(f"The task ended before a review. {notice}"), notice)
        files |= {"workspace": ctx.parent.workspace, "candidate": candidate}
    return ctx.checkpoint("sandbox", "saved the sandbox", state, **files)


async def _sync_what_fits(ctx: StepContext) -> tuple[SandboxState | None, list[str]]:
    """Read the sandbox's changes. Temporary files that no snapshot can hold are left out, with a warning."""
    # During a review, the sandbox's changes are those since the candidate.
    newest = ctx.parent.but(workspace=ctx.parent.newest_workspace)
    sandbox = replace(ctx, head=replace(ctx.head, checkpoint=newest)).sandbox
    try:
        return await sandbox.read_unsaved((HOME, *TEMPORARY)), []
    except OutlastError as error:
        warning = _too_much("The temporary files were", error)
    return await sandbox.read_unsaved((HOME,)), [warning]


def _differs(after: SandboxState, parent: Checkpoint) -> bool:
    assert parent.sandbox
    # A new sandbox gets the temporary files only from a checkpoint that knows them to be current.
    restorable = {} if parent.sandbox.temporary_files else parent.sandbox.temporary
    return (after.workspace, after.home, after.sandbox.temporary) != (
        parent.newest_workspace,
        parent.home,
        restorable,
    )


def _too_much(what: str, error: OutlastError) -> str:
    """The warning for files that no snapshot can hold. Any other error is raised."""
    if error.kind not in (WORKSPACE_LIMIT, BAD_SNAPSHOT):
        raise error
    return warning_line(f"{what} not saved: {error}")


def _not_saved(ctx: StepContext, warning: str, notice: str) -> Checkpoint:
    """A checkpoint that retires the sandbox and drops its unsaved files."""
    sandbox = ctx.parent.sandbox and ctx.parent.sandbox.retired(step=ctx.step)
    state = with_warnings(ctx.state.but(notices=(*ctx.state.notices, notice)), [warning])
    return ctx.checkpoint("sandbox", warning, state, sandbox=sandbox)
