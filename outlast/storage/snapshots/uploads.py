"""Puts bulk content into the objects that all tasks share."""

from concurrent.futures import Future, wait

from outlast.core.faults import fault_point
from outlast.storage.snapshots.collect import claim
from outlast.storage.snapshots.objects import Objects, compress, corrupt, digest, shared_key

BATCH_BYTES = 32 * 2**20
"""One claim covers this much. One batch is uploaded while the next is filled."""


class Uploads:
    def __init__(self, objects: Objects, task: str) -> None:
        self._store = objects.store
        self._pool = objects.pool
        self._task = task
        self._added: set[str] = set()
        self._batch: dict[str, bytes] = {}
        """An object that is only to be claimed has no bytes."""
        self._running: list[Future[None]] = []

    def add(self, data: bytes, key: str = "") -> str:
        """The key under which the data will be stored after `send` and `join`."""
        key = key or shared_key(digest(data))
        if key not in self._added:
            self._added.add(key)
            self._batch[key] = data
            if sum(map(len, self._batch.values())) >= BATCH_BYTES:
                self.send()
        return key

    def keep(self, key: str) -> None:
        """Claims an object that another task stored."""
        if key not in self._added:
            self._added.add(key)
            self._batch[key] = b""

    def abandon(self) -> None:
        wait([upload for upload in self._running if not upload.cancel()])

    def send(self) -> None:
        if not self._batch:
            return
        fault_point("snapshot.before_write")
        claim(self._store, self._task, self._batch)
        self.join()
        self._running = [self._pool.submit(self._upload, *item) for item in self._batch.items()]
        self._batch = {}

    def join(self) -> None:
        for upload in self._running:
            upload.result()

    def _upload(self, key: str, data: bytes) -> None:
        if not self._store.exists(key):
            if not data:
                raise corrupt(self._store, key, "is missing")
            self._store.create(key, compress(data))
        fault_point("snapshot.pack_written")
