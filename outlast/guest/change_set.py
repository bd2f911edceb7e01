"""Reads how a tree differs from its index. The index changes only when the change set is committed."""

from __future__ import annotations

import errno
import os
import stat
import time
from contextlib import suppress
from hashlib import sha256

from .index import IndexEntry, parent, settled, signature
from .scan import KINDS, Scan, skip_reason
from .secrets import TEXT_PROBE_BYTES, Secrets, is_text
from .tree import Tree
from .watcher import DirtyPaths
from .wire import CHUNK_BYTES, in_chunks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Generator, Iterable, Iterator

    from .wire import Item

READINGS = 3
REPLACED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO, errno.EINVAL)


class ChangeSet:
    def __init__(self, tree: Tree, secrets: Secrets, mapped: Iterable[str] = ()) -> None:
        """`mapped` has the absolute paths of mapped files, which can change without an inotify event."""
        prefix = tree.root + "/"
        self.tree = tree
        self._secrets = secrets
        self._updates: dict[str, IndexEntry | None] = {}
        # The next change set reads these paths again, even if no event names them.
        self._unsettled = {location[len(prefix) :] for location in mapped if location.startswith(prefix)}
        self._reported = tree.skipped_paths
        self._old = tree.index.entries
        self._scan = Scan(tree)
        self._stored_chunks: set[str] | None = None
        tree.drain_events()
        tree.dirty.contents |= self._unsettled
        self._drain = tree.drains

    def __enter__(self) -> ChangeSet:
        return self

    def __exit__(self, *_: object) -> None:
        self._scan.close()

    def items(self) -> Iterator[Item]:
        scan = self._scan
        scan.take()
        for path in sorted(scan.missing):
            self._updates[path] = None
            above = scan.found.get(parent(path))
            if parent(path) not in scan.missing and (above is None or stat.S_ISDIR(above.st_mode)):
                yield _gone(path)
        groups = self._link_groups()
        written = {scan.found[path].st_ino for path in self.tree.dirty.contents if path in scan.found}
        paths = [
            path
            for path, status in scan.found.items()
            if status.st_ino in written or not self._is_unchanged(path, status, groups.get(path, ""))
        ]
        if self._secrets:
            from .compressed import refuse_secret_names, refuse_secrets

            refuse_secret_names(self.tree, paths, self._old, self._secrets)
            files = (path for path in paths if stat.S_ISREG(scan.found[path].st_mode))
            refuse_secrets(self.tree, files, self._old, self._secrets)
        for path in sorted(paths, key=lambda path: path.split("/")):
            try:
                yield from self._read(path, scan.found[path], groups.get(path, ""))
            except _Unreadable as error:
                if error.errno not in REPLACED:
                    scan.skipped_paths[path] = skip_reason(error)
                self._unsettled.add(path)
                self._updates[path] = None
                if path in self._old:
                    yield _gone(path)

    def assume_stored(self) -> None:
        """Index all paths without sending them. Use this in place of `items`.

        Only symlinks are read, and small files that are too new for `stat` to show a later change.
        """
        self._scan.take()
        groups = self._link_groups()
        for path, status in self._scan.found.items():
            entry = self._updates[path] = _entry(status, groups.get(path, ""), self._scan.began_ns)
            if entry.kind == "symlink" or (entry.signature is None and entry.size <= CHUNK_BYTES):
                with suppress(_Unreadable):
                    list(self._read(path, status, entry.group))

    def commit(self) -> None:
        tree = self.tree
        for path, entry in self._updates.items():
            tree.index.put(path, entry)
        tree.skipped_paths = self._scan.skipped_paths
        if tree.drains == self._drain:
            tree.dirty = DirtyPaths()
        else:  # A later change set has drained events that this one has not seen.
            tree.dirty.everything = True
        tree.dirty.contents |= self._unsettled

    def newly_skipped(self) -> dict[str, str]:
        """The paths that cannot be kept and have not been reported before, with the reasons."""
        return {path: why for path, why in self._scan.skipped_paths.items() if path not in self._reported}

    def _is_unchanged(self, path: str, status: os.stat_result, group: str) -> bool:
        old = self._old.get(path)
        return old is not None and old.matches(status) and old.group == group

    def _link_groups(self) -> dict[str, str]:
        """Give each set of hard links a name. A set keeps its old name, since a restore changes inodes."""
        by_inode: dict[tuple[int, int], list[str]] = {}
        for path, status in self._scan.found.items():
            if status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
                by_inode.setdefault((status.st_dev, status.st_ino), []).append(path)
        free = {self._old[path].group for path in self.tree.index.linked} - {""}
        groups: dict[str, str] = {}
        for paths in sorted(sorted(paths) for paths in by_inode.values() if len(paths) > 1):
            group = next(
                (self._old[p].group for p in paths if p in self._old and self._old[p].group in free), ""
            )
            free.discard(group)
            groups.update(dict.fromkeys(paths, group or os.urandom(8).hex()))
        return groups

    def _read(self, path: str, status: os.stat_result, group: str) -> Iterator[Item]:
        location, kind = f"{self.tree.root}/{path}", KINDS[stat.S_IFMT(status.st_mode)]
        if kind == "file":
            fd = _open(location)
            try:
                for _ in range(READINGS):
                    if (yield from self._read_file(path, fd, group)):
                        return
                self._unsettled.add(path)
            finally:
                os.close(fd)
            return
        entry = _entry(status, group, self._scan.began_ns)
        if kind == "symlink":
            try:
                entry.target = os.readlink(location)
            except OSError as error:
                raise _Unreadable(error.errno, error.strerror) from error
        self._updates[path] = entry
        if not entry.same_as(self._old.get(path)):
            yield [path, *entry.fields()], b""

    def _read_file(self, path: str, fd: int, group: str) -> Generator[Item, None, bool]:
        """Yield the file's items. Returns False if it shrank after its size was sent, and must be resent."""
        now, status = time.time_ns(), os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise _Unreadable(errno.ENOENT, "replaced")
        entry = _entry(status, group, now)
        # What has been appended since the limits were checked is left for the next step.
        if entry.size > (checked := self._scan.found[path].st_size + CHUNK_BYTES):
            entry.size, entry.signature = checked, None
        size, chunks = self._content(path, fd, entry.size)
        entry.size = size
        old = None if path in self._updates else self._old.get(path)
        self._updates[path] = entry

        if size <= CHUNK_BYTES:
            data = next(chunks, b"")
            entry.size, entry.digests = len(data), (sha256(data).hexdigest(),)
            if not entry.same_as(old):
                yield [path, *entry.fields()], data
            return True

        if self._stored_chunks is None:
            chunked = self.tree.index.chunked
            self._stored_chunks = {digest for path in chunked for digest in self._old[path].digests}
        # Items are held back while the chunks match the old ones, so that an unchanged file sends nothing.
        expected = old.digests if old and old.fields() == entry.fields() else None
        held: list[Item] = [([path, *entry.fields()], b"")]
        digests, whole = [], True
        for number, offset in enumerate(range(0, size, CHUNK_BYTES)):
            length = min(CHUNK_BYTES, size - offset)
            data = next(chunks, b"")[:length]
            if len(data) < length:
                data, whole, entry.signature = data.ljust(length, b"\0"), False, None
            digest = sha256(data).hexdigest()
            digests.append(digest)
            held.append((digest, b"") if digest in self._stored_chunks else (length, data))
            if expected is None or expected[number] != digest:
                yield from held
                expected, held = None, []
        entry.digests = tuple(digests)
        return whole

    def _content(self, path: str, fd: int, size: int) -> tuple[int, Iterator[bytes]]:
        """The size and the chunks of the content to store, with placeholders in place of secrets."""
        is_bytecode = self._secrets and path.endswith(".pyc")
        if is_bytecode and self._secrets.any_in(_chunks(fd, size), but=self.tree.attached_secrets()):
            raise _Unreadable(errno.EPERM, "it holds a secret")  # Python rebuilds it from the source.
        if self._secrets:
            binary = not is_text(os.pread(fd, TEXT_PROBE_BYTES, 0))
            redactor = self._secrets.redactor(but=self.tree.stored_secrets.get(path, ()), binary=binary)
            redacted_size = sum(map(len, redactor.stream(_chunks(fd, size))))
            if redactor.count:
                return redacted_size, in_chunks(redactor.stream(_chunks(fd, size)))
        return size, _chunks(fd, size)


