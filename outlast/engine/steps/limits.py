"""Stopping a task at its limits."""

import math
from typing import NamedTuple

from outlast.agents.agent import Agent
from outlast.core.contracts import Limits, Usage
from outlast.core.error_kinds import LIMIT_REACHED
from outlast.core.errors import OutlastError
from outlast.engine import ceilings
from outlast.storage.checkpoints.state import TaskState

_HIGHER = "`outlast resume ID --max-{name} N` goes on with a higher one"
_FIXED = "only a change to `ceiling` in the app raises that"


def check_before_model(agent: Agent, state: TaskState, also_used: Usage, *, has_prices: bool) -> None:
    limits = [state.limits, *(ceiling.limits for ceiling in ceilings.in_force(state).values())]
    if any(each.cost for each in limits) and not has_prices:
        raise OutlastError(
            "no_prices",
            f"The task has a cost limit, but the prices of agent {agent.name!r}'s model are not known; "
            "give it `Model(prices=Prices(…))`",
        )
    _check(agent, state, state.usage + also_used, list(LIMIT_REACHED))


def check_before_call(agent: Agent, state: TaskState) -> None:
    """Check only the time limit. The calls of a reply that is paid for use no turns, tokens or money."""
    _check(agent, state, state.usage, ["seconds"])


def remaining(agent: Agent, state: TaskState, also_used: Usage) -> Limits:
    """What the task may still use. A limit that is used up is 0 here."""
    used = state.usage + also_used
    left: dict[str, float] = {}
    for scope in _scopes(agent, state):
        for name in scope.limits.model_dump(exclude_none=True):
            left[name] = min(max(0, scope.left(name, used)), left.get(name, math.inf))
    return Limits().model_copy(update=left)


def reached(agent: Agent, state: TaskState, name: str) -> OutlastError:
    """The error for the limit called `name` that has the least left."""
    scope = _tightest(agent, state, name)
    limit, unit = getattr(scope.limits, name), name.replace("cost", "in cost")
    amount = f"{limit:,.10g} {unit.removesuffix('s') if limit == 1 else unit}"
    message = f"{scope.whose} reached {scope.what} of {amount}; {scope.remedy.format(name=name)}"
    return OutlastError(LIMIT_REACHED[name], message)


def is_the_tasks(agent: Agent, state: TaskState, name: str) -> bool:
    """Whether the tightest limit called `name` is the task's own, and not an agent's limit or a ceiling."""
    return _tightest(agent, state, name).limits is state.limits


def share_of(agent: Agent, state: TaskState, left: Limits, shares: int, least: Usage) -> Limits:
    """One of `shares` equal parts of what the task has `left`. Raises if that is less than `least`."""
    share = {
        name: amount // shares if name in ("turns", "tokens") else amount / shares
        for name, amount in left
        if amount is not None
    }
    for name, amount in share.items():
        if not amount or amount < least.towards(name):
            remedy = _tightest(agent, state, name).remedy.format(name=name)
            message = f"Too little is left of the task's limit on {name} to share; {remedy}"
            raise OutlastError(LIMIT_REACHED[name], message)
    return Limits(**share)


def lowest(first: Limits, second: Limits) -> Limits:
    pairs = {name: (getattr(first, name), getattr(second, name)) for name in LIMIT_REACHED}
    return Limits(**{name: min(filter(None, pair), default=None) for name, pair in pairs.items()})


def raised(used: Usage, more: Limits) -> Limits:
    return Limits(**{name: limit and limit + used.towards(name) for name, limit in more})


class _Scope(NamedTuple):
    """Limits on the whole task, or on one agent's part of it."""

    limits: Limits
    before: Usage
    """The part of the task's usage that does not count."""
    whose: str
    remedy: str
    what: str = "its limit"

    def left(self, name: str, used: Usage) -> float:
        limit: float | None = getattr(self.limits, name)
        return math.inf if limit is None else limit - (used.towards(name) - self.before.towards(name))


def _scopes(agent: Agent, state: TaskState) -> list[_Scope]:
    """All limits that apply. Ceilings come first, so that the error names the ceiling if two are reached."""
    scopes = [
        _Scope(each.limits, each.used_before - each.used_by_parents, f"Agent {name!r}", _FIXED, "its ceiling")
        for name, each in ceilings.in_force(ceilings.with_ceiling_of(agent, state)).items()
    ]
    scopes.append(_Scope(state.limits, Usage(turns=state.turns_before), "The task", _HIGHER))
    if before := state.usage_at_handoff:
        before = before.model_copy(update={"turns": max(before.turns, state.turns_before)})
        again = "`outlast resume ID` gives it as much again"
        scopes.append(_Scope(agent.limits, before, f"Agent {agent.name!r}", again))
    return scopes


def _tightest(agent: Agent, state: TaskState, name: str) -> _Scope:
    return min(_scopes(agent, state), key=lambda scope: scope.left(name, state.usage))


def _check(agent: Agent, state: TaskState, used: Usage, names: list[str]) -> None:
    scopes = _scopes(agent, state)
    for name in names:
        if any(scope.left(name, used) <= 0 for scope in scopes):
            raise reached(agent, state, name)
