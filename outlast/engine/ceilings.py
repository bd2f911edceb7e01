"""Which agents' ceilings bind a task. They are in its state, so a resume or a child cannot leave them behind.

The first agent's ceiling binds the whole task. A later agent's binds the task while that agent is at work.
"""

from collections.abc import Mapping

from outlast.agents.agent import Agent
from outlast.storage.checkpoints.records import Ceiling, TaskState


def with_ceiling_of(agent: Agent, state: TaskState) -> TaskState:
    """Call it before `agent` becomes the state's agent. An agent that comes back keeps its count."""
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
    """Only the app can change a ceiling. A resume takes the values that it has now."""
    for name in {state.agent, *(state.ceilings or ())} & agents.keys():
        state = with_ceiling_of(agents[name], state)
    return state


def in_force(state: TaskState) -> dict[str, Ceiling]:
    ceilings = (state.ceilings or {}).items()
    return {name: ceiling for name, ceiling in ceilings if ceiling.whole_task or name == state.agent}


def for_child(parent: TaskState) -> dict[str, Ceiling] | None:
    """A child runs on a share of its parent's limits, but a person could resume it with higher ones."""
    return {
        name: Ceiling(
            limits=ceiling.limits,
            whole_task=True,
            used_by_parents=parent.usage - ceiling.used_before + ceiling.used_by_parents,
        )
        for name, ceiling in in_force(parent).items()
    } or None


def for_fork(origin: TaskState, agent: Agent) -> dict[str, Ceiling] | None:
    """A fork is a new task, so it counts from nothing."""
    limits = {name: ceiling.limits for name, ceiling in in_force(origin).items()}
    limits = limits if agent.name == origin.agent else {}
    limits |= {agent.name: agent.ceiling} if agent.ceiling else {}
    return {name: Ceiling(limits=each, whole_task=True) for name, each in limits.items()} or None
