"""Counts of what a store was asked to do."""

import threading
from collections import Counter


class Metered:
    def __init__(self) -> None:
        self.meter: Counter[str] = Counter()
        self._meter_lock = threading.Lock()

    def _count(self, **amounts: int) -> None:
        with self._meter_lock:
            self.meter.update(amounts)
