"""Keeps a worker whose app lacks one of a task's tools from going on without it.

Each function raises the error by which an activity passes its step on to another worker.
"""

from outlast.core.conversation import ToolCall
from outlast.core.error_kinds import UNKNOWN_TOOL
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.engine.context import StepContext
from outlast.storage.checkpoints.state import Pending


async def for_model(ctx: StepContext) -> None:
    """Raise if another live worker has tools that this one lacks.

    If none has, they were removed on purpose.
    """
    if missing := set(ctx.state.tools).difference(ctx.agent.tool_names):
        agents = (agent for worker in await ctx.other_workers() for agent in worker.agents)
        if any(agent.name == ctx.agent.name and missing <= set(agent.tools) for agent in agents):
            raise _lacks(ctx, min(missing))


async def for_call(ctx: StepContext, pending: Pending, call: ToolCall) -> None:
    """Raise if this worker lacks the called tool although the task has had it."""
    was_there = pending.known or pending.gated or pending.parallel
    may_be_withdrawn = pending.from_server and ctx.registry.has_toolsets
    is_required = (was_there or call.name in ctx.state.tools) and not may_be_withdrawn
    if is_required and not (call.built_in and ctx.agent.harness) and not await ctx.registry.has(call.name):
        raise _lacks(ctx, call.name)


def _lacks(ctx: StepContext, tool: str) -> OutlastError:
    return OutlastError(UNKNOWN_TOOL, f"Agent {ctx.agent.name!r} has no tool {preview(tool)!r}")
