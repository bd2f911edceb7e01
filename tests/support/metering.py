"""Counts what a store is asked to do."""

import threading
from collections import Counter

from outlast.storage.stores.s3 import PAGE

REQUESTS = {
    "get": "get",
    "exists": "head",
    "put": "put",
    "create": "put",
    "list": "list",
    "folders": "list",
    "delete": "delete",
}


class Meter(Counter):
    """Requests by kind (get, head, put, list, delete), and `bytes_read` and `bytes_written`."""

    _lock = threading.Lock()

    @property
    def requests(self):
        return sum(self[kind] for kind in set(REQUESTS.values()))

    def attach(self, target, patch=setattr):
        """Counts for one store, or for every store of a class."""
        for name, kind in REQUESTS.items():
            patch(target, name, self._counting(getattr(target, name), kind))
        return self

    def _counting(self, method, kind):
        def counted(*arguments, **options):
            self._add(kind, 1)
            if kind == "put":
                self._add("bytes_written", len(arguments[-1]))
            result = method(*arguments, **options)
            if kind == "get" and result:
                self._add("bytes_read", len(result))
            return self._paged(result) if kind == "list" else result

        return counted

    def _paged(self, items):
        for number, item in enumerate(items):
            if number and number % PAGE == 0:
                self._add("list", 1)
            yield item

    def _add(self, kind, amount):
        with self._lock:
            self[kind] += amount


def metered(store):
    """The store, with a `meter`."""
    store.meter = Meter().attach(store)
    return store
