"""Finds where a removed file went. A snapshot records no renames, so content decides, as in git."""

import heapq
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

from outlast.storage.snapshots.changes import CHUNK_BYTES
from outlast.storage.snapshots.contracts import Entry

MIN_SIMILARITY = 0.5
MAX_CANDIDATES = 64
"""How many files are read to find one rename: those nearest in name and size."""


class Renames:
    """Those of one side, among the files that it removed and those that it added."""

    def __init__(
        self, read: Callable[[Entry], bytes], removed: Mapping[str, Entry], added: Mapping[str, Entry]
    ) -> None:
        self._read, self._removed, self._added = read, removed, added
        self._lines: Callable[[Entry], Counter[bytes]] = lru_cache(2 * MAX_CANDIDATES)(self._read_lines)

    def find(self, paths: Iterable[str]) -> dict[str, str]:
        """The new path of each of these that was renamed."""
        found = {}
        for old in paths:
            new = old in self._removed and self._best(old, self._removed[old], self._added)
            # The new file may be more like another removed one, and then it is that one's.
            if new and self._best(new, self._added[new], self._removed) == old:
                found[old] = new
        return found

    def _best(self, path: str, entry: Entry, among: Mapping[str, Entry]) -> str | None:
        def nearness(other: str) -> tuple[bool, int, int]:
            same_name = posixpath.basename(other) == posixpath.basename(path)
            shared_end = posixpath.commonprefix([path[::-1], other[::-1]])
            return same_name, -abs(among[other].size - entry.size), len(shared_end)

        least, most = entry.size * MIN_SIMILARITY, entry.size / MIN_SIMILARITY
        possible = (other for other, found in among.items() if 0 < least <= found.size <= most)
        scores = {
            other: self._similarity(entry, among[other])
            for other in heapq.nlargest(MAX_CANDIDATES, possible, nearness)
        }
        best = max(scores, key=scores.__getitem__, default=None)  # Of equals, the nearest.
        return best if best and scores[best] >= MIN_SIMILARITY else None

    def _similarity(self, one: Entry, other: Entry) -> float:
        """The share of the longer file's bytes that lie in lines, or chunks, that both have."""
        if max(one.size, other.size) > CHUNK_BYTES:
            shared = sum(piece.size for piece in (Counter(one.pieces) & Counter(other.pieces)).elements())
        else:
            shared = sum(map(len, (self._lines(one) & self._lines(other)).elements()))
        return shared / max(one.size, other.size)

    def _read_lines(self, entry: Entry) -> Counter[bytes]:
        return Counter(self._read(entry).splitlines(keepends=True))
