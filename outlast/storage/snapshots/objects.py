"""Compressed objects that are named by the hash of what they hold."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby, islice
from typing import Generic, TypeVar

import zstandard
from cachetools import LRUCache

from outlast.core.error_kinds import CORRUPT_OBJECT
from outlast.core.errors import OutlastError
from outlast.core.text import digest
from outlast.storage.snapshots import embedded
from outlast.storage.snapshots.contracts import Piece
from outlast.storage.stores.base import Store

SHARED = "content/"
CACHE_BYTES = 64 * 2**20
READ_AHEAD = 8
AT_ONCE_BYTES = 32 * 2**20

T = TypeVar("T")


def shared_key(sha256: str) -> str:
    return SHARED + sha256


def compress(data: bytes, level: int = 3) -> bytes:
    return zstandard.compress(data, level)


def corrupt(store: Store, key: str, state: str) -> OutlastError:
    return OutlastError(CORRUPT_OBJECT, f"The object {key} in {store.url} {state}: restore it from a backup.")


def unpack(store: Store, key: str, stored: bytes) -> bytes:
    """Decompress an object, and check it against the hash in its key."""
    decompressor = zstandard.ZstdDecompressor()
    try:
        if 0 <= zstandard.frame_content_size(stored) <= AT_ONCE_BYTES:
            data = decompressor.decompress(stored)
        else:  # Use a stream, because a damaged header could ask for any amount of memory.
            data = decompressor.decompressobj(write_size=2**20).decompress(stored)
    except zstandard.ZstdError:
        raise corrupt(store, key, "is damaged") from None
    if digest(data) != key.rpartition("/")[2]:
        raise corrupt(store, key, "does not match its hash")
    return data


class Cache(Generic[T]):
    """The most recently used values, up to a total weight. Safe to share between threads."""

    def __init__(self, capacity: int, weigh: Callable[[T], int]) -> None:
        self._values: LRUCache[str, T] = LRUCache(capacity, weigh)
        self._lock = threading.Lock()

    def get(self, key: str) -> T | None:
        with self._lock:
            return self._values.get(key)

    def add(self, key: str, value: T) -> None:
        with self._lock:
            if self._values.getsizeof(value) <= self._values.maxsize:
                self._values[key] = value

    def drop(self, key: str) -> None:
        with self._lock:
            self._values.pop(key, None)


class Objects:
    """Reads the content of packs, chunks and layers."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.pool = ThreadPoolExecutor(32, "snapshots")
        """All tasks share this pool. Work in it must never wait for other work in it."""
        self.cache: Cache[bytes] = Cache(CACHE_BYTES, lambda content: len(content) + 1024)

    def fetch(self, key: str) -> bytes:
        """A whole pack, chunk or layer, read without the cache."""
        if embedded.is_unplaced(key):
            return unpack(self.store, key, embedded.decode_text(embedded.text_of(key)))
        holder = embedded.object_key(key)
        stored = self.store.get(holder)
        if stored is None:
            raise corrupt(self.store, holder, "is missing")
        if holder != key:
            stored = embedded.extract(stored, key.rpartition("/")[2])
        return unpack(self.store, key, stored)

    def content(self, key: str, *, keep: bool = False) -> bytes:
        content = self.cache.get(key)
        if content is None:
            content = self.fetch(key)
            if not key.startswith(SHARED):
                content = content.partition(b"\n")[2]  # A layer's first line is its index.
            if keep:
                self.cache.add(key, content)
        return content

    def read(self, pieces: tuple[Piece, ...]) -> Iterator[bytes]:
        """One file. A small file's pack is kept, since its neighbours tend to be read next."""
        if len(pieces) == 1:
            key, offset, size = pieces[0]
            yield self.content(key, keep=True)[offset : offset + size]
        else:
            yield from self.stream(pieces)

    def stream(self, pieces: Iterable[Piece]) -> Iterator[bytes]:
        """The bytes of each piece, fetched ahead. Neighbours in one object share a request."""
        runs = (
            (self.pool.submit(self.content, key), [*run]) for key, run in groupby(pieces, lambda p: p.key)
        )
        ahead: deque[tuple[Future[bytes], list[Piece]]] = deque(islice(runs, READ_AHEAD))
        try:
            while ahead:
                fetched, run = ahead.popleft()
                content = fetched.result()
                ahead.extend(islice(runs, 1))
                for _, offset, size in run:
                    yield content[offset : offset + size]
        finally:
            for fetched, _ in ahead:
                fetched.cancel()
