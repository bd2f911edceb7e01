"""A directory that is checkpointed: what the last checkpoint holds of it, and what may have changed since."""

from __future__ import annotations

import os
import sys

from . import linux
from .index import Index
from .watcher import DirtyPaths, Watcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable

NEVER = sys.maxsize


class Tree:
    def __init__(self, name: str, root: str, watch_from: int = 0) -> None:
        """A tree is watched once it has `watch_from` paths. Until then, every scan walks all of it."""
        self.name = name
        self.root = root
        self.index = Index()
        self.watcher = Watcher(root)
        self.dirty = DirtyPaths(everything=True)
        self.excluded: set[str] = set()
        self.limits = (NEVER, NEVER)  # The most paths, and the most bytes.
        self.skipped_paths: dict[str, str] = {}
        # For each path, the secret values that the store already had, because the user attached the file.
        self.stored_secrets: dict[str, set[bytes]] = {}
        # The files that a restore wrote with a secret's value in them, attached or filled in.
        self.restored_with_secrets: set[str] = set()
        self.drains = 0
        self._watch_from = watch_from
        self._is_mount_point = linux.is_mount_point(root)
        self.drain_events()

    def exclude(self, locations: Iterable[str]) -> None:
        """Never scan, restore or remove these. Any that are outside the tree are ignored."""
        paths = (os.path.relpath(os.path.join(self.root, location), self.root) for location in locations)
        self.excluded = {path for path in paths if path.split("/")[0] not in (".", "..")}

    def attached_secrets(self) -> set[bytes]:
        return {value for values in self.stored_secrets.values() for value in values}

    def is_excluded(self, path: str) -> bool:
        return any(path == excluded or path.startswith(excluded + "/") for excluded in self.excluded)

    def drain_events(self) -> None:
        """Add the watcher's events to the dirty paths. These stay until a commit, so a scan can repeat."""
        self.drains += 1
        if len(self.index.entries) >= self._watch_from and self.watcher.start():
            self.dirty.everything = True
        self.watcher.drain(self.dirty)
        # No hard link crosses a mount point. If the root is not one, any file may have been written through a
        # link outside the tree.
        self.dirty.hidden_links |= not self._is_mount_point
