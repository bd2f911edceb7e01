"""Turns a stream of changes into one new layer."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from outlast.core.text import digest
from outlast.storage.snapshots import appends
from outlast.storage.snapshots.changes import CHUNK_BYTES, Change
from outlast.storage.snapshots.contracts import Piece, TreeEntry
from outlast.storage.snapshots.draft import Draft, bad
from outlast.storage.snapshots.layers import INLINE, Index, LayerStack, encode
from outlast.storage.snapshots.objects import SHARED, Objects, shared_key
from outlast.storage.snapshots.packs import Pack, Packer, SmallFile, packs
from outlast.storage.snapshots.uploads import Uploads

INLINE_BYTES = 256 * 2**10
"""A step's small files are stored inside its layer if they total no more than this."""
MERGED_INLINE_BYTES = 4 * 2**20
"""The same limit for the files that a layer takes over from the layers that it replaces."""


class Writer:
    def __init__(self, objects: Objects, task: str, draft: Draft) -> None:
        self.draft = draft
        self._objects = objects
        self._uploads = Uploads(objects, task)
        self._packer = Packer()
        self._small_bytes = 0
        self._inline = bytearray()
        self._borrowed: set[str] = set()
        """The layers of other snapshots that hold content of this one."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._uploads.abandon()

    def add(self, change: Change) -> None:
        self.draft.admit(change)
        path, kind, mode, mtime_ns, _, target, _, _ = change
        if kind == "file":
            self._add_file(change)
        elif kind == "gone":
            self.draft.set(path, None)
        else:
            self.draft.set(
                path, TreeEntry(kind, mode & 0o7777, mtime_ns, 0, target if kind == "symlink" else "")
            )

    def take(self, path: str, entry: TreeEntry) -> None:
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

    def take_files(self, files: Mapping[str, TreeEntry]) -> None:
        """`take` for many new files, whose content is all shared. No change may follow."""
        self.draft.add_files(files)
        for key in {piece.key for entry in files.values() for piece in entry.pieces}:
            self._uploads.keep(key)

    def finish(self) -> Index:
        """What differs from the base."""
        for pack in self._packer.flush():
            self._place_new(pack)
        self._uploads.claim()
        return self.draft.finish()

    def seal(self, index: Index, below: LayerStack, replaced: set[str]) -> bytes:
        """Stores all that the layer will name, and returns the layer."""
        # Move content out of replaced layers, or a restore would have to read every layer ever written.
        if leaving := replaced | self._borrowed:
            self._carry(index, leaving)
        layer = encode(below.layers, index, bytes(self._inline))
        self._uploads.confirm()
        return layer

    def _add_file(self, change: Change) -> None:
        path, _, mode, mtime_ns, size, _, link_group, _ = change
        mode &= 0o7777
        content = b""
        pieces: tuple[Piece, ...] = ()
        # Hard links are never stored as appends, since all the names of one file must get the same pieces.
        old = None if link_group or size < appends.MIN_BYTES else self.draft.stack.get(path)
        if size > CHUNK_BYTES:
            chunks = enumerate(_chunks(change))
            pieces = tuple(piece for n, chunk in chunks for piece in self._chunk(change, n, chunk, old))
        else:
            content = _whole(change)
            if old and 0 < old.size <= size and (pieces := self._appended(old, content)):
                content = b""
        if link_group:
            # The sandbox chooses group names. Adding a hash of the file keeps a name from linking files that
            # differ.
            identity = ascii((mode, mtime_ns)) + "".join(piece.key for piece in pieces)
            link_group = group_name(link_group) + hashlib.sha256(identity.encode() + content).hexdigest()[:16]
        entry = TreeEntry("file", mode, mtime_ns, size, "", link_group, pieces)
        self.draft.set(path, entry)
        if content:
            self._small_bytes += size
            for pack in self._packer.add(SmallFile(path, entry, content)):
                self._place_new(pack)

    def _appended(self, old: TreeEntry, content: bytes) -> tuple[Piece, ...]:
        """The pieces of a small file that seems to have been appended to. Empty for any other file."""
        leading, key = appends.leading_pieces(old.pieces, content), old.pieces[0].key
        if key.startswith(SHARED):
            # Guess from the size, since comparing would fetch a whole pack. Such content is uploaded in any
            # case.
            seems_to_grow = len(content) > max(old.size, INLINE_BYTES)
        else:
            seems_to_grow = len(content) > old.size and content.startswith(
                next(self._objects.read(old.pieces))
            )
        return (
            tuple(appends.extended(leading, content, self._uploads.add)) if leading or seems_to_grow else ()
        )

    def _chunk(
        self, change: Change, number: int, chunk: bytes | str, old: TreeEntry | None
    ) -> Sequence[Piece]:
        """A chunk of a large file is one piece. Only the last may be several, if the file has grown."""
        size = min(CHUNK_BYTES, change.size - number * CHUNK_BYTES)
        key = shared_key(chunk if isinstance(chunk, str) else digest(chunk))
        known = self.draft.stack.chunk(key)
        if known and known.size == size:
            return [known]
        if isinstance(chunk, str):
            for pieces in self.draft.stack.split_chunks():
                is_as_long = sum(piece.size for piece in pieces) == size
                if is_as_long and digest(b"".join(self._objects.stream(pieces))) == chunk:
                    return pieces
            raise bad(change.path, "it names a chunk that the last snapshot does not have")
        if old and size < CHUNK_BYTES and (leading := appends.leading_pieces(old.pieces[number:], chunk)):
            return appends.extended(leading, chunk, self._uploads.add)
        return [Piece(self._uploads.add(chunk, key), 0, size)]

    def _place_new(self, pack: Pack) -> None:
        index = self.draft.index
        # A later change of the same stream may have replaced or removed a file.
        if current := [file for file in pack if index[file.path] is file.entry]:
            self._place(index, current, inline=self._small_bytes <= INLINE_BYTES)

    def _carry(self, index: Index, leaving: set[str]) -> None:
        """Copy the content that lies in the `leaving` layers into the new layer, or into packs."""
        held = [
            (path, entry)
            for path, entry in index.items()
            if entry and entry.pieces and entry.pieces[0].key in leaving
        ]
        held.sort(key=lambda item: item[1].pieces)
        inline = sum(entry.size for _, entry in held) <= MERGED_INLINE_BYTES
        contents = self._objects.stream(entry.pieces[0] for _, entry in held)
        for pack in packs(SmallFile(*item, content) for item, content in zip(held, contents, strict=True)):
            self._place(index, pack, inline)
        self._uploads.claim()

    def _place(self, index: Index, pack: Pack, inline: bool) -> None:
        data = b"".join([file.content for file in pack])
        if inline:
            key, offset = INLINE, len(self._inline)
            self._inline += data
        else:
            key, offset = self._uploads.add(data), 0
        for path, entry, _ in pack:
            index[path] = TreeEntry(*entry[:-1], (Piece(key, offset, entry.size),))
            offset += entry.size


def _whole(change: Change) -> bytes:
    """The content of a file that is one chunk or none."""
    match change.content:
        case [bytes() as content] if len(content) == change.size:  # This is the usual form of a small file.
            return content
    return b"".join(chunk for chunk in _chunks(change) if isinstance(chunk, bytes))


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
    """The first half of a stored link group's name. A group that comes back from a restore keeps it."""
    is_stored = re.fullmatch("[0-9a-f]{32}", link_group)
    return (link_group if is_stored else digest(ascii(link_group).encode()))[:16]
