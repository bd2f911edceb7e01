"""Running an operation in the sandbox, with its effect on the workspace exactly once."""

from collections.abc import Iterator
from functools import partial

from outlast.agents import prompts
from outlast.core.error_kinds import BAD_SNAPSHOT, WORKSPACE_LIMIT
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.engine.attempts import ensure_current
from outlast.engine.context import StepContext
from outlast.engine.in_flight import UNKNOWN
from outlast.engine.sandboxes.lease import Lease
from outlast.engine.sandboxes.overlays import keeps_home, keeps_temporary_files
from outlast.engine.sandboxes.profile import profile_of
from outlast.engine.sandboxes.programs import known_programs
from outlast.engine.steps.network import CommandNetwork
from outlast.engine.transitions import with_warnings
from outlast.guest.secrets import Masker, as_text
from outlast.sandboxes.guest_client import Stale
from outlast.sandboxes.operations import Operation, Outcome, Read, Shell, Sync, ViewImage
from outlast.storage.checkpoints.live import LiveOutput
from outlast.storage.checkpoints.records import CallResult, Checkpoint

MAX_LOSSES = 4
"""How often a command may take its sandbox down with it before the model is told."""


class SaveFirst(Exception):
    """The sandbox has to be replaced for its age, and holds more than the last checkpoint."""


async def run_command(ctx: StepContext, key: str, operation: Operation, *, live: bool = True) -> CallResult:
    """With `live`, watchers see the output while it runs."""
    step, losses = ctx.session.sandbox.losses
    if step == ctx.step and losses >= MAX_LOSSES:
        return await ctx.session.calls.earlier(key) or CallResult(
            text=prompts.SANDBOX_KEEPS_DYING, is_error=True
        )
    is_unsaved = ctx.parent.sandbox and ctx.parent.sandbox.has_unsaved_state
    if is_unsaved and await ctx.session.sandbox.is_too_old(
        ctx.parent, ctx.sandbox_agent, _duration_s(operation)
    ):
        raise SaveFirst
    try:
        return await _run(ctx, key, operation, live, reuse=True)
    except Stale:
        await ctx.confirmed()  # Only then may this worker replace the sandbox.
        return await _run(ctx, key, operation, live, reuse=False)


async def run_setup(ctx: StepContext, key: str) -> Checkpoint:
    """A step that only starts the sandbox, and stores what the agent's setup commands changed."""
    result = await run_command(ctx, key, Sync())
    if result.is_error:
        raise OutlastError("setup_failed", f"What the setup commands did cannot be kept. {result.text}")
    state = with_warnings(ctx.state.but(notices=(*ctx.state.notices, *result.notices)), result.warnings)
    files = {"workspace": result.workspace, "home": result.home, "sandbox": result.sandbox}
    return ctx.checkpoint("sandbox", "ran the setup commands", state, **files)


async def _run(ctx: StepContext, key: str, operation: Operation, live: bool, reuse: bool) -> CallResult:
    network = CommandNetwork(ctx, key, operation)
    marked = network.may_write_unseen or _may_write_to_a_mount(ctx, operation)
    if marked or (ctx.sandbox_agent.sandbox_config.setup and network.has_hosts):
        await ctx.confirmed()
    # A mark names the one guest that may run the command, so that guest must be known to be alive.
    leasing = ctx.session.sandbox.lease(
        ctx.head, ctx.sandbox_agent, command_s=_duration_s(operation), reuse=reuse, confirm=marked
    )
    async with leasing as lease:
        notices = (_new_sandbox_notice(ctx),) if lease.replaces_another else ()
        result = None
        if not marked or await ctx.session.calls.claim(key, ctx.step, lease.guest.guest_id, ctx.decision):
            if marked:
                await ensure_current()
            result = await network.run(lease, partial(_carry_out, ctx, lease, operation, live), marked=marked)
        if result is None:
            result = UNKNOWN.but(**lease.unchanged()._asdict())
    return result.but(notices=(*notices, *result.notices), warnings=(*lease.warnings, *result.warnings))


async def _carry_out(ctx: StepContext, lease: Lease, operation: Operation, live: bool) -> CallResult:
    # The guest masks only its own secrets, and an earlier agent's may lie in a binary file.
    masker = Masker(ctx.runtime.app.secret_values())
    try:
        with LiveOutput(ctx.head.task_store, ctx.step) as output:
            outcome, after = await lease.run(
                operation, lambda text: output.write(as_text(masker.feed(text.encode()))) if live else None
            )
    except OutlastError as error:
        if error.kind not in (WORKSPACE_LIMIT, BAD_SNAPSHOT):
            raise
        # Failing the task would not help, since `resume` would run the same command again.
        lease.spoiled = True
        return CallResult(
            text=prompts.workspace_refused(error.message),
            is_error=True,
            warnings=(preview(f"Step {ctx.step} was undone: {error}", 160),),
            **lease.unchanged()._asdict(),
        )
    return CallResult(
        text=outcome.text,
        is_error=not outcome.ok,
        images=(outcome.image,) if outcome.image else (),
        notices=tuple(_notices(ctx, outcome)),
        **after._asdict(),
    )


def _duration_s(operation: Operation) -> float:
    return operation.timeout_s if isinstance(operation, Shell) else 0


def _new_sandbox_notice(ctx: StepContext) -> str:
    parent, agent = ctx.parent, ctx.sandbox_agent
    return prompts.new_sandbox(keeps_home(parent, agent), keeps_temporary_files(parent, agent))


def _notices(ctx: StepContext, outcome: Outcome) -> Iterator[str]:
    if outcome.skipped_paths:
        yield prompts.skipped_paths(outcome.skipped_paths)
    agent, last = ctx.sandbox_agent, ctx.parent.sandbox
    if outcome.programs and known_programs(ctx.runtime.sandboxes, agent) is None:
        was_told = last and last.guest_id and last.profile == profile_of(agent, ctx.runtime.settings)
        if not was_told:
            yield prompts.installed(outcome.programs)


def _may_write_to_a_mount(ctx: StepContext, operation: Operation) -> bool:
    """Restoring the workspace would not undo that."""
    only_reads = isinstance(operation, Read | ViewImage | Sync)
    return not only_reads and any(not mount.read_only for mount in ctx.state.mounts)
