"""The workspace: the checkpoint that it holds, and what may have changed since."""

from __future__ import annotations

import os
import time

from . import linux
from .change_set import ChangeSet
from .index import Index
from .watcher import DirtyPaths, Watcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .wire import Message

SMALL_TREE = 500
WALKING_SHARE = 0.02


class Workspace:
    def __init__(self, root: str) -> None:
        self.root = root
        self.index = Index()
        self.watcher = Watcher(root)
        self.dirty = DirtyPaths(everything=True)
        self.skipped_paths: dict[str, str] = {}
        self.mounts: set[str] = set()
        self.limits = (0, 0)
        self._latest: ChangeSet | None = None
        self._sealed = linux.is_mount_point(root)
        self._next_walk = float("inf")

    def configure(self, environment: Message) -> None:
        self.mounts = {os.path.relpath(os.path.join(self.root, p), self.root) for p in environment["mounts"]}
        self.limits = (environment["max_files"], environment["max_bytes"])

    def is_mounted(self, path: str) -> bool:
        return any(path == mount or path.startswith(mount + "/") for mount in self.mounts)

    def collect(self, processes_live: bool) -> ChangeSet:
        """Suspects pile up until a commit, so a collection may be repeated or broken off."""
        # Mappings first: one that ends in between then leaves its event for the watcher.
        mapped = linux.shared_mappings(self.root) if processes_live else set()
        self.watcher.drain(self.dirty)
        self.dirty.contents |= mapped
        # A write through a hard link made outside the workspace leaves no event. Unless a mount rules
        # such links out, walk as often as that costs next to nothing.
        if not self._sealed and (len(self.index.entries) <= SMALL_TREE or time.monotonic() > self._next_walk):
            self.dirty.everything = True
        self._latest = ChangeSet(self, mapped)
        return self._latest

    def note_walk(self, began: float) -> None:
        """Record that every path has been seen since `began`."""
        self._next_walk = began + (time.monotonic() - began) / WALKING_SHARE

    def commit(self, change_set: ChangeSet) -> None:
        for path, entry in change_set.updates.items():
            self.index.put(path, entry)
        self.skipped_paths = change_set.skipped_paths
        if change_set is self._latest:
            self.dirty = DirtyPaths()
        else:  # A later collection has taken events that this one knows nothing of.
            self.dirty.everything = True
        self.dirty.contents |= change_set.unsettled
        self._latest = None
