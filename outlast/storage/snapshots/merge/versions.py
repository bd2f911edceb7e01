"""One version of a file as git sees it, whether it lies in a snapshot, on a disk or in memory."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial

from outlast.core.text import digest
from outlast.storage.snapshots.changes import CHUNK_BYTES, Change
from outlast.storage.snapshots.contracts import TreeEntry
from outlast.storage.snapshots.objects import shared_key
from outlast.storage.snapshots.scratch import EXECUTABLE, FILE, SYMLINK, git_mode
from outlast.storage.snapshots.tree import Tree

MAX_TEXT_BYTES = 8 * CHUNK_BYTES


@dataclass(frozen=True, eq=False)
class Version:
    mode: str
    size: int
    chunks: Callable[[], Iterable[bytes]]
    """The content, or a symlink's target. Outside a snapshot, it is cut at multiples of `CHUNK_BYTES`."""
    entry: TreeEntry | None = None
    """Set if the content lies in a snapshot."""
    tree: Tree | None = None

    @staticmethod
    def of(content: bytes, mode: str = FILE, entry: TreeEntry | None = None) -> "Version":
        starts = range(0, len(content), CHUNK_BYTES)
        return Version(mode, len(content), lambda: (content[n : n + CHUNK_BYTES] for n in starts), entry)

    @staticmethod
    def at(tree: Tree, path: str) -> "Version | None":
        """None unless the path is a file or a symlink, the kinds that git knows."""
        entry = tree.get(path)
        if entry and entry.kind == "symlink":
            return Version.of(os.fsencode(entry.target), SYMLINK, entry)
        if entry and entry.kind == "file":
            return Version(git_mode(entry), entry.size, partial(tree.chunks, entry), entry, tree)
        return None

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def text(self) -> bytes | None:
        """The content, if git would merge it by lines."""
        if self.mode == SYMLINK or self.size > MAX_TEXT_BYTES:
            return None
        return None if b"\0" in (content := self.read())[:8000] else content

    def permissions(self, bits: int) -> int:
        """The mode `bits`, with the execute bits changed only if they disagree with this version."""
        if self.mode == EXECUTABLE:
            return bits if bits & 0o100 else bits | (bits & 0o444) >> 2 | 0o100
        return bits & ~0o111 if bits & 0o100 else bits

    def change(self, path: str, mtime_ns: int, bits: int = 0o644) -> Change:
        if self.mode == SYMLINK:
            return Change(path, "symlink", 0o777, mtime_ns, target=os.fsdecode(self.read()))
        return Change(path, "file", self.permissions(bits), mtime_ns, self.size, content=self.chunks())

    def blob(self) -> bytes:
        """What git is given. A large file is replaced by a short binary that names its chunks."""
        if self.size <= MAX_TEXT_BYTES:
            return self.read()
        keys, unnamed = list[str](), self.chunks()
        if self.entry and self.tree:  # A snapshot names each whole chunk by its content already.
            whole, pieces = self.size // CHUNK_BYTES, self.entry.pieces
            keys = [piece.key for piece in pieces[:whole]]
            unnamed = filter(None, [self.tree.content(self.entry._replace(pieces=pieces[whole:]))])
        keys += (shared_key(digest(chunk)) for chunk in unnamed)
        return b"\0" + hashlib.sha256(" ".join(keys).encode()).digest()

    @cached_property
    def id(self) -> str:
        return blob_id(self.blob())


def blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


def same(one: Version | None, other: Version | None) -> bool:
    if one is other or one is None or other is None:
        return one is other
    if (one.mode, one.size) != (other.mode, other.size):
        return False
    if one.entry and other.entry and one.entry.pieces and one.entry.pieces == other.entry.pieces:
        return True
    return one.id == other.id


def split_batch(output: bytes) -> dict[str, bytes]:
    """The objects that `git cat-file --batch` printed, by id. It leaves out those that are missing."""
    objects, start = {}, 0
    while start < len(output):
        end = output.index(b"\n", start)
        name, *details = output[start:end].decode().split()
        start = end + 1
        if len(details) == 2:
            objects[name] = output[start : start + int(details[1])]
            start += int(details[1]) + 1
    return objects
