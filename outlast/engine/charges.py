"""What a task has paid for that is in no checkpoint yet.

A charge normally goes into the next checkpoint from memory. When that checkpoint may be far off, or made by
another worker, the charge is stored beside the last one. Whichever checkpoint follows that one counts it,
and since only one can follow, it is counted once.
"""

import asyncio

from outlast.core.contracts import Usage
from outlast.storage.checkpoints.records import StoredCharges
from outlast.storage.checkpoints.task_store import TaskStore


class Charges:
    def __init__(self, task_store: TaskStore) -> None:
        self._task_store = task_store
        self._in_memory = Usage()
        self._stored: dict[int, StoredCharges] = {}

    def add(self, usage: Usage) -> None:
        self._in_memory += usage

    def take(self) -> Usage:
        """Those in memory. Add them again if the checkpoint that takes them is dropped."""
        taken, self._in_memory = self._in_memory, Usage()
        return taken

    def stored(self, after: int) -> StoredCharges:
        return self._stored.get(after) or StoredCharges()

    def total(self, after: int) -> Usage:
        return self._in_memory + self.stored(after).usage

    async def load(self, after: int) -> None:
        """Needed unless this worker has held the task since that step."""
        if record := await asyncio.to_thread(self._task_store.charges, after):
            self._stored = {after: record}

    async def store(self, after: int, *, broken_replies: int = 0) -> None:
        if self._in_memory == Usage() and not broken_replies:
            return
        before = self.stored(after)
        record = StoredCharges(
            usage=before.usage + self.take(), broken_replies=before.broken_replies + broken_replies
        )
        self._stored = {after: record}  # First, so that it still counts here if the store is away.
        await asyncio.to_thread(self._task_store.put_charges, after, record)
