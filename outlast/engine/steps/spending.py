"""What surrounds every model request: the limits, the charges, and the bound on retries."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from outlast.core.contracts import Usage
from outlast.core.errors import Outage, OutlastError
from outlast.engine.context import StepContext
from outlast.engine.steps import limits
from outlast.engine.telemetry.tracer import Span
from outlast.models.base import BrokenReply
from outlast.models.budget import Budget, OverBudget
from outlast.models.config import Model

MAX_BROKEN_REPLIES = 5
"""How many broken replies one step may get, unless the model's `attempts` sets another bound."""
MAX_BACKOFF_S = 30


def check_limits(ctx: StepContext, model: Model) -> None:
    has_prices = ctx.models.listing(model).has_prices
    charged = ctx.charges.since(ctx.parent)
    limits.check_before_model(ctx.agent, ctx.state, charged, has_prices=has_prices)


@asynccontextmanager
async def spending(ctx: StepContext, model: Model) -> AsyncIterator[tuple[Budget, Span]]:
    """Gives model requests what the limits have left, charges and traces them, and bounds their retries."""
    charges, started = ctx.charges, time.monotonic()
    left = limits.remaining(ctx.agent, ctx.state, charges.since(ctx.parent))
    deadline = asyncio.get_running_loop().time() + (left.seconds or math.inf)
    endpoint = ctx.models.endpoint(model)

    def charge(usage: Usage) -> None:
        charges.add(usage)
        span.charged(usage)

    try:
        with ctx.tracer.chat(ctx.head, endpoint) as span:
            yield Budget(charge, left.tokens or math.inf, left.cost or math.inf, deadline), span
    except OverBudget as cut:
        charges.add(Usage(seconds=time.monotonic() - started))
        raise limits.reached(ctx.agent, ctx.state, cut.limit) from None
    except Outage as outage:
        if is_broken := isinstance(outage, BrokenReply):  # Time spent waiting for a server does not count.
            charges.add(Usage(seconds=time.monotonic() - started))
        await ctx.effects.perform(charges.store, ctx.parent, broken_replies=int(is_broken))
        raise _retry_or_give_up(ctx, outage) from None


def _retry_or_give_up(ctx: StepContext, outage: Outage) -> Outage | OutlastError:
    attempts = ctx.agent.model_config.attempts or ctx.settings.model_attempts
    if attempts:
        is_last = ctx.activity_attempt >= attempts
    else:
        is_last = ctx.charges.broken_replies_since(ctx.parent) >= MAX_BROKEN_REPLIES
    if is_last:
        return OutlastError("model_unavailable", f"{outage} (gave up after {ctx.activity_attempt} attempts)")
    if outage.retry_after is None:
        outage.retry_after = min(MAX_BACKOFF_S, 0.5 * 2 ** min(ctx.activity_attempt - 1, 10))
    return outage
