"""Which programs an agent's sandbox has, as far as that is known before there is one."""

from collections.abc import Sequence
from functools import lru_cache

from outlast.agents.agent import Agent
from outlast.engine.sandboxes.manager import SandboxManager
from outlast.engine.sandboxes.profile import provider_of
from outlast.sandboxes.provider import Provider


def known_programs(manager: SandboxManager, agent: Agent) -> Sequence[str] | None:
    if not agent.sandbox_tools:
        return ()
    return _look_up(manager.providers.get(provider_of(agent, manager.settings)), agent)


@lru_cache(maxsize=256)
def _look_up(provider: Provider, agent: Agent) -> Sequence[str] | None:
    """Once, since the answer is part of the instructions, which must not change between steps."""
    return provider.programs(agent.sandbox_config)
