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
    """When the time limit is reached, by the event loop's clock."""

    def check(self) -> None:
        """Call this before each request, since one step may make several."""
        for limit, left in (("tokens", self.tokens), ("cost", self.cost)):
            if left <= 0:
                raise OverBudget(limit)

    def charge(self, usage: Usage) -> None:
        self.tokens -= usage.tokens
        self.cost -= usage.cost or 0
        self.on_charge(usage)


class OverBudget(Exception):
    """The limit named `limit` has cut a reply short, or leaves nothing for another."""

    def __init__(self, limit: str) -> None:
        super().__init__(limit)
        self.limit = limit
