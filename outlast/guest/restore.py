"""Writes a stream of changes into the workspace, and into the index."""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress
from hashlib import sha256

from .index import Entry, Index, parent, settled, signature
from .linux import write_all
from .watcher import DirtyPaths
from .wire import CHUNK_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from .wire import Item
    from .workspace import Workspace


def restore(workspace: Workspace, items: Iterator[Item], fresh: bool) -> None:
    workspace.dirty.everything = True
    began, writer = time.monotonic(), _Writer(workspace, fresh)
    try:
        for (path, *fields), data in items:
            entry = Entry(*fields)
            writer.apply(path, entry, _chunks(entry, data, items))
    finally:
        writer.finish()
    if fresh and writer.indexed_everything:
        # No command has run yet, so every event so far is the restore's own.
        workspace.watcher.drain(DirtyPaths())
        workspace.dirty = DirtyPaths()
        workspace.note_walk(began)


def _chunks(entry: Entry, data: bytes, items: Iterator[Item]) -> Iterator[bytes]:
    if entry.size <= CHUNK_BYTES:
        yield data
    else:
        for _ in range(0, entry.size, CHUNK_BYTES):
            yield next(items)[1]


class _Writer:
    def __init__(self, workspace: Workspace, fresh: bool) -> None:
        self.indexed_everything = not workspace.mounts
        self._workspace = workspace
        self._root = workspace.root
        self._fresh = fresh
        os.makedirs(self._root, exist_ok=True)
        if fresh:
            workspace.index, workspace.skipped_paths = Index(), {}
            workspace.watcher.forget()
            self._empty("")
        self._index = workspace.index
        self._opened = {""}  # Directories that get their mode and mtime at the end.
        self._files: list[Entry] = []
        self._groups: dict[str, list[str]] = {}
        for path in self._index.linked:
            self._groups.setdefault(self._index.entries[path].group, []).append(path)

    def apply(self, path: str, entry: Entry, chunks: Iterator[bytes]) -> None:
        if self._workspace.mounts and self._workspace.is_mounted(path):
            for _ in chunks:
                pass
            return
        if entry.kind == "gone" and not self._index.is_directory(parent(path)):
            return
        self._open(parent(path))
        if entry.kind == "dir":
            self._make_directory(path)
            self._index.put(path, entry)
            return
        if not self._fresh or path in self._index.entries:
            self._remove(path)
        location = f"{self._root}/{path}"
        if entry.kind == "gone":
            return
        if entry.kind == "file":
            self._write_file(location, entry, chunks)
            if entry.group:
                self._link(path, entry)
        else:
            if entry.kind == "symlink":
                os.symlink(entry.target, location)
            else:
                os.mkfifo(location)
                os.chmod(location, entry.mode)
            os.utime(location, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        self._index.put(path, entry)

    def finish(self) -> None:
        for path in sorted(self._opened, reverse=True):  # Children first, while they can still be reached.
            location, entry = f"{self._root}/{path}", self._index.entries.get(path)
            if entry:
                os.utime(location, ns=(entry.mtime_ns, entry.mtime_ns))
                os.chmod(location, entry.mode | stat.S_IRUSR)
            self._workspace.watcher.watch(path)  # As late as it can be read, to spare the events.
            if entry and not entry.mode & stat.S_IRUSR:
                os.chmod(location, entry.mode)
        now = time.time_ns()
        for entry in self._files:
            if not (self._fresh and entry.signature and settled(entry.signature[0], now)):
                entry.signature = None

    def _open(self, directory: str) -> None:
        """Make a directory and those above it real and writable, so that no write follows a symlink."""
        if directory in self._opened:
            return
        self._open(parent(directory))
        self._make_directory(directory)
        if not self._index.is_directory(directory):  # The stream left it out, so the next scan must send it.
            self._index.put(directory, None)
            self.indexed_everything = False

    def _make_directory(self, path: str) -> None:
        location = f"{self._root}/{path}"
        try:
            os.mkdir(location)
        except FileExistsError:
            mode = os.lstat(location).st_mode
            if not stat.S_ISDIR(mode):
                os.unlink(location)
                os.mkdir(location)
            elif mode & 0o700 != 0o700:
                os.chmod(location, stat.S_IMODE(mode) | 0o700)
        self._opened.add(path)

    def _write_file(self, location: str, entry: Entry, chunks: Iterator[bytes]) -> None:
        fd = os.open(location, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            digests = []
            for chunk in chunks:
                digests.append(sha256(chunk).hexdigest())
                if len(chunk) == CHUNK_BYTES and chunk == bytes(CHUNK_BYTES):  # Keep sparse files sparse.
                    os.ftruncate(fd, os.lseek(fd, CHUNK_BYTES, os.SEEK_CUR))
                else:
                    write_all(fd, chunk)
            os.fchmod(fd, entry.mode)
            os.utime(fd, ns=(entry.mtime_ns, entry.mtime_ns))
            entry.digests, entry.signature = tuple(digests), signature(os.fstat(fd))
        finally:
            os.close(fd)
        self._files.append(entry)

    def _link(self, path: str, entry: Entry) -> None:
        members = self._groups.setdefault(entry.group, [])
        location = f"{self._root}/{path}"
        for member in reversed(members):
            twin = self._index.entries.get(member)
            if twin and entry.same_as(twin):
                self._open(parent(member))
                if os.path.isfile(f"{self._root}/{member}"):
                    os.unlink(location)
                    os.link(f"{self._root}/{member}", location)
                    entry.shared_inode = twin.shared_inode = os.lstat(location).st_ino
                    break
        members.append(path)

    def _remove(self, path: str) -> None:
        """Remove a path, and all below it, from disk and index."""
        if self._index.is_directory(path) or path in self._opened:
            below = path + "/"
            for other in [other for other in self._index.entries if other.startswith(below)]:
                self._index.put(other, None)
            self._opened = {other for other in self._opened if not (other + "/").startswith(below)}
        self._index.put(path, None)
        location = f"{self._root}/{path}"
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR(os.lstat(location).st_mode):
                os.unlink(location)
            elif self._empty(path):
                os.rmdir(location)

    def _empty(self, top: str) -> bool:
        """Empty a directory. False if a mount keeps something in it."""
        mounts = self._workspace.mounts
        directories = [top]
        for directory in directories:
            location = f"{self._root}/{directory}"
            if not os.access(location, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(location, 0o700)
            for child in list(os.scandir(location)):
                path = f"{directory}/{child.name}" if directory else child.name
                if path in mounts:
                    continue
                if child.is_dir(follow_symlinks=False):
                    directories.append(path)
                else:
                    os.unlink(child.path)
        for directory in reversed(directories[1:]):
            if not any(mount.startswith(directory + "/") for mount in mounts):
                os.rmdir(f"{self._root}/{directory}")
        return not os.listdir(f"{self._root}/{top}")
