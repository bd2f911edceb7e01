"""What model requests may still spend, and where they report what they did spend."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from outlast.core.contracts import Usage


@dataclass
class Budget:
    on_charge: Callable[[Usage], None] = lambda usage: None
    """Called for each request that may have been billed, however it ended."""
    tokens: float = math.inf
    cost: float = math.inf
    deadline: float = math.inf
    """By the event loop's clock."""

    def charge(self, usage: Usage) -> None:
        self.tokens -= usage.tokens
        self.cost -= usage.cost or 0
        self.on_charge(usage)


class OverBudget(Exception):
    """A reply was cut short by the limit named `limit`."""

    def __init__(self, limit: str) -> None:
        super().__init__(limit)
        self.limit = limit
