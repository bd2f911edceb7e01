"""A tree outside the workspace, such as the home. Its snapshot holds only how it differs from its base.

The base is what the image and the setup commands put there, which every new sandbox has anyway. As in
overlayfs, a path that was deleted from the base is stored as a whiteout.
"""

from __future__ import annotations

import os

from .change_set import ChangeSet
from .index import Index, IndexEntry, parent
from .restore import restore
from .tree import NEVER, Tree
from .watcher import DirtyPaths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable, Iterator

    from .secrets import Secrets
    from .wire import Item

WHITEOUT_TARGET = "/.outlast-whiteout"
WHITEOUT = IndexEntry("symlink", 0o777, 0, target=WHITEOUT_TARGET).fields()
QUICK_CHECK_PATHS = 500


class Overlay(Tree):
    _base: dict[str, set[str]]
    """The paths in each directory of the base."""

    def take_base(self, limits: tuple[int, int], secrets: Secrets) -> None:
        """Take what is on disk now as the base. It does not count towards the limits."""
        self.index, self.dirty, self.limits = Index(), DirtyPaths(everything=True), (NEVER, NEVER)
        with ChangeSet(self, secrets) as change_set:
            change_set.assume_stored()
        change_set.commit()
        self.limits = (limits[0] + len(self.index.entries), limits[1] + self.index.size)
        self._base = {directory: set(paths) for directory, paths in self.index.children.items()}

    def restore(self, items: Iterable[Item], secrets: Secrets) -> None:
        changes = (
            ([item[0], *IndexEntry("gone", 0, 0).fields()], b"") if _is_whiteout(item) else (item, data)
            for item, data in items
        )
        restore(self, changes, secrets, fresh=False, shared=True)

    def over_base(self, items: Iterable[Item]) -> Iterator[Item]:
        """Turn changes to the tree into changes to its snapshot."""
        sent = {""}
        for item, data in items:
            if not isinstance(item, list):  # This is a chunk of the last file.
                yield item, data
                continue
            path, kind = item[:2]
            yield from self._directories(parent(path), sent)
            if kind == "gone" and path in self._base.get(parent(path), ()):
                yield [path, *WHITEOUT], b""
                continue
            yield item, data
            if kind == "dir":
                sent.add(path)
                # The directory may replace a whiteout, which hid everything below it.
                if not self.index.is_directory(path):
                    gone = (
                        old for old in self._base.get(path, ()) if not os.path.lexists(f"{self.root}/{old}")
                    )
                    yield from (([old, *WHITEOUT], b"") for old in sorted(gone))

    def may_have_changed(self) -> bool:
        """A quick check, which gives up and says yes if the tree is large."""
        directories, unchanged = [""], 0
        for directory in directories:
            try:
                with os.scandir(f"{self.root}/{directory}") as listing:
                    for child in listing:
                        path = os.path.join(directory, child.name)
                        entry = self.index.entries.get(path)
                        if path in self.excluded or (path in self.skipped_paths and not entry):
                            continue
                        unchanged += 1
                        if unchanged > QUICK_CHECK_PATHS or not (
                            entry and entry.matches(child.stat(follow_symlinks=False))
                        ):
                            return True
                        if entry.kind == "dir" and path not in self.skipped_paths:
                            directories.append(path)
            except OSError:
                return os.path.lexists(self.root)
        return unchanged != len(self.index.entries)

    def _directories(self, path: str, sent: set[str]) -> Iterator[Item]:
        """Send the base's directories down to `path`. The snapshot may lack them, and would guess their
        modes.
        """
        if path not in sent and path in self._base.get(parent(path), ()):
            yield from self._directories(parent(path), sent)
            sent.add(path)
            yield [path, *self.index.entries[path].fields()], b""


def _is_whiteout(item: object) -> bool:
    return isinstance(item, list) and item[1:] == WHITEOUT
