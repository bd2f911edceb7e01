"""The next state of a tree while its changes arrive. Nothing in a change is taken on trust."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple, get_args

from outlast.core.errors import OutlastError
from outlast.storage.snapshots.changes import Change, Kind
from outlast.storage.snapshots.contracts import Snapshot, TreeEntry
from outlast.storage.snapshots.layers import Index, LayerStack

MAX_FILES = 500_000
MAX_BYTES = 50 * 2**30
MAX_PATH_BYTES = 4095
MAX_NAME_BYTES = 255
MAX_DEPTH = 256
MAX_TEXT_BYTES = 128 * 2**20
"""The limit for all paths and symlink targets in one stream, since they are held in memory."""

KINDS = get_args(Kind)
_MAX_TIME_NS = 2**63 * 10**9
_PLAIN_PATH = re.compile(r"(?:\.?[\w-][\w.-]{0,199}/){0,15}\.?[\w-][\w.-]{0,199}", re.ASCII)
"""Most paths match, and are then within every limit."""


class SizeLimits(NamedTuple):
    files: int
    """Paths of any kind."""
    bytes: int


def bad(path: str, fault: str) -> OutlastError:
    return OutlastError("bad_snapshot", f"The path {path[:200]!r} cannot be kept: {fault}.")


def too_much(what: str) -> OutlastError:
    return OutlastError("workspace_limit", f"The workspace has {what}: keep such data outside it.")


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


class Draft:
    def __init__(self, base: Snapshot, stack: LayerStack, limits: SizeLimits) -> None:
        self.stack = stack
        self.index: Index = {}
        """Every path that a change has reached."""
        self._limits = limits
        self._children: defaultdict[str, set[str]] = defaultdict(set)
        self._emptied: set[str] = set()
        self._files, self._directories, self._bytes = base.files, base.directories, base.bytes
        self._new_paths = self._new_bytes = self._new_text = self._removals = 0

    def get(self, path: str) -> TreeEntry | None:
        return self.index[path] if path in self.index else self.stack.get(path)

    def is_empty(self, directory: str) -> bool:
        return not any(map(self.get, chain(self._children[directory], self.stack.inside(directory))))

    def admit(self, change: Change) -> None:
        """Checks a change and makes its parents, before any of its content is read."""
        _check(change)
        path, kind, _, mtime_ns, size, target, _, _ = change
        self._arrive(path, kind, size if kind == "file" else 0, target)
        if kind != "gone":
            self._make_parents(path, mtime_ns)

    def set(self, path: str, entry: TreeEntry | None) -> None:
        old = self._replace(path, entry)
        if old and old.kind == "dir" and not (entry and entry.kind == "dir"):
            self._empty(path)

    def add_files(self, files: Mapping[str, TreeEntry]) -> None:
        """Add files at free paths, with no checks, since an earlier draft has admitted them."""
        self.index.update(files)
        self._files += len(files)
        self._bytes += sum(entry.size for entry in files.values())

    def finish(self) -> Index:
        """What differs from the base."""
        self._hold_limits(self._files + self._directories, self._bytes)
        return {path: entry for path, entry in self.index.items() if entry != self.stack.get(path)}

    def snapshot(self, stored: LayerStack) -> Snapshot:
        return Snapshot(
            layer=stored.layers[-1].key,
            files=self._files,
            directories=self._directories,
            bytes=self._bytes,
            split_chunks=any(stored.split_chunks()),
        )

    def _make_parents(self, path: str, mtime_ns: int) -> None:
        missing = []
        parent = parent_of(path)
        while parent and not (found := self.get(parent)):
            missing.append(parent)
            parent = parent_of(parent)
        if parent and found and found.kind != "dir":
            raise bad(path, f"{parent[:200]!r} is a {found.kind}, not a directory")
        while missing:
            self._arrive(parent := missing.pop(), "dir")
            self.set(parent, TreeEntry("dir", 0o755, mtime_ns))

    def _arrive(self, path: str, kind: Kind, size: int = 0, target: str = "") -> None:
        # A later removal may still make room. So only the stream's own additions are limited here, and the
        # whole tree in `finish`.
        self._new_text += len(path) + len(target)
        if self._new_text > MAX_TEXT_BYTES:
            raise too_much(f"more than {MAX_TEXT_BYTES:,} bytes of new names")
        if kind == "gone":
            self._removals += 1
            if self._removals > max(self._limits.files, MAX_FILES):
                raise too_much("more removals in one step than it can have files")
        else:
            self._new_paths += 1
            self._new_bytes += size
            self._hold_limits(self._new_paths, self._new_bytes)

    def _hold_limits(self, paths: int, size: int) -> None:
        if paths > self._limits.files:
            raise too_much(f"more than {self._limits.files:,} files and directories")
        if size > self._limits.bytes:
            raise too_much(f"more than {self._limits.bytes:,} bytes")

    def _replace(self, path: str, entry: TreeEntry | None) -> TreeEntry | None:
        old = self.get(path)
        if old:
            self._tally(old, -1)
        if entry:
            self._tally(entry, 1)
            self._children[parent_of(path)].add(path)
        if old or entry:
            self.index[path] = entry
        return old

    def _tally(self, entry: TreeEntry, sign: int) -> None:
        if entry.kind == "dir":
            self._directories += sign
        else:
            self._files += sign
            self._bytes += sign * entry.size

    def _empty(self, directory: str) -> None:
        doomed = [directory]
        if directory not in self._emptied:
            self._emptied.add(directory)
            doomed.extend(self.stack.inside(directory))
        while doomed:
            path = doomed.pop()
            doomed.extend(self._children.pop(path, ()))
            if path != directory:
                self._replace(path, None)


def _check(change: Change) -> None:
    path, kind, mode, mtime_ns, size, target, link_group, _ = change
    if not (
        type(path) is type(target) is type(link_group) is str
        and type(mode) is type(mtime_ns) is type(size) is int
    ):
        raise bad(str(path), "its details have the wrong types")
    if not _PLAIN_PATH.fullmatch(path):
        _check_path(path)
    if kind not in KINDS:
        raise bad(path, "its kind is unknown")
    if size < 0 or not 0 <= mode <= 0o177777 or not -_MAX_TIME_NS <= mtime_ns < _MAX_TIME_NS:
        raise bad(path, "its size, mode or time is out of range")
    if kind == "symlink" and not 0 < len(_encode(path, target)) <= MAX_PATH_BYTES:
        raise bad(path, "its target is empty or too long")


def _check_path(path: str) -> None:
    raw = _encode(path, path)
    parts = raw.split(b"/")
    if len(raw) > MAX_PATH_BYTES:
        raise too_much(f"a path longer than {MAX_PATH_BYTES:,} bytes, {path[:200]!r}")
    if len(parts) > MAX_DEPTH:
        raise too_much(f"a path more than {MAX_DEPTH} levels deep, {path[:200]!r}")
    if max(map(len, parts)) > MAX_NAME_BYTES:
        raise too_much(f"a name longer than {MAX_NAME_BYTES} bytes, in {path[:200]!r}")
    if b"" in parts or b"." in parts or b".." in parts:
        raise bad(path, "it must be relative to the workspace, without '.', '..' or empty parts")


def _encode(path: str, name: str) -> bytes:
    """The bytes of a name. Only one spelling of them is allowed, or two entries could be one file."""
    try:
        raw = name.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raw = b"\0"
    if b"\0" in raw or raw.decode(errors="surrogateescape") != name:
        raise bad(path, "it has characters that no file name can")
    return raw
