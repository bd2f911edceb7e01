"""Reads the refs, commits and index of a git repository that lies in a snapshot.

A sandbox wrote these files, so git never runs in this repository. What cannot be parsed counts as absent.
"""

import hashlib
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from outlast.storage.snapshots.tree import Tree

MAX_INDEX_BYTES = 256 * 2**20
"""This limit also applies to `packed-refs` and to the index of a pack."""
MAX_COMMIT_BYTES = 2**20

_SKIPPED_BY_HFS = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_GIT_NAME = re.compile(r"(^|[/\\])(\.git|git~1)[. ]*($|[/\\:])", re.IGNORECASE)
_OBJECT_ID = "[0-9a-f]{40}(?:[0-9a-f]{24})?"
_PACKED_REF = re.compile(rf"^({_OBJECT_ID}) (refs/\S+)$", re.MULTILINE)
_INDEX_HEADER = struct.Struct(">4sII")
_PACK_INDEX_START = b"\377tOc\0\0\0\2"
_PACK_IDS = len(_PACK_INDEX_START) + 256 * 4
"""The offset of the ids in a pack's index. Their count is in the four bytes before it."""
_STAT_BYTES = 40
_MODE = slice(24, 28)
_EXTENDED, _STAGE, _NAME_LENGTH = 0x4000, 0x3000, 0xFFF
_SKIP_WORKTREE = 0x4000


class Commit(NamedTuple):
    tree: str
    parents: list[str]


class IndexEntry(NamedTuple):
    path: bytes
    stat: bytes
    """What git last saw of the file on disk, and its mode."""
    object_id: bytes
    flags: int = 0
    extended_flags: bytes = b""

    @property
    def staged(self) -> tuple[bytes, bytes, bytes, int]:
        """What the entry would put in a commit."""
        return self.path, self.stat[_MODE], self.object_id, self.flags & _STAGE

    @property
    def is_left_off_disk(self) -> bool:
        """Whether git expects no file on disk, as outside the folders of a sparse checkout."""
        return bool(int.from_bytes(self.extended_flags) & _SKIP_WORKTREE)

    def unseen(self) -> "IndexEntry":
        """The entry with no flags and no record of the disk, so that git compares the file's content."""
        stat = bytearray(_STAT_BYTES)
        stat[_MODE] = self.stat[_MODE]
        return IndexEntry(self.path, bytes(stat), self.object_id)


class Repository:
    def __init__(self, tree: Tree, directory: str) -> None:
        self._tree = tree
        self.directory = directory

    @cached_property
    def refs(self) -> dict[str, str]:
        """Object ids by full name, with `HEAD` if it names a commit. Symbolic refs are left out."""
        refs = {name: found for found, name in _PACKED_REF.findall(self.text("packed-refs"))}
        for path in self._tree.inside(f"{self.directory}/refs"):
            name = path.removeprefix(f"{self.directory}/")
            refs[name] = self.text(name)
        refs["HEAD"] = refs.get(self.branch, "") if self.branch else self.text("HEAD")
        return {name: found for name, found in refs.items() if re.fullmatch(_OBJECT_ID, found)}

    @cached_property
    def branch(self) -> str:
        """The full name of the branch that is checked out. Empty if HEAD is detached."""
        head = self.text("HEAD")
        return head.removeprefix("ref: ") if head.startswith("ref: refs/heads/") else ""

    @cached_property
    def index(self) -> list[IndexEntry] | None:
        """The index's entries, or None if it is damaged, split or sparse, and so may not list every file."""
        data = self._tree.read(f"{self.directory}/index", MAX_INDEX_BYTES)
        try:
            return _parse_index(data, hashlib.new(self.hash_name).digest_size) if data else []
        except (ValueError, IndexError, struct.error):
            return None

    def text(self, name: str) -> str:
        data = self._tree.read(f"{self.directory}/{name}", MAX_INDEX_BYTES)
        return data.decode(errors="surrogateescape").strip()

    def has(self, object_id: str) -> bool:
        return self._tree.get(self._loose(object_id)) is not None or bytes.fromhex(object_id) in self._packed

    def objects_in(self, pack: str) -> set[bytes]:
        """The ids that a pack's index lists. `pack` is its path with no suffix."""
        data, size = self._tree.read(f"{pack}.idx", MAX_INDEX_BYTES), hashlib.new(self.hash_name).digest_size
        if not data.startswith(_PACK_INDEX_START):
            return set()
        end = min(_PACK_IDS + size * int.from_bytes(data[_PACK_IDS - 4 : _PACK_IDS]), len(data))
        return {data[start : start + size] for start in range(_PACK_IDS, end, size)}

    @cached_property
    def _packed(self) -> set[bytes]:
        paths = self._tree.inside(f"{self.directory}/objects/pack")
        return set().union(*(self.objects_in(path[:-4]) for path in paths if path.endswith(".idx")))

    def commit(self, object_id: str) -> Commit | None:
        """A commit that is stored loose, as new ones are."""
        try:
            data = zlib.decompressobj().decompress(self._tree.read(self._loose(object_id)), MAX_COMMIT_BYTES)
        except zlib.error:
            return None
        head = re.match(rf"commit \d+\0tree ({_OBJECT_ID})\n((?:parent \w+\n)*)", data.decode("latin-1"))
        return Commit(head[1], re.findall(_OBJECT_ID, head[2])) if head else None

    def descends(self, commit: str, ancestor: str) -> bool:
        """Whether `commit` descends from `ancestor`, as far as loose commits show."""
        seen, pending = {commit}, [commit]
        while pending and ancestor not in seen:
            if found := self.commit(pending.pop()):
                pending += set(found.parents) - seen
                seen.update(found.parents)
        return ancestor in seen

    def tree_id(self, entries: Iterable[IndexEntry]) -> str:
        """The id of the tree that a commit of these entries would have."""
        return self._tree_id([(entry.path.split(b"/"), entry) for entry in entries], 0).hex()

    def encode_index(self, entries: list[IndexEntry]) -> bytes:
        version = 3 if any(entry.extended_flags for entry in entries) else 2
        data = bytearray(_INDEX_HEADER.pack(b"DIRC", version, len(entries)))
        for path, stat, object_id, flags, extended_flags in entries:
            flags |= min(len(path), _NAME_LENGTH)
            row = stat + object_id + flags.to_bytes(2) + extended_flags + path
            data += row + bytes(8 - len(row) % 8)
        return bytes(data + self._hash(data))

    def _tree_id(self, entries: list[tuple[list[bytes], IndexEntry]], depth: int) -> bytes:
        rows = []
        for name, group in groupby(entries, lambda item: item[0][depth]):
            below = list(group)
            if any(len(parts) == depth + 1 for parts, _ in below):
                entry = below[0][1]
                rows.append(b"%o %b\0%b" % (int.from_bytes(entry.stat[_MODE]), name, entry.object_id))
            else:
                rows.append(b"40000 %b\0%b" % (name, self._tree_id(below, depth + 1)))
        body = b"".join(rows)
        return self._hash(b"tree %d\0%b" % (len(body), body))

    def _loose(self, object_id: str) -> str:
        return f"{self.directory}/objects/{object_id[:2]}/{object_id[2:]}"

    def _hash(self, data: bytes | bytearray) -> bytes:
        return hashlib.new(self.hash_name, data, usedforsecurity=False).digest()

    @cached_property
    def hash_name(self) -> str:
        return "sha256" if re.search(r"(?i)objectformat\s*=\s*sha256", self.text("config")) else "sha1"


