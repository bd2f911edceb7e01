"""Counting what a task uses, and stopping it at a limit."""

from outlast.agents.agent import Agent
from outlast.core.contracts import Usage
from outlast.core.errors import OutlastError
from outlast.models.base import Tokens
from outlast.models.config import Prices
from outlast.storage.checkpoints.records import TaskState

_KINDS = {"turns": "turn_limit", "tokens": "token_limit", "seconds": "time_limit", "cost": "cost_limit"}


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
    _check(agent, state, list(_KINDS))


def check_before_call(agent: Agent, state: TaskState) -> None:
    """A reply that is paid for still has its calls run. Only time can run out in them."""
    _check(agent, state, ["seconds"])


def _check(agent: Agent, state: TaskState, names: list[str]) -> None:
    budgets = [
        (state.limits, Usage(), "The task", "`outlast resume ID --max-{name} N` goes on with a higher one")
    ]
    if state.usage_at_handoff:
        again = "`outlast resume ID` gives it as much again"
        budgets.append((agent.limits, state.usage_at_handoff, f"Agent {agent.name!r}", again))
    for limits, before, whose, way_on in budgets:
        for name in names:
            limit = getattr(limits, name)
            if limit is not None and getattr(state.usage, name) - getattr(before, name) >= limit:
                raise OutlastError(
                    _KINDS[name],
                    f"{whose} reached its limit of {limit:,.10g} {name.replace('cost', 'in cost')}; "
                    + way_on.format(name=name),
                )
