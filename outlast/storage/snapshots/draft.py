"""The next state of a tree while its changes arrive. Nothing in a change is taken on trust."""

from collections import Counter, defaultdict
from itertools import chain
from typing import NamedTuple, get_args

from outlast.core.errors import OutlastError
from outlast.storage.snapshots.changes import Change, Kind
from outlast.storage.snapshots.contracts import Entry, Snapshot
from outlast.storage.snapshots.layers import Index, LayerStack

MAX_FILES = 500_000
MAX_BYTES = 50 * 2**30
MAX_PATH_BYTES = 4095
MAX_NAME_BYTES = 255
MAX_DEPTH = 256
MAX_TEXT_BYTES = 128 * 2**20
"""Of all paths and symlink targets in one stream, which are held in memory."""

KINDS = get_args(Kind)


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
        self._limits = limits
        self._index: Index = {}
        self._children: defaultdict[str, set[str]] = defaultdict(set)
        self._emptied: set[str] = set()
        self._total = Counter(files=base.files, directories=base.directories, bytes=base.bytes)
        self._arrived: Counter[str] = Counter()

    def get(self, path: str) -> Entry | None:
        return self._index[path] if path in self._index else self.stack.get(path)

    def is_empty(self, directory: str) -> bool:
        return not any(map(self.get, chain(self._children[directory], self.stack.inside(directory))))

    def admit(self, change: Change) -> None:
        """Checks a change and makes its parents, before any of its content is read."""
        _check(change)
        self._arrive(change.path, change.kind, change.size if change.kind == "file" else 0, change.target)
        if change.kind == "gone":
            return
        missing = []
        parent = parent_of(change.path)
        while parent and not (found := self.get(parent)):
            missing.append(parent)
            parent = parent_of(parent)
        if parent and found and found.kind != "dir":
            raise bad(change.path, f"{parent[:200]!r} is a {found.kind}, not a directory")
        for parent in reversed(missing):
            self._arrive(parent, "dir")
            self.set(parent, Entry("dir", 0o755, change.mtime_ns))

    def set(self, path: str, entry: Entry | None) -> None:
        old = self._replace(path, entry)
        if old and old.kind == "dir" and not (entry and entry.kind == "dir"):
            self._empty(path)

    def finish(self) -> tuple[Index, Counter[str]]:
        """What differs from the base, and the totals of the whole tree."""
        self._hold_limits(self._total["files"] + self._total["directories"], self._total["bytes"])
        return {
            path: entry for path, entry in self._index.items() if entry != self.stack.get(path)
        }, self._total

    def _arrive(self, path: str, kind: Kind, size: int = 0, target: str = "") -> None:
        # A later removal may still make room, so until the end only what the stream itself brings counts.
        arrived = self._arrived
        arrived["removals" if kind == "gone" else "paths"] += 1
        arrived["bytes"] += size
        arrived["text"] += len(path) + len(target)
        self._hold_limits(arrived["paths"], arrived["bytes"])
        if arrived["removals"] > max(self._limits.files, MAX_FILES):
            raise too_much("more removals in one step than it can have files")
        if arrived["text"] > MAX_TEXT_BYTES:
            raise too_much(f"more than {MAX_TEXT_BYTES:,} bytes of new names")

    def _hold_limits(self, paths: int, size: int) -> None:
        if paths > self._limits.files:
            raise too_much(f"more than {self._limits.files:,} files and directories")
        if size > self._limits.bytes:
            raise too_much(f"more than {self._limits.bytes:,} bytes")

    def _replace(self, path: str, entry: Entry | None) -> Entry | None:
        old = self.get(path)
        if old:
            self._tally(old, -1)
        if entry:
            self._tally(entry, 1)
            self._children[parent_of(path)].add(path)
        if old or entry:
            self._index[path] = entry
        return old

    def _tally(self, entry: Entry, sign: int) -> None:
        self._total["directories" if entry.kind == "dir" else "files"] += sign
        self._total["bytes"] += sign * entry.size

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
    raw = _encode(path, path)
    parts = raw.split(b"/")
    if len(raw) > MAX_PATH_BYTES:
        raise too_much(f"a path longer than {MAX_PATH_BYTES:,} bytes, {path[:200]!r}")
    if len(parts) > MAX_DEPTH:
        raise too_much(f"a path more than {MAX_DEPTH} levels deep, {path[:200]!r}")
    if len(raw) > MAX_NAME_BYTES and max(map(len, parts)) > MAX_NAME_BYTES:
        raise too_much(f"a name longer than {MAX_NAME_BYTES} bytes, in {path[:200]!r}")
    if b"" in parts or b"." in parts or b".." in parts:
        raise bad(path, "it must be relative to the workspace, without '.', '..' or empty parts")
    if kind not in KINDS:
        raise bad(path, "its kind is unknown")
    if size < 0 or not 0 <= mode <= 0o177777 or not -(2**63) <= mtime_ns // 10**9 < 2**63:
        raise bad(path, "its size, mode or time is out of range")
    if kind == "symlink" and not 0 < len(_encode(path, target)) <= MAX_PATH_BYTES:
        raise bad(path, "its target is empty or too long")


def _encode(path: str, name: str) -> bytes:
    """The bytes of a name. Each has one spelling, or two entries could land on one file."""
    try:
        raw = name.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raw = b"\0"
    if b"\0" in raw or raw.decode(errors="surrogateescape") != name:
        raise bad(path, "it has characters that no file name can")
    return raw
