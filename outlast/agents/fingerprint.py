"""A hash of an agent's definition, by which a batch tells whether an earlier result is still current."""

import dataclasses
import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath

from pydantic import BaseModel

from outlast.agents.app import App
from outlast.core.settings import Settings
from outlast.core.text import digest
from outlast.manifests import Manifest


def fingerprint(app: App, name: str, settings: Settings) -> str:
    """The hash covers the code of tools and hooks, and each agent that this one can pass work to."""
    names = [name]
    for agent in map(app.agent, names):
        names += [each for each in (*agent.handoff_names, *agent.subagent_names) if each not in names]
    facts = [
        (
            _described(
                dataclasses.replace(agent, handoffs=agent.handoff_names, subagents=agent.subagent_names)
            ),
            agent.model_config.name or settings.model,
        )
        for agent in map(app.agent, names)
    ]
    return digest(ascii(facts), 16)


def _described(value: object) -> object:
    """Plain data that is the same in every process. Fields that `repr` hides, such as keys, are left out."""
    match value:
        case str() | int() | float() | bytes() | None:
            return value
        case list() | tuple():
            return [*map(_described, value)]
        case set() | frozenset():
            return sorted(ascii(_described(each)) for each in value)
        case Mapping():
            return {str(key): _described(each) for key, each in value.items()}
        case Manifest():
            return _described(value.entries)
        case PurePath():
            return str(value)
        case partial():
            return _described([value.func, value.args, value.keywords])
        case BaseModel():
            fields = type(value).model_fields
            return _described(
                {name: each for name, each in value if fields[name].repr and each != fields[name].default}
            )
        case type() if issubclass(value, BaseModel):
            return value.model_json_schema()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        given = ((field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr)
        return _described({field.name: each for field, each in given if each is not field.default})
    if inspect.isfunction(value) or inspect.ismethod(value):
        with suppress(OSError):  # A function that was typed at a prompt has no source.
            return inspect.getsource(value)
    return type(value).__name__
