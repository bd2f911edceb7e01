"""The files of an agent that takes a task over, by a handoff, a resume or a fork."""

import asyncio

from outlast.agents.project import Briefing
from outlast.core.conversation import Message, UserMessage
from outlast.core.text import warning_line
from outlast.engine import transitions
from outlast.engine.context import StepContext
from outlast.manifests import Manifest
from outlast.manifests.resolve import Resolved, describe, fill_in
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.snapshots import Snapshot

WithFiles = tuple[TaskState, Snapshot, tuple[Message, ...]]


async def add_manifest(ctx: StepContext, state: TaskState, workspace: Snapshot) -> WithFiles:
    """If `state` has a new agent, add what the task lacks of its manifest, and tell the model.

    A harness that is about to begin its session is also told what the projects forbid.
    """
    agent = ctx.app.agent(state.agent)
    told: tuple[Message, ...] = ()
    if agent.manifest and state.agent != ctx.state.agent:
        state, workspace, told = await asyncio.to_thread(_add, ctx, agent.manifest, state, workspace)
    if agent.harness and not (state.pending or transitions.harness_state(agent.harness, state).session):
        briefing = Briefing(
            ctx.snapshots, workspace, ctx.head.context, ctx.app.secret_values(), agent.harness
        )
        told += await asyncio.to_thread(lambda: tuple(briefing.denials()))
    return state, workspace, told


def _add(ctx: StepContext, manifest: Manifest, state: TaskState, workspace: Snapshot) -> WithFiles:
    # Each entry is added only once, so that a file which the task has deleted or moved does not come back.
    earlier = (ctx.head.task_store.at(0).agent, *(state.manifests_added or ()))
    for agent in filter(None, map(ctx.app.agents.get, earlier)):
        manifest = manifest.without(agent.manifest)
    if not manifest:
        return state, workspace, ()

    present = Resolved(snapshot=workspace, mounts=state.mounts)
    filled = fill_in(present, manifest, ctx.task, ctx.snapshots, ctx.store)
    state = state.but(mounts=filled.mounts, manifests_added=(*earlier[1:], state.agent))
    state = transitions.with_warnings(state, [warning_line(line) for line in filled.notices])
    harness = ctx.app.agent(state.agent).harness
    briefing = Briefing(ctx.snapshots, filled.snapshot, ctx.head.context, ctx.app.secret_values(), harness)
    tree = UserMessage(text=describe(filled, ctx.snapshots))
    return state, filled.snapshot, (tree, *briefing.for_paths(manifest.entries))
