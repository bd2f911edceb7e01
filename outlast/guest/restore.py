"""Writes a stream of changes into a tree, and into its index."""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress
from hashlib import sha256
from itertools import chain

from .index import TICK_NS, Index, IndexEntry, parent, settled, signature
from .linux import write_all
from .secrets import Secrets, is_text
from .tree import Tree
from .watcher import DirtyPaths
from .wire import CHUNK_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable, Iterator

    from .wire import Item

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def restore(
    tree: Tree,
    items: Iterator[Item],
    secrets: Secrets,
    *,
    fresh: bool,
    kept: bool = False,
    shared: bool = False,
    for_inventory: bool = False,
) -> bool:
    """Write the items into the tree. Returns whether the index now holds exactly what is on disk.

    A `fresh` tree is one that no command has touched. It is emptied first, unless it is a `kept` one, which
    its index describes. In a `shared` tree, other users' files are left as they are.
    """
    tree.dirty.everything = True
    tolerate = suppress(*[PermissionError] if shared else [])
    if fresh and not kept:
        tree.watcher.forget(tree.index.entries)
        tree.index, tree.skipped_paths = Index(), {}
    writer = _Writer(tree, secrets, fresh)
    try:
        if fresh and not kept:
            writer.empty("")
        for item, data in items:
            entry = IndexEntry(*item[1:])
            if kept and _is_unchanged(tree.index.entries.get(item[0]), entry, data):
                continue
            chunks = (data,) if entry.size <= CHUNK_BYTES else _chunks(entry, items)
            with tolerate:
                writer.apply(item[0], entry, chunks)
            for _ in chunks:  # Skip the chunks of a path that was not written.
                pass
    finally:
        writer.close_directories(tolerate)
        # Wait for one tick of the clock, since a change within the same tick would not show in a signature.
        if for_inventory:
            time.sleep(TICK_NS / 1e9)
        # Fresh and shared trees are restored before the first command, so no process has changed a file
        # meanwhile.
        writer.check_signatures(trust_stat=fresh or shared)
    if not (fresh and writer.indexed_everything):
        return False
    tree.watcher.drain(DirtyPaths())  # The restore itself caused every event so far.
    tree.dirty = DirtyPaths()
    return True


def _is_unchanged(kept: IndexEntry | None, entry: IndexEntry, content: bytes) -> bool:
    """Whether the kept tree already has this file.

    An edit to one file moves its neighbours to a new pack, so the worker sends them as changed too.
    """
    return bool(kept and kept.fields() == entry.fields() and kept.digests == (sha256(content).hexdigest(),))


def _chunks(entry: IndexEntry, items: Iterator[Item]) -> Iterator[bytes]:
    for _ in range(0, entry.size, CHUNK_BYTES):
        yield next(items)[1]


