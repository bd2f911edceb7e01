"""Running an operation in the sandbox, with its effect on the workspace exactly once."""

from functools import partial

from outlast.agents import prompts
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.engine.attempts import ensure_current
from outlast.engine.in_flight import UNKNOWN, Ledger
from outlast.engine.runtime import Frame
from outlast.engine.sandboxes.lease import Lease
from outlast.engine.sandboxes.profile import secrets_of, setup_of
from outlast.guest.output import Masker, as_text
from outlast.sandboxes.guest_client import Stale
from outlast.sandboxes.operations import Operation, Read, Shell, ViewImage
from outlast.storage.checkpoints.live import LiveOutput
from outlast.storage.checkpoints.records import Returned

MAX_LOSSES = 4
"""How often a command may take its sandbox down with it before the model is told."""


async def run_command(frame: Frame, key: str, operation: Operation) -> Returned:
    pool = frame.runtime.sandboxes
    if pool.losses(frame.head) >= MAX_LOSSES:
        return await frame.runtime.ledger.earlier(frame.head, key) or Returned(
            text=prompts.SANDBOX_KEEPS_DYING, is_error=True
        )
    try:
        return await _run(frame, key, operation, reuse=True)
    except Stale:
        return await _run(frame, key, operation, reuse=False)


async def _run(frame: Frame, key: str, operation: Operation, reuse: bool) -> Returned:
    marked = _reaches_outside(frame, operation)
    # A mark names the one guest that may run the command, so that guest must be known to be alive.
    command_s = operation.timeout_s if isinstance(operation, Shell) else 0
    leasing = frame.runtime.sandboxes.lease(
        frame.head, frame.agent, command_s=command_s, reuse=reuse, confirm=marked
    )
    async with leasing as lease:
        notices = (prompts.NEW_SANDBOX,) if lease.replaces_another else ()
        if marked and not await Ledger.claim(frame.head, key, frame.step, lease.guest.boot, frame.decision):
            returned = UNKNOWN.but(sandbox=lease.record(lease.stamp, frame.parent.workspace))
        else:
            returned = await _carry_out(frame, lease, operation)
    return returned.but(notices=(*notices, *returned.notices), warnings=(*lease.warnings, *returned.warnings))


async def _carry_out(frame: Frame, lease: Lease, operation: Operation) -> Returned:
    await ensure_current()
    store = partial(frame.runtime.snapshots.extend, frame.parent.task, frame.parent.workspace)
    # The guest masks only its own secrets, and an earlier agent's may lie in the workspace.
    masker = Masker(frame.runtime.app.secret_values())
    try:
        with LiveOutput(frame.head.archive, frame.step) as live, lease.counting_losses():
            ran = await lease.guest.run(
                step=frame.step,
                holds=lease.stamp,
                operation=operation,
                store=store,
                secrets=secrets_of(frame.agent),
                on_output=lambda text: live.write(as_text(masker.feed(text.encode()))),
            )
    except OutlastError as error:
        if error.kind not in ("workspace_limit", "bad_snapshot"):
            raise
        # Failing the task would not help, since `resume` would run the same command again.
        lease.spoiled = True
        return Returned(
            text=prompts.workspace_refused(error.message),
            is_error=True,
            sandbox=lease.record(None, frame.parent.workspace),
            warnings=(preview(f"Step {frame.step} was undone: {error}", 160),),
        )
    outcome = ran.outcome
    return Returned(
        text=outcome.text,
        is_error=not outcome.ok,
        images=(outcome.image,) if outcome.image else (),
        notices=(prompts.unkept(outcome.unkept),) if outcome.unkept else (),
        workspace=ran.stored,
        sandbox=lease.record(ran.stamp, ran.stored, setup_of(frame.agent)),
    )


def _reaches_outside(frame: Frame, operation: Operation) -> bool:
    """Whether restoring the workspace might not undo the operation."""
    if isinstance(operation, Read | ViewImage):
        return False
    networked = isinstance(operation, Shell) and bool(frame.agent.sandbox_config.network)
    return networked or any(not mount.read_only for mount in frame.state.mounts)
