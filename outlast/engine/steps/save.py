"""The step that checkpoints a sandbox once more, before it is given up."""

from collections.abc import Sequence
from contextlib import suppress

from outlast.agents import prompts
from outlast.core.error_kinds import BAD_SNAPSHOT, WORKSPACE_LIMIT
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.engine.context import StepContext, StepOutcome
from outlast.engine.sandboxes.lease import SandboxState
from outlast.engine.sandboxes.profile import profile_of
from outlast.engine.steps import protect
from outlast.engine.transitions import with_warnings
from outlast.sandboxes.guest_client import HOME, TEMPORARY, Stale, Superseded
from outlast.sandboxes.operations import Sync
from outlast.sandboxes.provider import SandboxLost
from outlast.storage.checkpoints.records import Checkpoint


async def save(ctx: StepContext) -> StepOutcome:
    """Commits only if something has changed."""
    processes_alive = False
    # A sandbox that is gone, or that holds a command of a dropped step, has nothing to save.
    with suppress(SandboxLost, Stale, Superseded):
        try:
            after, warnings = await _sync_what_fits(ctx)
        except OutlastError as error:
            warning = _too_much("What background processes wrote was", error)
            return _not_saved(ctx, warning, notice=warning)
        if after and (warnings or _differs(after, ctx.parent)):
            if paths := await protect.violations(ctx, after.workspace):
                return _not_saved(ctx, protect.warning(ctx, paths), notice=prompts.jobs_undone(paths))
            state = with_warnings(ctx.state, warnings)
            return ctx.checkpoint("sandbox", "saved the sandbox", state, **after._asdict())
        processes_alive = after is not None and after.sandbox.processes_alive
    await ctx.session.charges.store(ctx.parent.step)
    return ctx.unfinished(processes_alive=processes_alive, unsaved=processes_alive, sandbox=None)


async def retire(ctx: StepContext) -> Checkpoint:
    """Save the sandbox and give it up, in place of a call. That call then runs in a new one."""
    await ctx.confirmed()
    saved = await save(ctx)
    if not isinstance(saved, Checkpoint):
        saved = ctx.checkpoint("sandbox", "saved the sandbox", ctx.state)
    return saved.but(sandbox=saved.sandbox and saved.sandbox.but(workspace_token=None, step=ctx.step))


async def _sync_what_fits(ctx: StepContext) -> tuple[SandboxState | None, list[str]]:
    """Temporary files that no snapshot can hold are left out, with a warning."""
    try:
        return await _sync(ctx, (HOME, *TEMPORARY)), []
    except OutlastError as error:
        warning = _too_much("The temporary files were", error)
    return await _sync(ctx, (HOME,)), [warning]


async def _sync(ctx: StepContext, overlays: Sequence[str]) -> SandboxState | None:
    """None if there is no sandbox that may hold more than the last checkpoint."""
    last, runtime = ctx.parent.sandbox, ctx.runtime
    # After a handoff, the sandbox is still that of the agent before.
    agents = (
        a for a in runtime.app.agents.values() if last and profile_of(a, runtime.settings) == last.profile
    )
    if not (last and last.has_unsaved_state and (agent := next(agents, None))):
        return None
    async with ctx.session.sandbox.lease_if_alive(ctx.head, agent) as lease:
        return (await lease.run(Sync(), overlays=overlays))[1] if lease else None


def _differs(after: SandboxState, parent: Checkpoint) -> bool:
    assert parent.sandbox
    # A new sandbox gets the temporary files only from a checkpoint that knows them to be current.
    restorable = {} if parent.sandbox.temporary_files else parent.sandbox.temporary
    return (after.workspace, after.home, after.sandbox.temporary) != (
        parent.workspace,
        parent.home,
        restorable,
    )


def _too_much(what: str, error: OutlastError) -> str:
    """The warning for files that no snapshot can hold. Any other error is raised."""
    if error.kind not in (WORKSPACE_LIMIT, BAD_SNAPSHOT):
        raise error
    return preview(f"{what} not saved: {error}", 160)


def _not_saved(ctx: StepContext, warning: str, notice: str) -> StepOutcome:
    """Gives the sandbox up with what it holds."""
    sandbox = ctx.parent.sandbox and ctx.parent.sandbox.but(workspace_token=None, step=ctx.step)
    state = with_warnings(ctx.state.but(notices=(*ctx.state.notices, notice)), [warning])
    return ctx.checkpoint("sandbox", warning, state, sandbox=sandbox)
