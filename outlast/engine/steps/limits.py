"""Counting what a task uses, and stopping it at a limit."""

from typing import NamedTuple

from outlast.agents.agent import Agent
from outlast.core.contracts import Limits, Usage
from outlast.core.error_kinds import LIMIT_REACHED
from outlast.core.errors import OutlastError
from outlast.models.base import Tokens
from outlast.models.config import Prices
from outlast.storage.checkpoints.records import TaskState


def spend(usage: Usage, tokens: Tokens, prices: Prices | None, turns: int) -> Usage:
    cost = 0.0
    if prices:
        cached_price = prices.input if prices.cached_input is None else prices.cached_input
        fresh = tokens.input - tokens.cached
        cost = (fresh * prices.input + tokens.cached * cached_price + tokens.output * prices.output) / 1e6
    return Usage(
        turns=usage.turns + turns,
        input_tokens=usage.input_tokens + tokens.input,
        cached_tokens=usage.cached_tokens + tokens.cached,
        output_tokens=usage.output_tokens + tokens.output,
        seconds=usage.seconds,
        cost=round(usage.cost + cost, 9),
    )


def check_before_model(agent: Agent, state: TaskState) -> None:
    if state.limits.cost and not agent.model_config.prices:
        message = f"The task has a cost limit, but the model of agent {agent.name!r} has no `prices`"
        raise OutlastError("no_prices", message)
    _check(agent, state, list(LIMIT_REACHED))


def check_before_call(agent: Agent, state: TaskState) -> None:
    """A reply that is paid for still has its calls run. Only time can run out in them."""
    _check(agent, state, ["seconds"])


def remaining(agent: Agent, state: TaskState, also_used: Usage) -> Limits:
    """What the task may still use. A limit that is used up is 0 here."""
    used = state.usage + also_used
    left: dict[str, float] = {}
    for budget in _budgets(agent, state):
        for name, limit in budget.limits.model_dump(exclude_none=True).items():
            here = max(0, limit - (getattr(used, name) or 0) + (getattr(budget.before, name) or 0))
            left[name] = min(here, left.get(name, here))
    return Limits().model_copy(update=left)


def lowest(first: Limits, second: Limits) -> Limits:
    pairs = {name: (getattr(first, name), getattr(second, name)) for name in LIMIT_REACHED}
    return Limits(**{name: min(filter(None, pair), default=None) for name, pair in pairs.items()})


def raised(used: Usage, more: Limits) -> Limits:
    return Limits(**{name: limit and limit + (getattr(used, name) or 0) for name, limit in more})


class _Budget(NamedTuple):
    limits: Limits
    before: Usage
    """What had been used when the budget began."""
    whose: str
    way_on: str


def _budgets(agent: Agent, state: TaskState) -> list[_Budget]:
    higher = "`outlast resume ID --max-{name} N` goes on with a higher one"
    budgets = [_Budget(state.limits, Usage(turns=state.turns_before), "The task", higher)]
    if before := state.usage_at_handoff:
        before = before.model_copy(update={"turns": max(before.turns, state.turns_before)})
        again = "`outlast resume ID` gives it as much again"
        budgets.append(_Budget(agent.limits, before, f"Agent {agent.name!r}", again))
    return budgets


def _check(agent: Agent, state: TaskState, names: list[str]) -> None:
    for limits, before, whose, way_on in _budgets(agent, state):
        for name in names:
            limit = getattr(limits, name)
            if limit is not None and getattr(state.usage, name) - getattr(before, name) >= limit:
                raise OutlastError(
                    LIMIT_REACHED[name],
                    f"{whose} reached its limit of {limit:,.10g} {name.replace('cost', 'in cost')}; "
                    + way_on.format(name=name),
                )
