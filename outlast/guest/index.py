"""The guest's record of the checkpoint that it holds."""

from __future__ import annotations

import os
import stat
from operator import attrgetter

TICK_NS = 20_000_000
WHOLE_SECONDS_TICK_NS = 2_000_000_000


class IndexEntry:
    """One path as the snapshot has it, and how it looked on disk at the time."""

    __slots__ = (
        "digests",
        "group",
        "kind",
        "mode",
        "mtime_ns",
        "shared_inode",
        "signature",
        "size",
        "target",
    )

    def __init__(
        self,
        kind: str,
        mode: int,
        mtime_ns: int,
        size: int = 0,
        target: str = "",
        group: str = "",
        digests: tuple[str, ...] = (),
        signature: tuple[int, ...] | None = None,
    ) -> None:
        self.kind = kind
        self.mode = mode
        self.mtime_ns = mtime_ns
        self.size = size
        self.target = target
        self.group = group
        self.digests = digests
        # While `stat` gives this signature, the content is unchanged. With None, the file must be read to
        # tell.
        self.signature = signature
        # Set if the file has other names, perhaps outside the workspace.
        self.shared_inode: int | None = None

    def fields(self) -> list[object]:
        return [self.kind, self.mode, self.mtime_ns, self.size, self.target, self.group]

    def same_as(self, other: IndexEntry | None) -> bool:
        return other is not None and self.fields() == other.fields() and self.digests == other.digests

    def matches(self, status: os.stat_result) -> bool:
        """Whether `stat` alone shows that the path is unchanged."""
        if self.kind == "dir":
            return (self.mode | stat.S_IFDIR, self.mtime_ns) == (status.st_mode, status.st_mtime_ns)
        return self.signature == signature(status)


signature = attrgetter("st_ctime_ns", "st_mtime_ns", "st_ino", "st_size", "st_mode")


def settled(ctime_ns: int, now_ns: int) -> bool:
    """Whether any write from `now_ns` on will change the ctime. One in the same clock tick might not."""
    return now_ns - ctime_ns > (TICK_NS if ctime_ns % 10**9 else WHOLE_SECONDS_TICK_NS)


def parent(path: str) -> str:
    return path.rpartition("/")[0]


class Index:
    def __init__(self) -> None:
        self.entries: dict[str, IndexEntry] = {}
        self.children: dict[str, set[str]] = {}  # The paths in each directory that has any.
        self.size = 0
        self.linked: set[str] = set()
        self.chunked: set[str] = set()
        # Files with no watch of their own, which could be changed through a hard link without an event.
        self.unwatched: set[str] = set()

    def put(self, path: str, entry: IndexEntry | None) -> None:
        old = self.entries.pop(path, None)
        if old:
            siblings = self.children[parent(path)]
            siblings.remove(path)
            if not siblings:
                del self.children[parent(path)]
            self.size -= old.size
            self.linked.discard(path)
            self.chunked.discard(path)
            self.unwatched.discard(path)
        if entry:
            self.entries[path] = entry
            self.children.setdefault(parent(path), set()).add(path)
            self.size += entry.size
            if entry.kind != "dir":
                self.unwatched.add(path)
            if entry.shared_inode is not None or entry.group:
                self.linked.add(path)
            if len(entry.digests) > 1:
                self.chunked.add(path)

    def subtree(self, top: str) -> list[str]:
        """The entries at and below `top`."""
        paths = [top]
        for path in paths:
            paths += self.children.get(path, ())
        return paths if top in self.entries else paths[1:]

    def is_directory(self, path: str) -> bool:
        entry = self.entries.get(path)
        return entry.kind == "dir" if entry else not path
