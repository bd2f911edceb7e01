"""Which agents' ceilings apply to a task. They are in its state, so no resume or child can escape them.

The first agent's ceiling binds the whole task. A later agent's binds the task while that agent is at work.
"""

from collections.abc import Mapping

from outlast.agents.agent import Agent
from outlast.storage.checkpoints.state import Ceiling, TaskState


def with_ceiling_of(agent: Agent, state: TaskState) -> TaskState:
    """Add the agent's ceiling. Call this before `agent` takes over. An agent that returns keeps its count."""
    others = dict(state.ceilings or {})
    known = others.pop(agent.name, None)
    if agent.ceiling is None:
        return state.but(ceilings=others or None)
    if known:
        ceiling = known.but(limits=agent.ceiling)
    elif agent.name == state.agent and state.usage_at_handoff is None:
        ceiling = Ceiling(limits=agent.ceiling, whole_task=True)
    else:
        ceiling = Ceiling(limits=agent.ceiling, used_before=state.usage)
    return state.but(ceilings=others | {agent.name: ceiling})


def refreshed(agents: Mapping[str, Agent], state: TaskState) -> TaskState:
    """The state with the ceilings that the app has now, for a resume or a fork."""
    for name in {state.agent, *(state.ceilings or ())} & agents.keys():
        state = with_ceiling_of(agents[name], state)
    return state


def in_force(state: TaskState) -> dict[str, Ceiling]:
    ceilings = (state.ceilings or {}).items()
    return {name: ceiling for name, ceiling in ceilings if ceiling.whole_task or name == state.agent}


def for_child(parent: TaskState) -> dict[str, Ceiling] | None:
    """The parent's ceilings, for its child.

    The child's limits are not enough, since a resume can raise them.
    """
    return {
        name: Ceiling(
            limits=ceiling.limits,
            whole_task=True,
            used_by_parents=parent.usage - ceiling.used_before + ceiling.used_by_parents,
        )
        for name, ceiling in in_force(parent).items()
    } or None


def for_fork(origin: TaskState) -> dict[str, Ceiling] | None:
    """The ceilings that bind all of the origin, whichever agent its fork has. A fork counts from zero."""
    ceilings = (origin.ceilings or {}).items()
    return {
        name: Ceiling(limits=ceiling.limits, whole_task=True)
        for name, ceiling in ceilings
        if ceiling.whole_task
    } or None
