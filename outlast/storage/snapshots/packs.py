"""Groups small files into packs. Content decides where a pack ends, so similar trees share most packs."""

import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from outlast.storage.snapshots.contracts import TreeEntry

PACK_MIN_BYTES = 2**20
PACK_SPREAD_BYTES = 3 * 2**20
"""How far a pack runs past its minimum size, on average."""
PACK_MAX_BYTES = 8 * 2**20
MAX_UNSORTED_BYTES = 64 * 2**20


class SmallFile(NamedTuple):
    path: str
    entry: TreeEntry
    content: bytes


Pack = list[SmallFile]


class Packer:
    """Packs files in order of path. While they arrive in that order, each pack is ready when it is full."""

    def __init__(self) -> None:
        self._waiting: Pack = []
        self._size = 0
        self._last, self._in_order = "", True

    def add(self, file: SmallFile) -> Iterable[Pack]:
        """The packs that the file completes."""
        self._waiting.append(file)
        self._size += len(file.content)
        last, self._last = self._last, _position(file)
        self._in_order = self._in_order and last <= self._last
        is_due = _ends_pack(self._size, file.content) if self._in_order else self._size >= MAX_UNSORTED_BYTES
        return self.flush() if is_due else ()

    def flush(self) -> Iterable[Pack]:
        files, self._waiting, self._size = self._waiting, [], 0
        if self._in_order:
            return [files] if files else []
        return packs(sorted(files, key=_position))


def packs(files: Iterable[SmallFile]) -> Iterator[Pack]:
    pack: Pack = []
    size = 0
    for file in files:
        pack.append(file)
        size += len(file.content)
        if _ends_pack(size, file.content):
            yield pack
            pack, size = [], 0
    if pack:
        yield pack


def _ends_pack(size: int, content: bytes) -> bool:
    return size >= PACK_MAX_BYTES or (
        size >= PACK_MIN_BYTES and zlib.crc32(content) % PACK_SPREAD_BYTES < len(content)
    )


def _position(file: SmallFile) -> str:
    """A sort key for the order of a tree walk, where a directory's contents follow its name."""
    return file.path.replace("/", "\0")
