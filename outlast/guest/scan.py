"""Finds what is on disk now: at the dirty paths where that is enough, or else everywhere."""

from __future__ import annotations

import errno
import os
import stat
import time
from contextlib import suppress

from .index import parent, signature
from .tree import Tree
from .wire import check_limits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Collection, Iterable


KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "symlink", stat.S_IFIFO: "fifo"}
VANISHED = (FileNotFoundError, NotADirectoryError)


def skip_reason(error: OSError) -> str:
    """Why a path cannot be kept. Any error that may be temporary is raised, so that the path is not lost."""
    if error.errno not in (errno.EACCES, errno.EPERM, errno.ENAMETOOLONG):
        raise error
    return str(error.strerror)


class Scan:
    def __init__(self, tree: Tree) -> None:
        self.found: dict[str, os.stat_result] = {}
        self.missing: set[str] = set()
        self.skipped_paths: dict[str, str] = {}
        self.began_ns = time.time_ns()
        self._tree = tree
        self._unlocked: list[tuple[str, int]] = []

    def take(self) -> None:
        tree, index = self._tree, self._tree.index
        if tree.dirty.everything or not self._scan_dirty_paths():
            tree.dirty.everything = True
            self._walk_everything()
        replaced = [index.entries[path] for path in (*self.found, *self.missing) if path in index.entries]
        files = len(index.entries) - len(replaced) + len(self.found)
        size = index.size - sum(entry.size for entry in replaced)
        size += sum(status.st_size for status in self.found.values() if stat.S_ISREG(status.st_mode))
        check_limits(tree.name, files, size, *tree.limits)

    def close(self) -> None:
        """Free the memory, and give their modes back to the directories that had to be made readable."""
        self.found = {}
        while self._unlocked:
            location, mode = self._unlocked.pop()
            with suppress(OSError):
                if stat.S_IMODE(os.lstat(location).st_mode) == mode | 0o500:
                    os.chmod(location, mode)

    def _scan_dirty_paths(self) -> bool:
        """Scan the dirty paths. Returns False if that may miss a change, so that a full walk is needed."""
        tree = self._tree
        dirty, linked = tree.dirty, tree.index.linked
        subtrees = _outermost(subtree for subtree in dirty.subtrees if not tree.is_excluded(subtree))
        within = tuple(subtree + "/" for subtree in subtrees)

        def examine(paths: set[str]) -> bool:
            return all(self._examine(path) for path in paths if not f"{path}/".startswith(within))

        self.skipped_paths = {
            path: why for path, why in tree.skipped_paths.items() if not f"{path}/".startswith(within)
        }
        if not (self._walk_subtrees(subtrees) and examine(dirty.paths | dirty.contents | linked)):
            return False
        if dirty.hidden_links or any(self._is_new_link(*item) for item in self.found.items()):
            changed = self._changed_without_event()
            dirty.paths |= changed  # These files are watched now, so a repeated scan would not check them.
            return examine(changed)
        return True

    def _examine(self, path: str) -> bool:
        tree, index = self._tree, self._tree.index
        if not path or tree.is_excluded(path):
            return True
        if path in tree.skipped_paths and index.is_directory(path):
            return False
        self.skipped_paths.pop(path, None)
        try:
            status = os.lstat(f"{tree.root}/{path}")
        except VANISHED:
            if path in index.entries:
                self.missing.add(path)
            return not index.is_directory(path)
        except OSError:
            return False
        if not self._note(path, status) and path in index.entries:
            self.missing.add(path)
        return stat.S_ISDIR(status.st_mode) == index.is_directory(path) and index.is_directory(parent(path))

    def _is_new_link(self, path: str, status: os.stat_result) -> bool:
        if status.st_nlink == 1 or stat.S_ISDIR(status.st_mode):
            return False
        old = self._tree.index.entries.get(path)
        return not old or old.shared_inode != status.st_ino

    def _changed_without_event(self) -> set[str]:
        """Find the changed files among those with no watch. Each gets a watch, to avoid the next check."""
        tree, index = self._tree, self._tree.index
        changed = set()
        for path in index.unwatched - self.found.keys() - self.missing:
            if tree.watcher.watch_file(path):
                index.unwatched.remove(path)
            try:
                if signature(os.lstat(f"{tree.root}/{path}")) != index.entries[path].signature:
                    changed.add(path)
            except OSError:
                changed.add(path)
        return changed

    def _walk_subtrees(self, subtrees: list[str]) -> bool:
        tree, index = self._tree, self._tree.index
        held = {path for subtree in subtrees for path in index.subtree(subtree)}
        self._forget(held)
        for subtree in subtrees:
            if not index.is_directory(parent(subtree)):
                return False
            try:
                status = os.lstat(f"{tree.root}/{subtree}")
            except VANISHED:
                continue
            except OSError:
                return False
            if self._note(subtree, status) == "dir":
                self._walk(subtree, status)
        self.missing = held - self.found.keys()
        return True

    def _walk_everything(self) -> None:
        tree, index = self._tree, self._tree.index
        self.found, self.skipped_paths = {}, {}
        self._forget(index.entries)
        with suppress(OSError):  # A command may have removed the root, and an image may lack /var/tmp.
            os.mkdir(tree.root)
        if os.path.lexists(tree.root):
            self._walk("", os.lstat(tree.root))
        self.missing = index.entries.keys() - self.found.keys()

    def _forget(self, paths: Collection[str]) -> None:
        self._tree.watcher.forget(paths)
        index = self._tree.index
        index.unwatched.update(path for path in paths if not index.is_directory(path))

    def _walk(self, top: str, status: os.stat_result) -> None:
        tree = self._tree
        pending = [(top, status)]
        while pending:
            directory, status = pending.pop()
            location, mode = f"{tree.root}/{directory}", stat.S_IMODE(status.st_mode)
            try:
                if mode & 0o500 != 0o500 and not os.access(location, os.R_OK | os.X_OK):
                    os.chmod(location, mode | 0o500)
                    self._unlocked.append((location, mode))
                tree.watcher.watch(directory)  # Watch before listing, so that no change is missed.
                names = os.listdir(location)
            except VANISHED:
                continue
            except OSError as error:
                self.skipped_paths[directory] = f"its contents cannot be read: {skip_reason(error)}"
                continue
            prefix = directory and directory + "/"
            for name in names:
                path = prefix + name
                if path in tree.excluded:
                    continue
                try:
                    status = os.lstat(f"{tree.root}/{path}")
                except VANISHED:
                    continue
                except OSError as error:
                    self.skipped_paths[path] = skip_reason(error)
                    continue
                if self._note(path, status) == "dir":
                    pending.append((path, status))
            check_limits(tree.name, len(self.found), 0, *tree.limits)

    def _note(self, path: str, status: os.stat_result) -> str | None:
        kind, tree = KINDS.get(stat.S_IFMT(status.st_mode)), self._tree
        if kind == "dir" and tree.excluded and status.st_dev != os.stat(tree.root).st_dev:
            self.skipped_paths[path] = "a mount that was moved; a new sandbox has it in its old place"
            return None
        if kind:
            self.found[path] = status
        else:
            self.skipped_paths[path] = "a socket" if stat.S_ISSOCK(status.st_mode) else "a device"
        return kind


def _outermost(directories: Iterable[str]) -> list[str]:
    outermost: list[str] = []
    for directory in sorted(directories, key=lambda path: path.split("/")):
        if not (outermost and directory.startswith(outermost[-1] + "/")):
            outermost.append(directory)
    return outermost
