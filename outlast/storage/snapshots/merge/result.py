"""The merged tree while it is built, and what must be said about it."""

import hashlib
import re
import time

from outlast.storage.snapshots.changes import Change
from outlast.storage.snapshots.contracts import Conflict, Entry
from outlast.storage.snapshots.draft import MAX_NAME_BYTES
from outlast.storage.snapshots.tree import is_directory
from outlast.storage.snapshots.writer import Writer

MAX_LABEL = 80
PATHS_NAMED = 5


class MergeResult:
    """Starts as ours."""

    def __init__(self, writer: Writer, label: str) -> None:
        self.label = _plain(label)
        self.now_ns = time.time_ns()
        self.conflicts: list[Conflict] = []
        self.notes: list[str] = []
        self.get = writer.draft.get
        self.is_empty = writer.draft.is_empty
        self._writer = writer
        self._diverted: dict[str, str] = {}
        """Where their directories go, whose paths are taken by something else of ours."""

    def take(self, path: str, entry: Entry) -> str:
        """Puts an entry of either side at the path, or beside a file that is in its way. Returns where."""
        path = self._reachable(path)
        self._writer.take(path, entry)
        return path

    def write(self, path: str, content: bytes, mode: int = 0o644, mtime_ns: int | None = None) -> str:
        path, mtime_ns = self._reachable(path), self.now_ns if mtime_ns is None else mtime_ns
        self._writer.add(Change(path, "file", mode, mtime_ns, len(content), content=[content]))
        return path

    def add_directory(self, path: str, entry: Entry) -> None:
        self._writer.take(self._directory(path), entry)

    def remove(self, path: str) -> None:
        self._writer.add(Change(path, "gone"))

    def conflict(self, path: str, reason: str, theirs_at: str | None = None) -> None:
        self.conflicts.append(Conflict(path, reason, theirs_at))

    def set_aside(self, path: str, theirs: Entry, cause: str) -> str:
        """Leaves ours at the path and puts theirs next to it, as a conflict. Returns where."""
        directory, slash, name = path.rpartition("/")
        stem = name.encode(errors="surrogateescape")[: MAX_NAME_BYTES - MAX_LABEL - 16]
        aside = first = f"{directory}{slash}{stem.decode(errors='surrogateescape')}~{self.label}"
        number = 1
        while self.get(aside):
            aside = f"{first}-{(number := number + 1)}"
        self._writer.take(aside, theirs)
        self.conflict(path, f"{cause}; ours is in place, and theirs is at {aside}", aside)
        return aside

    def note(self, text: str, paths: list[str]) -> None:
        """Says the text of the paths, if there are any."""
        if paths:
            more = f" and {len(paths) - PATHS_NAMED:,} more" if len(paths) > PATHS_NAMED else ""
            self.notes.append(f"{text}: {', '.join(paths[:PATHS_NAMED])}{more}.")

    def _reachable(self, path: str) -> str:
        parent, _, name = path.rpartition("/")
        if not parent or is_directory(self.get(parent)):
            return path
        return f"{self._directory(parent)}/{name}"

    def _directory(self, path: str) -> str:
        if path not in self._diverted:
            found = self.get(path)
            if found is None or found.kind == "dir":
                return self._reachable(path)
            cause = f"It is a {found.kind} in ours, and a directory in theirs"
            self._diverted[path] = self.set_aside(path, Entry("dir", 0o755, self.now_ns), cause)
        return self._diverted[path]


def _plain(label: str) -> str:
    """The label as it can stand in the name of a file or a branch."""
    plain = re.sub(r"[^A-Za-z0-9_]+", "-", label).strip("-") or "theirs"
    if len(plain) <= MAX_LABEL:
        return plain
    return f"{plain[: MAX_LABEL - 9]}-{hashlib.sha256(plain.encode()).hexdigest()[:8]}"