def repository_of(tree: Tree, work_tree: str) -> Repository | None:
    directory = f"{work_tree}/.git".lstrip("/")
    return Repository(tree, directory) if tree.is_directory(directory) else None


def git_directories(path: str) -> Iterator[str]:
    """The `.git` that the path is or lies in, and then each directory from there down to the path."""
    parts = path.split("/")
    if in_git(path):
        for end in range(parts.index(".git"), len(parts)):
            yield "/".join(parts[: end + 1])


def in_git(path: str) -> bool:
    """Whether git in a sandbox owns the path. Only such paths are exempt from merges and reviews."""
    return "/.git/" in f"/{path}/"


def may_be_in_git(path: str) -> bool:
    """Whether some file system would take part of the path for `.git`.

    Such a path is never written to a user's disk.
    """
    return bool(_GIT_NAME.search(_SKIPPED_BY_HFS.sub("", path)))


def _parse_index(data: bytes, id_bytes: int) -> list[IndexEntry]:
    signature, version, count = _INDEX_HEADER.unpack_from(data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("unknown version")
    fixed = struct.Struct(f">{_STAT_BYTES}s{id_bytes}sH")
    entries, at, path, text = [], _INDEX_HEADER.size, b"", 0
    for _ in range(count):
        start = at
        stat, object_id, flags = fixed.unpack_from(data, at)
        at += fixed.size
        extended_flags = data[at : at + 2] if flags & _EXTENDED else b""
        at += len(extended_flags)
        dropped = len(path)
        if version == 4:  # A name is stored as a change to the end of the one before it.
            dropped, at = _varint(data, at)
        end = data.index(b"\0", at)
        path = path[: len(path) - dropped] + data[at:end]
        at = end + 1 if version == 4 else end + 8 - (end - start) % 8
        text += len(path)
        if text > MAX_INDEX_BYTES or path.count(b"/") > 256:
            raise ValueError("more than a workspace can hold")
        entries.append(IndexEntry(path, stat, object_id, flags & ~_NAME_LENGTH, extended_flags))
    while at < len(data) - id_bytes:
        if not data[at : at + 1].isupper():
            raise ValueError("an extension that readers must understand")
        at += 8 + int.from_bytes(data[at + 4 : at + 8])
    return entries


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = -1
    for at in range(start, start + 4):
        value = (value + 1) << 7 | data[at] & 0x7F
        if data[at] < 0x80:
            return value, at + 1
    raise ValueError("a number that is too long")
