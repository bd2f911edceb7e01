"""Finds what is on disk now: at the suspected paths where that is enough, or else everywhere."""

from __future__ import annotations

import errno
import os
import stat
import time
from contextlib import suppress

from .index import parent, signature
from .wire import check_limits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable

    from .workspace import Workspace

KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "symlink", stat.S_IFIFO: "fifo"}
VANISHED = (FileNotFoundError, NotADirectoryError)


def lasting_cause(error: OSError) -> str:
    """Why a path cannot be kept. A fault that may pass is raised instead, lest a checkpoint lose it."""
    if error.errno not in (errno.EACCES, errno.EPERM, errno.ENAMETOOLONG):
        raise error
    return str(error.strerror)


class Scan:
    def __init__(self, workspace: Workspace) -> None:
        self.found: dict[str, os.stat_result] = {}
        self.missing: set[str] = set()
        self.skipped_paths: dict[str, str] = {}
        self._workspace = workspace
        self._unlocked: list[tuple[str, int]] = []

    def take(self) -> None:
        workspace, index = self._workspace, self._workspace.index
        if workspace.dirty.everything or not self._scan_dirty_paths():
            workspace.dirty.everything = True
            self._walk_everything()
        replaced = [index.entries[path] for path in (*self.found, *self.missing) if path in index.entries]
        files = len(index.entries) - len(replaced) + len(self.found)
        size = index.size - sum(entry.size for entry in replaced)
        size += sum(status.st_size for status in self.found.values() if stat.S_ISREG(status.st_mode))
        check_limits(files, size, *workspace.limits)

    def close(self) -> None:
        """Lock the directories again that had to be opened."""
        while self._unlocked:
            location, mode = self._unlocked.pop()
            with suppress(OSError):
                if stat.S_IMODE(os.lstat(location).st_mode) == mode | 0o500:
                    os.chmod(location, mode)

    def _scan_dirty_paths(self) -> bool:
        """False if what shows there may reach further."""
        workspace = self._workspace
        dirty, linked = workspace.dirty, workspace.index.linked
        trees = _outermost(tree for tree in dirty.trees if not workspace.is_mounted(tree))
        within = tuple(tree + "/" for tree in trees)

        def examine(paths: set[str]) -> bool:
            return all(self._examine(path) for path in paths if not f"{path}/".startswith(within))

        self.skipped_paths = {
            path: why for path, why in workspace.skipped_paths.items() if not f"{path}/".startswith(within)
        }
        if not (self._walk_trees(trees, within) and examine(dirty.paths | dirty.contents | linked)):
            return False
        if dirty.hidden_links or any(self._is_new_link(*item) for item in self.found.items()):
            changed = self._changed_without_event()
            dirty.paths |= changed  # They are watched now, so a repeated survey would not look.
            return examine(changed)
        return True

    def _examine(self, path: str) -> bool:
        workspace, index = self._workspace, self._workspace.index
        if not path or workspace.is_mounted(path):
            return True
        if path in workspace.skipped_paths and index.is_directory(path):
            return False
        self.skipped_paths.pop(path, None)
        try:
            status = os.lstat(f"{workspace.root}/{path}")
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
        old = self._workspace.index.entries.get(path)
        return not old or old.shared_inode != status.st_ino

    def _changed_without_event(self) -> set[str]:
        """Check the files that have no watch, and give them one, which spares the next check."""
        workspace, index = self._workspace, self._workspace.index
        changed = set()
        for path in index.unwatched - self.found.keys() - self.missing:
            if workspace.watcher.watch_file(path):
                index.unwatched.remove(path)
            try:
                if signature(os.lstat(f"{workspace.root}/{path}")) != index.entries[path].signature:
                    changed.add(path)
            except OSError:
                changed.add(path)
        return changed

    def _walk_trees(self, trees: list[str], within: tuple[str, ...]) -> bool:
        workspace, index = self._workspace, self._workspace.index
        held = set(trees) & index.entries.keys()
        if any(map(index.is_directory, held)):
            held.update(path for path in index.entries if path.startswith(within))
            self._forget(within, held)
        for tree in trees:
            if not index.is_directory(parent(tree)):
                return False
            try:
                status = os.lstat(f"{workspace.root}/{tree}")
            except VANISHED:
                continue
            except OSError:
                return False
            if self._note(tree, status) == "dir":
                self._walk(tree, status)
        self.missing = held - self.found.keys()
        return True

    def _walk_everything(self) -> None:
        workspace, index = self._workspace, self._workspace.index
        self.found, self.skipped_paths, began = {}, {}, time.monotonic()
        os.makedirs(workspace.root, exist_ok=True)
        self._forget(("",), index.entries)
        self._walk("", os.lstat(workspace.root))
        workspace.note_walk(began)
        self.missing = index.entries.keys() - self.found.keys()

    def _forget(self, within: tuple[str, ...], paths: Iterable[str]) -> None:
        self._workspace.watcher.forget(within)
        index = self._workspace.index
        index.unwatched.update(path for path in paths if not index.is_directory(path))

    def _walk(self, top: str, status: os.stat_result) -> None:
        workspace = self._workspace
        pending = [(top, status)]
        while pending:
            directory, status = pending.pop()
            location, mode = f"{workspace.root}/{directory}", stat.S_IMODE(status.st_mode)
            try:
                if mode & 0o500 != 0o500 and not os.access(location, os.R_OK | os.X_OK):
                    os.chmod(location, mode | 0o500)
                    self._unlocked.append((location, mode))
                workspace.watcher.watch(directory)  # Before listing, so that nothing falls between the two.
                names = os.listdir(location)
            except VANISHED:
                continue
            except OSError as error:
                self.skipped_paths[directory] = f"its contents cannot be read: {lasting_cause(error)}"
                continue
            prefix = directory and directory + "/"
            for name in names:
                path = prefix + name
                if path in workspace.mounts:
                    continue
                try:
                    status = os.lstat(f"{workspace.root}/{path}")
                except VANISHED:
                    continue
                except OSError as error:
                    self.skipped_paths[path] = lasting_cause(error)
                    continue
                if self._note(path, status) == "dir":
                    pending.append((path, status))
            check_limits(len(self.found), 0, *workspace.limits)

    def _note(self, path: str, status: os.stat_result) -> str | None:
        kind, workspace = KINDS.get(stat.S_IFMT(status.st_mode)), self._workspace
        if kind == "dir" and workspace.mounts and status.st_dev != os.stat(workspace.root).st_dev:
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
