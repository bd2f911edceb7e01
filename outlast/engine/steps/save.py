"""The step that checkpoints a sandbox once more, before it is given up."""

from contextlib import suppress
from functools import partial

from outlast.agents import prompts
from outlast.core.error_kinds import BAD_SNAPSHOT, WORKSPACE_LIMIT
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.engine.context import StepContext, StepOutcome
from outlast.engine.sandboxes.profile import profile_of, secrets_of
from outlast.engine.steps import protect
from outlast.engine.transitions import with_warnings
from outlast.sandboxes.guest_client import Stale, Superseded
from outlast.sandboxes.operations import Sync
from outlast.sandboxes.provider import SandboxLost


async def save(ctx: StepContext) -> StepOutcome:
    """Commits only if something has changed."""
    processes_alive = False
    # A sandbox that is gone, or that holds a command of a dropped step, has nothing to save.
    with suppress(SandboxLost, Stale, Superseded):
        try:
            outcome = await _sync(ctx)
        except OutlastError as error:
            if error.kind not in (WORKSPACE_LIMIT, BAD_SNAPSHOT):
                raise
            warning = preview(f"What background processes wrote was not saved: {error}", 160)
            return _not_saved(ctx, warning, notice=warning)
        if not isinstance(outcome, bool):
            return outcome
        processes_alive = outcome
    await ctx.session.charges.store(ctx.parent.step)
    return ctx.unfinished(processes_alive=processes_alive, unsaved=processes_alive, sandbox=None)


async def _sync(ctx: StepContext) -> StepOutcome | bool:
    """The checkpoint if files have changed, or else whether background processes are alive."""
    last, runtime = ctx.parent.sandbox, ctx.runtime
    # After a handoff, the sandbox is still that of the agent before.
    agents = (
        a for a in runtime.app.agents.values() if last and profile_of(a, runtime.settings) == last.profile
    )
    if not (last and last.has_unsaved_state and (agent := next(agents, None))):
        return False
    async with ctx.session.sandbox.lease_if_alive(ctx.head, agent) as lease:
        if lease is None:
            return False
        ran = await lease.guest.run(
            step=ctx.step,
            holds=lease.workspace_token,
            operation=Sync(),
            store=partial(runtime.snapshots.extend, ctx.task, ctx.parent.workspace),
            secrets=secrets_of(agent),
            on_output=lambda _: None,
        )
    if ran.stored.id == ctx.parent.workspace.id:
        return ran.outcome.processes_alive
    if paths := await protect.violations(ctx, ran.stored):
        return _not_saved(ctx, protect.warning(ctx, paths), notice=prompts.jobs_undone(paths))
    sandbox = lease.record(ran.workspace_token, ran.stored, outcome=ran.outcome)
    return ctx.checkpoint("sandbox", "saved the sandbox", ctx.state, workspace=ran.stored, sandbox=sandbox)


def _not_saved(ctx: StepContext, warning: str, notice: str) -> StepOutcome:
    """Gives the sandbox up with what it holds."""
    sandbox = ctx.parent.sandbox and ctx.parent.sandbox.but(workspace_token=None, step=ctx.step)
    state = with_warnings(ctx.state.but(notices=(*ctx.state.notices, notice)), [warning])
    return ctx.checkpoint("sandbox", warning, state, sandbox=sandbox)
