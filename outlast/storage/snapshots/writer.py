"""Turns a stream of changes into one new layer."""

import hashlib
import re
import zlib
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import Self

from outlast.storage.snapshots.changes import CHUNK_BYTES, Change
from outlast.storage.snapshots.contracts import Entry, Piece
from outlast.storage.snapshots.draft import Draft, bad
from outlast.storage.snapshots.layers import INLINE, Index, LayerStack, encode
from outlast.storage.snapshots.objects import SHARED, Objects, digest, shared_key
from outlast.storage.snapshots.uploads import Uploads

INLINE_BYTES = 256 * 2**10
"""A step's small files travel inside its layer if they come to no more than this."""
MERGED_INLINE_BYTES = 4 * 2**20
"""The same for the files that a layer takes over from those it replaces."""
PACK_MIN_BYTES = 2**20
PACK_SPREAD_BYTES = 3 * 2**20
"""How far past its least size a pack runs, on average."""
PACK_MAX_BYTES = 8 * 2**20

SPOOL = "spool"
"""The key of content that has not been given its place yet."""


class Writer:
    def __init__(self, objects: Objects, task: str, draft: Draft) -> None:
        self.draft = draft
        self._objects = objects
        self._uploads = Uploads(objects, task)
        # Small files wait here so that they are packed in order of path, whatever order they came in.
        self._spool = SpooledTemporaryFile(CHUNK_BYTES)  # noqa: SIM115
        self._spooled = 0
        self._inline = bytearray()
        self._borrowed: set[str] = set()
        """The layers of other snapshots that hold content of this one."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._uploads.abandon()
        self._spool.close()

    def add(self, change: Change) -> None:
        self.draft.admit(change)
        entry = None
        if change.kind == "file":
            entry = self._file(change)
        elif change.kind != "gone":
            target = change.target if change.kind == "symlink" else ""
            entry = Entry(change.kind, change.mode & 0o7777, change.mtime_ns, target=target)
        self.draft.set(change.path, entry)

    def take(self, path: str, entry: Entry) -> None:
        """Adds an entry of another snapshot, whose task may then be deleted.

        Shared content is claimed, and content that lies in a layer is copied into the new one.
        """
        if entry == self.draft.get(path):
            return
        self.draft.admit(Change(path, *entry[:-1]))
        self.draft.set(path, entry)
        for key, _, _ in entry.pieces:
            if key.startswith(SHARED):
                self._uploads.keep(key)
            else:
                self._borrowed.add(key)

    def seal(self, index: Index, below: LayerStack, replaced: set[str]) -> bytes:
        """Stores all that the layer will name, and returns the layer."""
        small = sorted((path, entry) for path, entry in index.items() if entry and len(entry.pieces) == 1)
        fresh = {path: entry for path, entry in small if entry.pieces[0].key == SPOOL}
        self._place(index, fresh, (self._unspool(entry.pieces[0]) for entry in fresh.values()), INLINE_BYTES)
        # Taking content along is what keeps a restore from having to read every layer ever written.
        leaving = replaced | self._borrowed
        held = [(path, entry) for path, entry in small if entry.pieces[0].key in leaving]
        carried = dict(sorted(held, key=lambda item: item[1].pieces))
        contents = self._objects.stream(entry.pieces[0] for entry in carried.values())
        self._place(index, carried, contents, MERGED_INLINE_BYTES)
        self._uploads.send()
        layer = encode(below.layers, index, bytes(self._inline))
        self._uploads.join()
        return layer

    def _file(self, change: Change) -> Entry:
        mode = change.mode & 0o7777
        group = hashlib.sha256(ascii((mode, change.mtime_ns)).encode()) if change.link_group else None
        pieces: list[Piece] = []
        for chunk in _chunks(change):
            if change.size > CHUNK_BYTES:
                pieces.append(
                    self._large(change, chunk, min(CHUNK_BYTES, change.size - len(pieces) * CHUNK_BYTES))
                )
                if group:
                    group.update(pieces[-1].key.encode())
            elif isinstance(chunk, bytes):
                pieces.append(Piece(SPOOL, self._spooled, len(chunk)))
                self._spooled += self._spool.write(chunk)
                if group:
                    group.update(chunk)
        # Names come from the sandbox. Bound to the content, a name cannot join files that differ.
        link_group = group_name(change.link_group) + group.hexdigest()[:16] if group else ""
        return Entry("file", mode, change.mtime_ns, change.size, "", link_group, tuple(pieces))

    def _large(self, change: Change, chunk: bytes | str, size: int) -> Piece:
        key = shared_key(chunk if isinstance(chunk, str) else digest(chunk))
        known = self.draft.stack.chunk(key)
        if known and known.size == size:
            return known
        if isinstance(chunk, str):
            raise bad(change.path, "it names a chunk that the last snapshot does not have")
        return Piece(self._uploads.add(chunk, key), 0, size)

    def _unspool(self, piece: Piece) -> bytes:
        self._spool.seek(piece.offset)
        return self._spool.read(piece.size)

    def _place(
        self, index: Index, files: dict[str, Entry], contents: Iterable[bytes], inline_bytes: int
    ) -> None:
        inline = sum(entry.size for entry in files.values()) <= inline_bytes
        for pack in _packs(zip(files, contents, strict=True)):
            data = b"".join(pack.values())
            if inline:
                key, offset = INLINE, len(self._inline)
                self._inline += data
            else:
                key, offset = self._uploads.add(data), 0
            for path, content in pack.items():
                index[path] = files[path]._replace(pieces=(Piece(key, offset, len(content)),))
                offset += len(content)


def _packs(files: Iterable[tuple[str, bytes]]) -> Iterator[dict[str, bytes]]:
    """Content decides where a pack ends, so trees that differ in a few files share most packs."""
    pack: dict[str, bytes] = {}
    size = 0
    for path, content in files:
        pack[path] = content
        size += len(content)
        if size >= PACK_MAX_BYTES or (
            size >= PACK_MIN_BYTES and zlib.crc32(content) % PACK_SPREAD_BYTES < len(content)
        ):
            yield pack
            pack, size = {}, 0
    if pack:
        yield pack


def _chunks(change: Change) -> Iterator[bytes | str]:
    """A file's content, cut at multiples of `CHUNK_BYTES` and held to its stated size."""
    left = change.size
    held = bytearray()
    for part in change.content:
        due = min(left, CHUNK_BYTES)
        if isinstance(part, str):
            if held or not left or change.size <= CHUNK_BYTES:
                raise bad(change.path, "it has a hash where content is due")
        elif len(held) + len(part) > left:
            raise bad(change.path, f"it has more than its stated {change.size:,} bytes")
        elif held or len(part) != due or not part:
            held += part
            while left and len(held) >= (due := min(left, CHUNK_BYTES)):
                yield bytes(held[:due])
                del held[:due]
                left -= due
            continue
        yield part if isinstance(part, str) else bytes(part)
        left -= due
    if left:
        raise bad(change.path, f"it has fewer than its stated {change.size:,} bytes")


def group_name(link_group: str) -> str:
    """The first half of a stored group. A group that comes back from a restore keeps it."""
    is_stored = re.fullmatch("[0-9a-f]{32}", link_group)
    return (link_group if is_stored else digest(ascii(link_group).encode()))[:16]
