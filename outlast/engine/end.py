"""The end of a run: save and remove the sandbox, and record the outcome where it outlasts Temporal."""

import asyncio
import logging

from outlast.core.contracts import Status
from outlast.core.errors import Error
from outlast.core.faults import fault_point
from outlast.core.protocol import StepInput
from outlast.engine.effects import Effects
from outlast.engine.runtime import Runtime
from outlast.engine.session import Session
from outlast.engine.steps.child_tasks import usage_of_unmerged
from outlast.engine.steps.save import save
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.records import End
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import call_key, for_history, side_by_side, status_at

logger = logging.getLogger(__name__)

SAVE_AT_CANCEL_S = 10
"""How long a cancel waits for the sandbox's save. A runaway command may have left gigabytes in /tmp."""


async def end(runtime: Runtime, step: StepInput, effects: Effects, may_be_committed: bool) -> Status:
    session = runtime.session(step.task)
    await effects.perform(_stop_work, session)
    if session.head and step.state == "completed" and not may_be_committed:
        latest: Checkpoint | None = session.head.checkpoint
    elif latest := await asyncio.to_thread(session.task_store.latest):
        session.charges.note_committed(latest)  # A cancel may have come between two tries at its commit.
        await session.charges.load(latest.step)
    # If this worker was frozen meanwhile, `latest` belongs to a run that has resumed the task since.
    return await effects.perform(_end_at, runtime, session, latest, step, effects)


async def _stop_work(session: Session) -> None:
    await session.drop_work()
    await session.leave()  # This stores the charges, in case no further checkpoint is written.
    session.calls.abandon()
    if session.sandbox.handle and session.sandbox.handle.may_be_busy:
        # This comes before any read, so that a cancel stops the command even if the store is away.
        await session.sandbox.destroy()


async def _end_at(
    runtime: Runtime, session: Session, latest: Checkpoint | None, step: StepInput, effects: Effects
) -> Status:
    outcome = End(state=step.state, error=step.failure, children=tuple(step.children))
    if latest:
        latest = await _save(session, latest, step, effects)
        agent = runtime.app.agents.get(latest.state.agent)
        stuck = await session.sandbox.remove(latest, agent, effects, for_good=True)
        interrupted = await asyncio.to_thread(_interrupted, session.task_store, latest)
        children = await asyncio.to_thread(usage_of_unmerged, runtime.store, latest, step.children)
        outcome = outcome.but(warnings=(*interrupted, *stuck), children_usage=children)

    fault_point("end.before_write")
    await asyncio.to_thread(session.task_store.put_end, latest.step if latest else None, outcome)
    fault_point("end.written")
    if latest and runtime.tracer.is_on:
        runtime.tracer.agent_ended(
            await session.load(latest.step), step.failure.kind if step.failure else None
        )
    await runtime.close_session(step.task)
    return for_history(status_at(step.task, latest, outcome))


async def _save(session: Session, latest: Checkpoint, step: StepInput, effects: Effects) -> Checkpoint:
    """Save the sandbox, and count model requests that gave no reply. Returns the task's last checkpoint."""
    has_charges = bool(session.charges.since(latest).tokens)
    if not (has_charges or (latest.sandbox and latest.sandbox.has_unsaved_state)):
        return latest
    ctx = session.context(await session.load(latest.step), step, effects)
    try:
        async with asyncio.timeout(SAVE_AT_CANCEL_S if step.state == "cancelled" else None):
            saved = await save(ctx)
        if has_charges and not isinstance(saved, Checkpoint):
            saved = ctx.checkpoint("usage", "counted unfinished model requests", ctx.state)
        return (await session.commit(ctx, saved)).checkpoint if isinstance(saved, Checkpoint) else latest
    except (Error, TimeoutError) as error:
        if step.state == "completed":
            raise
        logger.warning("The sandbox could not be saved: %r", error)  # A failed save must not delay a cancel.
        return latest


def _interrupted(task_store: TaskStore, latest: Checkpoint) -> list[str]:
    """A warning for each call that was started and has no result."""
    calls = {call_key(latest.state, call): call for call in side_by_side(latest.state)}
    has_result = bool(latest.candidate and latest.candidate.result)  # The first call is under review.
    return [
        f"Interrupted, outcome unknown: {call.summary}"
        for key, call in list(calls.items())[has_result:]
        if task_store.call_started(key) and not task_store.call_result(key)
    ]
