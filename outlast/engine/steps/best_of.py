"""Best of N: forks try the rest of the task side by side, and the first to pass its checks is adopted."""

import asyncio
from functools import partial

from outlast.core.contracts import Child, Failure
from outlast.core.protocol import ChildStart, Wait
from outlast.core.text import preview
from outlast.engine import transitions
from outlast.engine.context import StepContext
from outlast.engine.outcomes import Failed, StepOutcome
from outlast.engine.steps import child_tasks
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.child_ids import attempt_key, child_id
from outlast.storage.checkpoints.loaded import load
from outlast.storage.checkpoints.records import Origin, Request
from outlast.storage.checkpoints.state import PARENTS_EVENT
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshot

_OWN = ("limits", "messages_read", "answers", "handoffs", "usage_at_handoff", "turns_before", "warnings")
"""The fields of its own state that the task keeps when it adopts an attempt's state."""


async def run_attempts(ctx: StepContext) -> StepOutcome:
    tried = ctx.input.children
    if not tried:
        return Wait(children=await ctx.effects.perform(asyncio.to_thread, _prepare, ctx), first_wins=True)
    winner = next((child for child in tried if child.state == "completed"), None)
    if not winner and (starved := await asyncio.to_thread(child_tasks.restart_starved, ctx, tried)):
        return Wait(children=starved, first_wins=True)
    if not winner:
        cause = next((child.error.message for child in tried if child.error), "they were cancelled")
        message = preview(
            f"None of {len(tried)} attempts passed, each on its share of the limits. The first: {cause}", 1000
        )
        return Failed(Failure(kind="attempts_failed", message=message))
    return await _adopt(ctx, winner)


def _prepare(ctx: StepContext) -> list[ChildStart]:
    count, prompt = ctx.state.attempts, ctx.app.preview(ctx.head.request.prompt, 100)
    wanted = [
        Child(
            id=child_id(ctx.parent, "attempt", attempt_key(ctx.state, number)),
            agent=ctx.state.agent,
            title=f"Attempt {number} of {count}: {prompt}",
            kind="attempt",
        )
        for number in range(1, count + 1)
    ]
    starts, origin = child_tasks.with_shares(ctx, wanted, kept=0), Origin(task=ctx.task, step=ctx.parent.step)
    for child in wanted:
        child_tasks.add_request(ctx, Request(task=child.id, prompt=child.title, forked_from=origin))
    return starts


async def _adopt(ctx: StepContext, winner: Child) -> Checkpoint:
    store, snapshots, parent = ctx.store, ctx.snapshots, ctx.parent
    assert winner.step is not None, "It has completed"
    head = await asyncio.to_thread(load, TaskStore(store, winner.id), winner.step)
    latest = head.checkpoint
    compacted = latest.state.context_from != ctx.state.context_from
    spent = await asyncio.to_thread(child_tasks.usage_of_unmerged, store, parent, ctx.input.children)
    state = latest.state.but(
        **{name: getattr(ctx.state, name) for name in _OWN},
        usage=ctx.state.usage + spent,
        ceilings=ctx.state.ceilings,
        events_read={
            key.removeprefix(PARENTS_EVENT): number
            for key, number in latest.state.events_read.items()
            if key.startswith(PARENTS_EVENT)
        },
        context_from=ctx.step if compacted else ctx.state.context_from,
        # The attempt's `envelope` refers to a step by number, and that step is not in this task's log.
        envelope=ctx.state.envelope,
        reply_step=ctx.step,
        resumed_at=ctx.step,
    )
    state = transitions.with_warnings(state, latest.state.warnings)
    sandbox = latest.sandbox and latest.sandbox.retired(name="", step=parent.step)
    adopt = partial(snapshots.adopt, ctx.task, Snapshot())
    return ctx.checkpoint(
        "attempts",
        f"kept {winner.id}",
        state,
        messages=head.context if compacted else head.context[len(ctx.head.context) :],
        workspace=await asyncio.to_thread(snapshots.adopt, ctx.task, parent.workspace, latest.workspace),
        relayed=head.relayed if latest.state.harness else None,
        home=await asyncio.to_thread(snapshots.adopt, ctx.task, parent.home, latest.home),
        sandbox=sandbox and await asyncio.to_thread(sandbox.with_snapshots, adopt),
    )