class _Unreadable(OSError):
    """A path cannot be read. This is raised only before any item of that path has been sent."""


def _entry(status: os.stat_result, group: str, before_ns: int) -> IndexEntry:
    """`before_ns` is a time no later than that at which `status` was taken."""
    kind = KINDS[stat.S_IFMT(status.st_mode)]
    size = status.st_size if kind == "file" else 0
    entry = IndexEntry(kind, stat.S_IMODE(status.st_mode), status.st_mtime_ns, size, group=group)
    if settled(status.st_ctime_ns, before_ns):
        entry.signature = signature(status)
    if kind != "dir" and status.st_nlink > 1:
        entry.shared_inode = status.st_ino
    return entry


def _chunks(fd: int, size: int) -> Iterator[bytes]:
    for offset in range(0, size, CHUNK_BYTES):
        yield os.pread(fd, min(CHUNK_BYTES, size - offset), offset)


def _gone(path: str) -> Item:
    return [path, "gone", 0, 0, 0, "", ""], b""


def _open(location: str) -> int:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        try:
            return os.open(location, flags)
        except PermissionError:
            mode = stat.S_IMODE(os.lstat(location).st_mode)
            os.chmod(location, mode | stat.S_IRUSR)
            try:
                return os.open(location, flags)
            finally:
                os.chmod(location, mode)
    except OSError as error:
        raise _Unreadable(error.errno, error.strerror) from error