def _digested(entry: IndexEntry, chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        entry.digests += (sha256(chunk).hexdigest(),)
        yield chunk


class _Writer:
    def __init__(self, tree: Tree, secrets: Secrets, fresh: bool) -> None:
        self.indexed_everything = not tree.excluded
        self._tree = tree
        self._root = tree.root
        self._secrets = secrets
        self._fresh = fresh
        os.makedirs(self._root, exist_ok=True)
        self._index = tree.index
        self._opened = {""}  # Directories that get their mode and mtime at the end.
        self._written: list[IndexEntry] = []
        self._groups: dict[str, list[str]] = {}
        for path in self._index.linked:
            self._groups.setdefault(self._index.entries[path].group, []).append(path)

    def apply(self, path: str, entry: IndexEntry, chunks: Iterable[bytes]) -> None:
        if self._tree.excluded and self._tree.is_excluded(path):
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
        if entry.kind == "gone":
            return
        if entry.kind == "file":
            self._write_file(path, entry, chunks)
            if entry.group:
                self._link(path, entry)
        else:
            location = f"{self._root}/{path}"
            if entry.kind == "symlink":
                os.symlink(entry.target, location)
            else:
                os.mkfifo(location)
                os.chmod(location, entry.mode)
            os.utime(location, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
            entry.signature = signature(os.lstat(location))
        self._written.append(entry)
        self._index.put(path, entry)

    def close_directories(self, tolerate: suppress) -> None:
        # Close children first, since a parent's final mode may make them unreachable.
        for path in sorted(self._opened, reverse=True):
            with tolerate:
                self._close(path)

    def check_signatures(self, trust_stat: bool) -> None:
        now = time.time_ns()
        for entry in self._written:
            if not (trust_stat and entry.signature and settled(entry.signature[0], now)):
                entry.signature = None

    def _open(self, directory: str) -> None:
        """Make a directory and those above it real and writable, so that no write follows a symlink."""
        if directory in self._opened:
            return
        self._open(parent(directory))
        self._make_directory(directory)
        # The stream did not list this directory, so the next scan must send it.
        if not self._index.is_directory(directory):
            self._index.put(directory, None)
            self.indexed_everything = False

    def _close(self, directory: str) -> None:
        location, entry = f"{self._root}/{directory}", self._index.entries.get(directory)
        if entry:
            os.utime(location, ns=(entry.mtime_ns, entry.mtime_ns))
            os.chmod(location, entry.mode | stat.S_IRUSR)
        # Watch late, so that the restore causes few events, but while the directory can still be read.
        self._tree.watcher.watch(directory)
        if entry and not entry.mode & stat.S_IRUSR:
            os.chmod(location, entry.mode)
        if entry:
            entry.signature = signature(os.lstat(location))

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

    def _write_file(self, path: str, entry: IndexEntry, chunks: Iterable[bytes]) -> None:
        fd = os.open(f"{self._root}/{path}", _NEW_FILE, entry.mode & 0o777)
        try:
            chunks = _digested(entry, chunks)
            for chunk in self._with_secrets(path, chunks) if self._secrets else chunks:
                if len(chunk) == CHUNK_BYTES and chunk == bytes(CHUNK_BYTES):  # Keep sparse files sparse.
                    os.ftruncate(fd, os.lseek(fd, CHUNK_BYTES, os.SEEK_CUR))
                else:
                    write_all(fd, chunk)
            os.utime(fd, ns=(entry.mtime_ns, entry.mtime_ns))
            status = os.fstat(fd)
            # The umask has removed some bits, or the mode has special ones.
            if stat.S_IMODE(status.st_mode) != entry.mode:
                os.fchmod(fd, entry.mode)
                status = os.fstat(fd)
            entry.signature = signature(status)
        finally:
            os.close(fd)

    def _with_secrets(self, path: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
        first = next(chunks)
        filler, stored = self._secrets.filler(binary=not is_text(first)), set()
        for chunk in chain([first], chunks):
            stored |= self._secrets.found_in(chunk, binary=not is_text(first))
            yield filler.feed(chunk)
        yield filler.flush()
        if stored:
            self._tree.stored_secrets[path] = stored
        if stored or filler.count:
            self._tree.restored_with_secrets.add(path)

    def _link(self, path: str, entry: IndexEntry) -> None:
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
            self._opened = {other for other in self._opened if not f"{other}/".startswith(f"{path}/")}
        for other in self._index.subtree(path):
            self._index.put(other, None)
        location = f"{self._root}/{path}"
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR(os.lstat(location).st_mode):
                os.unlink(location)
            elif self.empty(path):
                os.rmdir(location)

    def empty(self, top: str) -> bool:
        """Empty a directory. False if an excluded path remains in it."""
        excluded = self._tree.excluded
        directories = [top]
        for directory in directories:
            location = f"{self._root}/{directory}"
            if not os.access(location, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(location, 0o700)
            for child in list(os.scandir(location)):
                path = f"{directory}/{child.name}" if directory else child.name
                if path in excluded:
                    continue
                if child.is_dir(follow_symlinks=False):
                    directories.append(path)
                else:
                    os.unlink(child.path)
        for directory in reversed(directories[1:]):
            if not any(path.startswith(directory + "/") for path in excluded):
                os.rmdir(f"{self._root}/{directory}")
        return not os.listdir(f"{self._root}/{top}")
