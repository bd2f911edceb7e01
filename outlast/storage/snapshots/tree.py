"""One snapshot, open for reading by path."""

from collections.abc import Iterable, Iterator

from outlast.storage.snapshots.changes import CHUNK_BYTES
from outlast.storage.snapshots.contracts import TreeEntry
from outlast.storage.snapshots.draft import parent_of
from outlast.storage.snapshots.layers import LayerStack
from outlast.storage.snapshots.objects import Objects


class Tree:
    def __init__(self, stack: LayerStack, objects: Objects) -> None:
        self.stack = stack
        self.get = stack.get
        self._objects = objects

    def is_directory(self, path: str) -> bool:
        return not path or is_directory(self.get(path))

    def inside(self, directory: str) -> dict[str, TreeEntry]:
        """Everything below the directory, sorted."""
        return {
            path: entry for path in sorted(set(self.stack.inside(directory))) if (entry := self.get(path))
        }

    def with_parents(self, paths: Iterable[str]) -> dict[str, TreeEntry]:
        """The sorted entries of the paths and of the directories above them, as far as they exist."""
        wanted: set[str] = set()
        for path in paths:
            while path and path not in wanted:
                wanted.add(path)
                path = parent_of(path)
        return {path: entry for path in sorted(wanted) if (entry := self.get(path))}

    def read(self, path: str, limit: int = CHUNK_BYTES) -> bytes:
        """A file's content. It is empty if there is no such file, or if the file is longer than `limit`."""
        entry = self.get(path)
        return self.content(entry) if entry and entry.size <= limit else b""

    def content(self, entry: TreeEntry) -> bytes:
        return b"".join(self.chunks(entry))

    def chunks(self, entry: TreeEntry) -> Iterator[bytes]:
        return self._objects.read(entry.pieces)

    def same_content(self, one: TreeEntry, other: TreeEntry) -> bool:
        if (one.kind, one.size, one.target) != (other.kind, other.size, other.target):
            return False
        if one.pieces == other.pieces:
            return True
        # A large file's whole chunks are named by their content. The rest may be stored in any pieces.
        whole = one.size // CHUNK_BYTES if one.size > CHUNK_BYTES else 0
        if one.pieces[:whole] != other.pieces[:whole]:
            return False
        ends = (b"".join(self._objects.read(entry.pieces[whole:])) for entry in (one, other))
        return next(ends) == next(ends)

    def same(self, one: TreeEntry | None, other: TreeEntry | None) -> bool:
        """Whether the two agree in kind, mode and content. Times do not count."""
        if one is None or other is None:
            return one is other
        return one.mode == other.mode and self.same_content(one, other)

    def changed_since(self, before: "Tree") -> list[str]:
        """The paths that differ in kind, mode or content, sorted."""
        paths = self.stack.differences(before.stack)
        # Compare in the order of the store, so that each pack is fetched once.
        paths.sort(key=lambda path: entry.pieces[:1] if (entry := before.get(path)) else ())
        return sorted(path for path in paths if not self.same(before.get(path), self.get(path)))


def is_directory(entry: TreeEntry | None) -> bool:
    return entry is not None and entry.kind == "dir"


def is_file(entry: TreeEntry | None) -> bool:
    return entry is not None and entry.kind == "file"
