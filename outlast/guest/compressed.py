"""Refuses to store a secret in git's objects, archives and names, where no placeholder can replace it."""

from __future__ import annotations

import os
import re
import zlib
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import islice

from .wire import CHUNK_BYTES, Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO, Callable, Container, Iterable, Iterator

    from .index import IndexEntry
    from .secrets import Secrets
    from .tree import Tree

LOOSE_OBJECT = re.compile(r"(^|/)objects/[0-9a-f]{2}/[0-9a-f]{38,62}$")
PACKS = (".pack", ".bundle")
_ZIP, _GZIP, _BZIP2, _XZ = b"PK\3\4", b"\x1f\x8b", b"BZh", b"\xfd7zXZ"
"""Archives are known by their first bytes, not their names: wheels, jars and spreadsheets are zip files."""
IN_GIT = "A secret's value was staged or committed in git. Keep the file that has it out of git."
MAX_ARCHIVE_CHUNKS = 2**18
"""Bounds the work for an archive that expands without end."""
_READ_BYTES = 2**13
_OFFSET_DELTA, _NAMED_DELTA = 6, 7
_SHA1_BYTES, _SHA256_BYTES = 20, 32


def refuse_secrets(tree: Tree, paths: Iterable[str], stored: Container[str], secrets: Secrets) -> None:
    """Refuse git objects and archives that hold a secret.

    A value that the user attached is allowed anywhere, since the store already has it.
    """
    attached = tree.attached_secrets()
    for path in paths:
        if LOOSE_OBJECT.search(path):
            # Git never rewrites an object that it already has. It only updates the file's time.
            if path not in stored and secrets.any_in(_contents(tree, path, _stream), but=attached):
                raise Refusal("bad_snapshot", IN_GIT)
        elif path.endswith(PACKS):
            is_touched = path in stored and "objects/pack/" in path
            if not is_touched and secrets.any_in(_contents(tree, path, _pack), attached, binary=True):
                raise Refusal("bad_snapshot", IN_GIT)
        else:
            contents = islice(_contents(tree, path, _archive), MAX_ARCHIVE_CHUNKS)
            if secrets.any_in(contents, attached, binary=True):
                problem = f"The archive {secrets.masker().mask(path)} holds a secret's value."
                raise Refusal("bad_snapshot", f"{problem} Keep the file that has it out of the archive.")


def refuse_secret_names(
    tree: Tree, paths: Iterable[str], stored: dict[str, IndexEntry], secrets: Secrets
) -> None:
    """Refuse a secret in a new name or symlink target. A download may be named after a URL with a token."""

    def found_in(text: str) -> set[bytes]:
        return secrets.found_in(os.fsencode(text), binary=True)

    for path in paths:
        old = stored.get(path)
        found = set() if old else found_in(path) - found_in(os.path.dirname(path))
        with suppress(OSError):  # The path is not a symlink.
            found |= found_in(os.readlink(f"{tree.root}/{path}")) - found_in(old.target if old else "")
        if found and found - tree.attached_secrets():
            problem = f"The name or the target of {secrets.masker().mask(path)} holds a secret's value."
            raise Refusal("bad_snapshot", f"{problem} Choose another.")


def _contents(tree: Tree, path: str, read: Callable[[BinaryIO], Iterator[bytes]]) -> Iterator[bytes]:
    """Yield what `read` gives until it fails. A file may be damaged, half written or wrongly named."""
    with suppress(Exception), open(f"{tree.root}/{path}", "rb") as file:
        yield from read(file)


def _stream(file: BinaryIO) -> Iterator[bytes]:
    """Inflate one zlib or gzip stream, and leave the file's position at its end."""
    inflater, size = zlib.decompressobj(32 + zlib.MAX_WBITS), _READ_BYTES // 8
    while not inflater.eof:
        data = inflater.unconsumed_tail or file.read(size)
        if not (piece := inflater.decompress(data, CHUNK_BYTES)) and not data:
            raise EOFError
        # The first reads are small, since most objects are, and zlib copies what is read past their end.
        size = min(4 * size, 32 * _READ_BYTES)
        yield piece
    file.seek(-len(inflater.unused_data), 1)


def _archive(file: BinaryIO) -> Iterator[bytes]:
    """Yield an archive's uncompressed content, or nothing if the file is not an archive."""
    start = file.read(len(_XZ))
    file.seek(0)
    if start.startswith(_GZIP):
        while True:  # One gzip member may follow another. `_stream` raises at the end of the file.
            yield from _stream(file)
    elif start.startswith(_ZIP):
        import zipfile

        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                # A member that is encrypted or damaged must not hide those after it.
                with suppress(Exception), archive.open(member) as content:
                    yield from iter(partial(content.read, CHUNK_BYTES), b"")
    elif start.startswith((_BZIP2, _XZ)):
        with import_module("lzma" if start == _XZ else "bz2").open(file) as content:
            yield from iter(partial(content.read1, CHUNK_BYTES), b"")


def _pack(file: BinaryIO) -> Iterator[bytes]:
    """Yield each object of a pack or a bundle. For a delta, yield only the bytes that it adds."""
    if file.read(3) == b"# v":
        while file.readline().strip():
            pass
    else:
        file.seek(0)
    for _ in range(int.from_bytes(file.read(12)[8:], "big")):
        kind = _skip_number(file) >> 4 & 7
        if kind == _OFFSET_DELTA:
            _skip_number(file)
            yield _added_by(b"".join(_stream(file)))
        elif kind == _NAMED_DELTA:
            yield _added_by(_named_delta(file))
        else:
            yield from _stream(file)


def _named_delta(file: BinaryIO) -> bytes:
    """Read a delta that follows its base's id. A pack does not say whether its ids are SHA-1 or SHA-256."""
    start = file.tell()
    with suppress(zlib.error, EOFError):
        file.seek(start + _SHA1_BYTES)
        return b"".join(_stream(file))
    file.seek(start + _SHA256_BYTES)
    return b"".join(_stream(file))


def _skip_number(file: BinaryIO) -> int:
    """Skip a number and return its first byte. The top bit of each byte says that another follows."""
    first = byte = file.read(1)[0]
    while byte & 0x80:
        byte = file.read(1)[0]
    return first


def _added_by(delta: bytes) -> bytes:
    sizes = re.match(rb"([\x80-\xff]*[\x00-\x7f]){2}", delta)
    added, position = [], sizes.end() if sizes else 0
    while position < len(delta):
        instruction, position = delta[position], position + 1
        # This instruction copies from the base. Each of its other set bits means one byte of argument.
        if instruction & 0x80:
            position += bin(instruction).count("1") - 1
        else:
            added.append(delta[position : position + instruction])
            position += instruction
    return b"".join(added)
