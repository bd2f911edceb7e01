"""The merged tree while it is built, and what must be said about it."""

import time

from outlast.storage.snapshots.changes import Change
from outlast.storage.snapshots.contracts import Conflict, TreeEntry
from outlast.storage.snapshots.merge.files import name_beside, plain_label
from outlast.storage.snapshots.tree import is_directory
from outlast.storage.snapshots.writer import Writer

PATHS_NAMED = 5


class MergeResult:
    """The merged tree, which starts as ours, with its conflicts and notes."""

    def __init__(self, writer: Writer, label: str) -> None:
        self.label = plain_label(label)
        self.now_ns = time.time_ns()
        self.conflicts: list[Conflict] = []
        self.notes: list[str] = []
        self.get = writer.draft.get
        self.is_empty = writer.draft.is_empty
        self.add = writer.add
        self._writer = writer
        self._diverted: dict[str, str] = {}
        """For each of their directories whose path we have as something else, the path that it gets."""

    def take(self, path: str, entry: TreeEntry) -> None:
        """Puts an entry of either side at the path, or beside a file that is in its way."""
        self._writer.take(self._reachable(path), entry)

    def write(self, path: str, content: bytes, mode: int = 0o644, mtime_ns: int | None = None) -> None:
        path, mtime_ns = self._reachable(path), self.now_ns if mtime_ns is None else mtime_ns
        self.add(Change(path, "file", mode, mtime_ns, len(content), content=[content]))

    def add_directory(self, path: str, entry: TreeEntry) -> None:
        self._writer.take(self._directory(path), entry)

    def remove(self, path: str) -> None:
        self.add(Change(path, "gone"))

    def set_aside(self, path: str, cause: str) -> str:
        """Reports a conflict in which ours stays at the path. Returns where theirs is to go."""
        beside = name_beside(path, self.label, self.get)
        self.conflicts.append(Conflict(path, cause, beside))
        return beside

    def note(self, text: str, paths: list[str]) -> None:
        """Add a note that lists the paths after the text, if there are any paths."""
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
            self._diverted[path] = self.set_aside(path, cause)
        return self._diverted[path]
