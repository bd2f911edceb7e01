"""The end of a run: remove the sandbox, and record the outcome where it outlasts Temporal's retention."""

import asyncio

from outlast.core.contracts import Status
from outlast.core.faults import fault_point
from outlast.engine.attempts import ensure_current
from outlast.engine.runtime import Runtime
from outlast.storage.checkpoints.records import Checkpoint, End
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import MAX_SIDE_BY_SIDE, call_key, for_history, status_at


async def end(runtime: Runtime, task: str, step: int, outcome: End) -> Status:
    await ensure_current()
    runtime.in_flight.abandon(task)
    # What this worker knows of comes first, so that a cancel stops the command even while the store is away.
    await runtime.sandboxes.destroy_known(task)

    task_store = TaskStore(runtime.store, task)
    head = runtime.checkpoints.cached(task, step) if outcome.state == "completed" else None
    latest = head.checkpoint if head else await asyncio.to_thread(task_store.latest)
    await ensure_current()  # Or `latest` may belong to a run that has resumed the task since.
    if latest:
        agent = runtime.app.agents.get(latest.state.agent)
        stuck = await runtime.sandboxes.remove(latest, agent, for_good=True)
        outcome = outcome.but(warnings=(*await asyncio.to_thread(_interrupted, task_store, latest), *stuck))

    fault_point("end.before_write")
    await asyncio.to_thread(task_store.put_end, latest.step if latest else None, outcome)
    fault_point("end.written")
    runtime.checkpoints.forget(task)
    return for_history(status_at(task, latest, outcome))


def _interrupted(task_store: TaskStore, latest: Checkpoint) -> list[str]:
    calls = {call_key(latest.state, call): call for call in latest.state.pending[:MAX_SIDE_BY_SIDE]}
    started = (
        call
        for key, call in calls.items()
        if task_store.call_started(key) and not task_store.call_result(key)
    )
    return [f"Interrupted, outcome unknown: {call.summary}" for call in started]
