"""A task's messages, or its events of one name: numbered in the order of arrival, each id once. Blocking."""

from collections.abc import Iterator
from itertools import count

from outlast.core.text import digest
from outlast.storage.checkpoints.records import MessageId, StoredMessage
from outlast.storage.checkpoints.task_store import TaskStore, numbered


class MessageLog:
    """Two writers may append the same message. The entry that first claims its id wins."""

    def __init__(self, task_store: TaskStore, event: str | None = None) -> None:
        self._task_store = task_store
        self._folder = "said" if event is None else f"events/{digest(event)}"

    def append(self, message: StoredMessage) -> None:
        assert message.id
        if self.number_of(message.id) is not None:
            return
        number = self.count() + 1
        while self._task_store.add(numbered(self._folder, number), message).id != message.id:
            number += 1
        self.claim(message.id, number)

    def count(self) -> int:
        return self._task_store.highest(self._folder) or 0

    def get(self, number: int) -> StoredMessage | None:
        return self._task_store.get(StoredMessage, numbered(self._folder, number))

    def after(self, last_read: int) -> Iterator[tuple[int, StoredMessage]]:
        for number in count(last_read + 1):
            if (message := self.get(number)) is None:
                return
            if message.id is None or self._stands(message.id, number):
                yield number, message

    def number_of(self, message_id: str) -> int | None:
        claim = self._task_store.get(MessageId, self._id_key(message_id))
        return claim.number if claim else None

    def claim(self, message_id: str, number: int) -> int:
        return self._task_store.add(self._id_key(message_id), MessageId(number=number)).number

    def _stands(self, message_id: str, number: int) -> bool:
        claimed = self.number_of(message_id)
        return number == (self.claim(message_id, number) if claimed is None else claimed)

    def _id_key(self, message_id: str) -> str:
        return f"ids/{digest(f'{self._folder}/{message_id}')}"
