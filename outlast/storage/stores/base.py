"""What a store can do."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple, Protocol


class StoredObject(NamedTuple):
    key: str
    size: int
    modified: datetime


class Store(Protocol):
    """Whole objects under `/`-separated keys. Blocking, and safe to share between threads.

    A store that cannot be reached raises `Outage`; a missing bucket or refused key raises `OutlastError`.
    A write is atomic, and durable when it returns.
    """

    url: str

    def get(self, key: str) -> bytes | None:
        """The object, or None if there is none."""

    def exists(self, key: str) -> bool: ...

    def put(self, key: str, data: bytes) -> None:
        """Write, replacing what is there."""

    def create(self, key: str, data: bytes) -> bool:
        """Write unless the key is taken. False may also mean that an earlier try of this call got through."""

    def list(self, prefix: str, *, after: str = "", limit: int | None = None) -> Iterator[StoredObject]:
        """The objects below the folder `prefix` (ending in `/`) whose key sorts after `after`, in order."""

    def folders(self, prefix: str) -> Iterator[str]:
        """The names of the folders directly below `prefix`."""

    def delete(self, keys: Iterable[str]) -> None:
        """Remove objects. Missing ones are no error."""
