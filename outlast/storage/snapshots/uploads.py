"""Puts bulk content into the objects that all tasks share.

An upload starts at once, and a claim follows for each batch. A collector may delete an object before it is
claimed. So each object's bytes are kept until after the claim, and stored again if the object is gone.
"""

from concurrent.futures import Future, wait
from typing import NamedTuple

from outlast.core.faults import fault_point
from outlast.core.text import digest
from outlast.storage.snapshots.collect import claim
from outlast.storage.snapshots.objects import Objects, compress, corrupt, shared_key

BATCH_BYTES = 28 * 2**20
"""One claim covers this much. One batch is uploaded while the next is filled.

With a slow store, both batches are in memory with their compressed copies, which is four times this much.
"""


class Upload(NamedTuple):
    data: bytes | None = None
    """None for an object that another task stored."""
    running: Future[None] | None = None


class Uploads:
    def __init__(self, objects: Objects, task: str) -> None:
        self._store = objects.store
        self._pool = objects.pool
        self._task = task
        self._added: set[str] = set()
        self._unclaimed: dict[str, Upload] = {}
        self._claimed: dict[str, Upload] = {}

    def add(self, data: bytes, key: str = "") -> str:
        """The key under which the data will be stored after `claim` and `confirm`."""
        key = key or shared_key(digest(data))
        if key not in self._added:
            self._added.add(key)
            fault_point("snapshot.before_write")
            self._unclaimed[key] = Upload(data, self._pool.submit(self._ensure, key, data))
            if sum(len(upload.data or b"") for upload in self._unclaimed.values()) >= BATCH_BYTES:
                self.claim()
        return key

    def keep(self, key: str) -> None:
        """Adds an object that another task stored."""
        if key not in self._added:
            self._added.add(key)
            self._unclaimed[key] = Upload()

    def claim(self) -> None:
        if self._unclaimed:
            claim(self._store, self._task, self._unclaimed)
            self.confirm()
            self._claimed, self._unclaimed = self._unclaimed, {}

    def confirm(self) -> None:
        """Returns once all that has been claimed is in the store."""
        if not self._claimed:
            return
        for _, running in self._claimed.values():
            if running:
                running.result()
        list(self._pool.map(self._ensure, self._claimed, [data for data, _ in self._claimed.values()]))
        self._claimed = {}
        fault_point("snapshot.pack_written")

    def abandon(self) -> None:
        uploads = [*self._claimed.values(), *self._unclaimed.values()]
        wait([running for _, running in uploads if running and not running.cancel()])

    def _ensure(self, key: str, data: bytes | None) -> None:
        if self._store.exists(key):
            return
        if data is None:
            raise corrupt(self._store, key, "is missing")
        self._store.create(key, compress(data, level=1))
