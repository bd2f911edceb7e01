"""One reading of how the workspace differs from the index. It changes nothing until it is committed."""

from __future__ import annotations

import errno
import os
import stat
import time
from hashlib import sha256

from .index import Entry, parent, settled, signature
from .scan import KINDS, Scan, lasting_cause
from .wire import CHUNK_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Generator, Iterator

    from .wire import Item
    from .workspace import Workspace

UNKEPT_LISTED = 20
READINGS = 3
REPLACED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO, errno.EINVAL)


class ChangeSet:
    def __init__(self, workspace: Workspace, mapped: set[str]) -> None:
        self.updates: dict[str, Entry | None] = {}
        self.skipped_paths: dict[str, str] = {}
        self.unsettled = set(mapped)  # To be read again next time, event or none.
        self._workspace = workspace
        self._reported = workspace.skipped_paths
        self._old = workspace.index.entries
        self._scan = Scan(workspace)
        self._stored_chunks: set[str] | None = None

    def items(self) -> Iterator[Item]:
        survey = self._scan
        survey.take()
        self.skipped_paths = survey.skipped_paths
        for path in sorted(survey.missing):
            self.updates[path] = None
            above = survey.found.get(parent(path))
            if parent(path) not in survey.missing and (above is None or stat.S_ISDIR(above.st_mode)):
                yield _gone(path)
        groups = self._link_groups()
        contents = self._workspace.dirty.contents
        doubted = {survey.found[path].st_ino for path in contents if path in survey.found}
        paths = [
            path
            for path, status in survey.found.items()
            if status.st_ino in doubted or not self._vouched_for(path, status, groups.get(path, ""))
        ]
        for path in sorted(paths, key=lambda path: path.split("/")):
            try:
                yield from self._read(path, survey.found[path], groups.get(path, ""))
            except _Unreadable as error:
                if error.errno not in REPLACED:
                    self.skipped_paths[path] = lasting_cause(error)
                self.unsettled.add(path)
                self.updates[path] = None
                if path in self._old:
                    yield _gone(path)

    def close(self) -> None:
        self._scan.close()
        self._scan.found = {}

    def news(self) -> list[str]:
        """What cannot be kept, and has not been reported before."""
        paths = sorted(self.skipped_paths.keys() - self._reported.keys())
        listed = [f"{path} ({self.skipped_paths[path]})" for path in paths[:UNKEPT_LISTED]]
        return listed + ([f"and {len(paths) - len(listed):,} more"] if len(paths) > len(listed) else [])

    def _vouched_for(self, path: str, status: os.stat_result, group: str) -> bool:
        old = self._old.get(path)
        if old is None:
            return False
        if old.kind == "dir":
            return (old.mode | stat.S_IFDIR, old.mtime_ns) == (status.st_mode, status.st_mtime_ns)
        return old.signature == signature(status) and old.group == group

    def _link_groups(self) -> dict[str, str]:
        """Name each set of hard links. A set keeps its name, so that it outlives a restore."""
        by_inode: dict[tuple[int, int], list[str]] = {}
        for path, status in self._scan.found.items():
            if status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
                by_inode.setdefault((status.st_dev, status.st_ino), []).append(path)
        free = {self._old[path].group for path in self._workspace.index.linked} - {""}
        groups: dict[str, str] = {}
        for paths in sorted(sorted(paths) for paths in by_inode.values() if len(paths) > 1):
            group = next(
                (self._old[p].group for p in paths if p in self._old and self._old[p].group in free), ""
            )
            free.discard(group)
            groups.update(dict.fromkeys(paths, group or os.urandom(8).hex()))
        return groups

    def _read(self, path: str, status: os.stat_result, group: str) -> Iterator[Item]:
        location, kind = f"{self._workspace.root}/{path}", KINDS[stat.S_IFMT(status.st_mode)]
        if kind == "file":
            fd = _open(location)
            try:
                for _ in range(READINGS):
                    if (yield from self._read_file(path, fd, group)):
                        return
                self.unsettled.add(path)
            finally:
                os.close(fd)
            return
        entry = Entry(kind, stat.S_IMODE(status.st_mode), status.st_mtime_ns)
        if kind == "symlink":
            try:
                entry.target = os.readlink(location)
            except OSError as error:
                raise _Unreadable(error.errno, error.strerror) from error
        if kind != "dir" and status.st_nlink > 1:
            entry.shared_inode = status.st_ino
        self.updates[path] = entry
        if not entry.same_as(self._old.get(path)):
            yield [path, *entry.fields()], b""

    def _read_file(self, path: str, fd: int, group: str) -> Generator[Item, None, bool]:
        """False if the file shrank after its size was sent, so that it has to be sent again."""
        now, status = time.time_ns(), os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise _Unreadable(errno.ENOENT, "replaced")
        # What has been appended since the limits were checked is left for the next step.
        size = min(status.st_size, self._scan.found[path].st_size + CHUNK_BYTES)
        entry = Entry("file", stat.S_IMODE(status.st_mode), status.st_mtime_ns, size, group=group)
        if settled(status.st_ctime_ns, now) and size == status.st_size:
            entry.signature = signature(status)
        if status.st_nlink > 1:
            entry.shared_inode = status.st_ino
        old = None if path in self.updates else self._old.get(path)
        self.updates[path] = entry

        if size <= CHUNK_BYTES:
            data = os.pread(fd, size, 0)
            entry.size, entry.digests = len(data), (sha256(data).hexdigest(),)
            if not entry.same_as(old):
                yield [path, *entry.fields()], data
            return True

        if self._stored_chunks is None:
            chunked = self._workspace.index.chunked
            self._stored_chunks = {digest for path in chunked for digest in self._old[path].digests}
        # Nothing is sent for as long as the file may prove unchanged.
        expected = old.digests if old and old.fields() == entry.fields() else None
        held: list[Item] = [([path, *entry.fields()], b"")]
        digests, whole = [], True
        for number, offset in enumerate(range(0, size, CHUNK_BYTES)):
            length = min(CHUNK_BYTES, size - offset)
            data = os.pread(fd, length, offset)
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


class _Unreadable(OSError):
    """Raised only before anything of the path has been sent."""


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
