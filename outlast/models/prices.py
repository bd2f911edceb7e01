"""Prices and context windows: the model's own settings, or else those that `genai-prices` ships with."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING

from outlast.core.contracts import Usage
from outlast.core.settings import Settings
from outlast.models.base import Tokens
from outlast.models.config import Model, Prices
from outlast.models.endpoint import locate

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

DEFAULT_CONTEXT_WINDOW = 272_000
COMPACT_AT = 0.8
"""The share of the context window at which a conversation is compacted."""

_CLOSED_MODEL = re.compile(r"gpt-(?!oss)|o\d|claude|gemini|grok")
"""These models have their maker's prices at any address. An open model may be free at an unknown one."""


@dataclass(frozen=True)
class Listing:
    """What is known of one model on one server."""

    context_window: int
    compact_at: int
    """The size of the conversation, in tokens, at which it is compacted."""
    own_prices: Prices | None
    entry: "tuple[Provider, ModelInfo] | None"

    @property
    def has_prices(self) -> bool:
        return bool(self.own_prices or self.entry)

    def usage(self, tokens: Tokens) -> Usage:
        return Usage(
            input_tokens=tokens.input,
            cached_tokens=tokens.cached,
            cache_write_tokens=tokens.cache_write,
            output_tokens=tokens.output,
            cost=self.cost(tokens),
        )

    def cost(self, tokens: Tokens) -> float | None:
        # Some servers count cached tokens beside the input, not within it.
        fresh = max(tokens.input - tokens.cached - tokens.cache_write, 0)
        if prices := self.own_prices:
            return (
                fresh * prices.input
                + tokens.cached * (prices.input if prices.cached_input is None else prices.cached_input)
                + tokens.cache_write * (prices.input if prices.cache_write is None else prices.cache_write)
                + tokens.output * prices.output
            ) / 1e6
        if tokens.reported_cost is not None or self.entry is None:
            return tokens.reported_cost

        import genai_prices

        provider, info = self.entry
        counts = genai_prices.Usage(
            input_tokens=fresh + tokens.cached + tokens.cache_write,
            cache_read_tokens=tokens.cached,
            cache_write_tokens=tokens.cache_write,
            cache_write_1h_tokens=min(tokens.cache_write_1h, tokens.cache_write),
            output_tokens=tokens.output,
            web_searches=tokens.searches,
        )
        modes = {"service_tier": tokens.service_tier, "speed": tokens.speed}
        context = {name: mode for name, mode in modes.items() if mode}
        return float(info.calc_price(counts, provider, price_context=context).total_price)


def listing_of(model: Model, settings: Settings) -> Listing:
    """The first call loads the price list, which takes a quarter of a second."""
    endpoint = locate(model, settings)
    entry = _look_up(endpoint.model, endpoint.address)
    window = model.context_window or (entry and entry[1].context_window) or DEFAULT_CONTEXT_WINDOW
    # Past a tier, every token of a request costs more. A user who wants that sets `context_window`.
    tiers = _tier_starts(entry[1]) if entry and not (model.context_window or model.prices) else []
    return Listing(window, int(COMPACT_AT * min([window, *tiers])), model.prices, entry)


def _tier_starts(info: "ModelInfo") -> list[int]:
    price = info.get_prices(datetime.now(UTC)).input_mtok
    return [tier.start for tier in getattr(price, "tiers", ())]


@cache
def _look_up(name: str, address: str) -> "tuple[Provider, ModelInfo] | None":
    from genai_prices.data_snapshot import get_snapshot

    with suppress(LookupError):
        return get_snapshot().find_provider_model(name, None, None, address)
    if _CLOSED_MODEL.match(name := name.rpartition("/")[2]):
        with suppress(LookupError):
            return get_snapshot().find_provider_model(name, None, None, None)
    return None
