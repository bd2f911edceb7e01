"""The agents and the bots that a worker serves."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from outlast.agents.agent import Agent
from outlast.agents.general import general_agent
from outlast.agents.pull_requests import PullRequests
from outlast.agents.registry import Registry
from outlast.agents.tools.definition import Tool
from outlast.core.error_kinds import UNKNOWN_AGENT
from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.core.text import mask, preview
from outlast.guest.secrets import spellings
from outlast.models.prices import listing_of


class App:
    def __init__(self, members: Iterable[Agent | PullRequests] = ()) -> None:
        members = list(dict.fromkeys(members))
        self.agents: dict[str, Agent] = {}
        self._variants: dict[tuple[str, str], Agent] = {}
        self.bots = [each for each in members if isinstance(each, PullRequests)]
        queue = [each for each in members if not isinstance(each, PullRequests)]
        queue = queue + [bot.agent for bot in self.bots if isinstance(bot.agent, Agent)] or [general_agent()]
        for agent in queue:
            if self.agents.get(agent.name, agent) is not agent:
                raise OutlastError("bad_app", f"Two agents are named {agent.name!r}")
            if agent.name not in self.agents:
                self.agents[agent.name] = agent
                queue += [
                    target for target in (*agent.handoffs, *agent.subagents) if isinstance(target, Agent)
                ]
        self._registries = {
            name: Registry(agent, self._described(agent.handoff_names), self._described(agent.subagent_names))
            for name, agent in self.agents.items()
        }

        for agent in self.agents.values():
            self._check_prices(agent)
        for bot in self.bots:
            self._check_bot(bot)

    def _described(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self.agent(name).description for name in names}

    def _check_prices(self, first: Agent) -> None:
        """A cost limit covers the whole chain, so every model in it needs prices."""
        option = "`max_cost`" if first.max_cost else "a `ceiling` on cost"
        for agent in self._team_of(first) if first.max_cost or (first.ceiling and first.ceiling.cost) else []:
            if not listing_of(agent.model_config, Settings.load()).has_prices:
                raise OutlastError(
                    "bad_app", f"{first.name} has {option}, so {agent.name}'s model needs prices"
                )

    def _check_bot(self, bot: PullRequests) -> None:
        if sum(other.name == bot.name for other in self.bots) > 1:
            raise OutlastError("bad_app", f"Two `PullRequests` are for {bot.name}; keep one")
        for agent in self._team_of(self.agent(bot.agent_name)) if bot.agent else []:
            if bot.is_exposed_by(agent):
                raise OutlastError(
                    "bad_app",
                    f"Agent {agent.name!r} would get the bot's token {bot.token_env}; "
                    "give it another token, which can only read",
                )

    def _team_of(self, first: Agent) -> list[Agent]:
        """The agent, and all that it can reach by handoffs and sub-agents."""
        team = [first]
        for agent in team:
            targets = dict.fromkeys(map(self.agent, agent.handoff_names + agent.subagent_names))
            team += [target for target in targets if target not in team]
        return team

    @classmethod
    def load(cls, source: str | None, directory: Path | None = None) -> "App":
        """Every module-level `Agent` and `PullRequests` of a file or module. The bots may also be in a list.

        With no source, the general agent. A source in braces gives that agent's options, as JSON.
        A module is looked for in `directory` first, by default the current one.
        """
        if source is None or source.startswith("{"):
            return cls([general_agent(source or "{}")])
        values = vars(_import(source, directory)).values()
        agents = [value for value in values if isinstance(value, Agent | PullRequests)]
        lists = (value for value in values if isinstance(value, list | tuple))
        agents += [each for listed in lists for each in listed if isinstance(each, PullRequests)]
        if not agents:
            raise OutlastError(
                "bad_app", f'{source} has no agent; add `coder = Agent("coder")` at its top level'
            )
        return cls(agents)

    @classmethod
    def without_agents(cls) -> "App":
        """An app whose worker can only end cancelled tasks. It passes every other step on."""
        app = cls()
        app.agents.clear()
        return app

    def agent(self, name: str | None) -> Agent:
        if name is None and self.agents:
            return next(iter(self.agents.values()))
        if name is None or name not in self.agents:
            raise OutlastError(
                UNKNOWN_AGENT, f"No agent is named {name!r}; the app has: {', '.join(self.agents)}"
            )
        return self.agents[name]

    def agent_with(self, name: str | None, models: Mapping[str, str] | None) -> Agent:
        """The agent, with the model that `models` names for it. Its server and its options stay."""
        agent = self.agent(name)
        model = models and models.get(agent.name)
        if not model or model == agent.model_config.name:
            return agent
        if (key := (agent.name, model)) not in self._variants:
            other = {"name": model, "prices": None, "context_window": None}
            self._variants[key] = replace(agent, model=agent.model_config.model_copy(update=other))
        return self._variants[key]

    def registry(self, name: str) -> Registry:
        return self._registries[self.agent(name).name]

    def secret_values(self) -> list[str]:
        """Every agent's secrets, in each spelling that is masked."""
        names = {name for agent in self.agents.values() for name in agent.secret_names}
        return [spelling for name in names for spelling in spellings(os.environ.get(name, ""))]

    def preview(self, text: str, limit: int = 80) -> str:
        """One short line, with no secret in it, that is fit for workflow history."""
        return preview(mask(text, self.secret_values()), limit)

    async def close(self) -> None:
        for agent in self.agents.values():
            for item in agent.tools:
                if not isinstance(item, Tool):
                    await item.close()


def _import(source: str, directory: Path | None) -> ModuleType:
    path = Path(source)
    if path.suffix != ".py":
        sys.path.insert(0, str(directory or Path.cwd()))
        try:
            return importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            raise OutlastError(
                "bad_app", f"{source} is neither a .py file nor an importable module"
            ) from None

    # The module gets its file's name if that is free, so that importing it does not run it a second time.
    name = path.stem if path.stem not in sys.modules else f"outlast_app_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise OutlastError("bad_app", f"There is no file {source}")
    sys.path.insert(0, str(path.resolve().parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
