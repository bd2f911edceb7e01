"""Writes a snapshot into a directory of the user's.

Every operation is relative to a directory that was opened name by name without following symlinks, so nothing
in the snapshot or already in the destination can lead outside it.
"""

import os
import stat
import uuid
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path

from outlast.core.errors import OutlastError
from outlast.guest.linux import write_all
from outlast.storage.snapshots.changes import Change
from outlast.storage.snapshots.contracts import TreeEntry
from outlast.storage.snapshots.objects import Objects

SAFE_MODE = 0o1777
"""A mask that removes setuid and setgid."""
HOLE = bytes(64 * 2**10)
DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
OPEN_DIRECTORIES = 32
FORMATS = {"dir": stat.S_IFDIR, "file": stat.S_IFREG, "symlink": stat.S_IFLNK, "fifo": stat.S_IFIFO}


class _Destination:
    """Opens directories name by name. Recent ones stay open, since neighbours are written together."""

    def __init__(self, root: Path) -> None:
        self._root = os.open(root, DIRECTORY)
        self._opened: OrderedDict[str, int] = OrderedDict()
        self.draft = f".outlast-{uuid.uuid4().hex}"
        """The name that each file has until it is whole."""

    def directory(self, path: str) -> int:
        """A descriptor that is good until the next call."""
        if not path:
            return self._root
        if path not in self._opened:
            parent, _, name = path.rpartition("/")
            self._opened[path] = os.open(name, DIRECTORY, dir_fd=self.directory(parent))
            if len(self._opened) > OPEN_DIRECTORIES:
                os.close(self._opened.popitem(last=False)[1])
        self._opened.move_to_end(path)
        return self._opened[path]

    def close(self) -> None:
        for descriptor in (self._root, *self._opened.values()):
            os.close(descriptor)


def export_tree(
    entries: Mapping[str, TreeEntry], changes: Iterable[Change], objects: Objects, dest: Path, overwrite: bool
) -> None:
    path = ""
    try:
        dest.mkdir(parents=True, exist_ok=True)
        with closing(_Destination(dest.resolve())) as root:
            _spare_directories(root, entries, dest)
            present = set() if overwrite else _already_there(root, entries, objects, dest)
            linked: dict[str, str] = {}
            for change in changes:
                path = change.path
                if path not in present:
                    first = linked.setdefault(change.link_group, path) if change.link_group else path
                    _write(root, change, first, overwrite)
            # Directories get their mode and time last, deepest first, since writing in one needs its
            # permission and changes its mtime.
            for path, entry in reversed(list(entries.items())):
                if entry.kind == "dir" and path not in present:
                    os.utime(root.directory(path), ns=(entry.mtime_ns, entry.mtime_ns))
                    os.chmod(root.directory(path), entry.mode & SAFE_MODE)
    except OSError as error:
        raise OutlastError(
            "export_failed", f"Cannot write {str(dest / path)!r}: {error.strerror}."
        ) from error


def _occupied(
    root: _Destination, entries: Mapping[str, TreeEntry]
) -> Iterator[tuple[str, int, str, os.stat_result]]:
    """Each path that the destination has too, with its directory, its name and what is there."""
    directories = {""}
    for path, entry in entries.items():
        parent, _, name = path.rpartition("/")
        if parent in directories and (found := _lstat(root.directory(parent), name)):
            yield path, root.directory(parent), name, found
            if entry.kind == "dir" and stat.S_ISDIR(found.st_mode):
                directories.add(path)


def _spare_directories(root: _Destination, entries: Mapping[str, TreeEntry], dest: Path) -> None:
    """Refuse to replace a directory, even with `overwrite`, or one symlink could delete a user's tree."""
    for path, _, _, found in _occupied(root, entries):
        if stat.S_ISDIR(found.st_mode) and (kind := entries[path].kind) != "dir":
            raise OutlastError(
                "export_conflict",
                f"{path!r} is a directory in {str(dest)!r} and a {kind} in the workspace: "
                "move it away, or choose another directory.",
            )


def _already_there(
    root: _Destination, entries: Mapping[str, TreeEntry], objects: Objects, dest: Path
) -> set[str]:
    """The paths that need no writing. Refuses if any is taken by something else."""
    present: set[str] = set()
    taken = []
    for path, directory, name, found in _occupied(root, entries):
        if _matches(directory, name, found, entries[path], objects):
            present.add(path)
        else:
            taken.append(path)
    if taken:
        others = f" and {len(taken) - 1:,} more" if len(taken) > 1 else ""
        raise OutlastError(
            "export_conflict",
            f"{str(dest)!r} already has a different {taken[0]!r}{others}: "
            "choose another directory, or ask to overwrite.",
        )
    return present


def _matches(directory: int, name: str, found: os.stat_result, entry: TreeEntry, objects: Objects) -> bool:
    if stat.S_IFMT(found.st_mode) != FORMATS[entry.kind]:
        return False
    if entry.kind == "symlink":
        return os.readlink(name, dir_fd=directory) == entry.target
    if entry.kind != "file":
        return True
    if found.st_size != entry.size or (found.st_mode ^ entry.mode) & stat.S_IXUSR:
        return False
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=directory), "rb") as file:
        return all(file.read(len(chunk)) == chunk for chunk in objects.read(entry.pieces))


def _write(root: _Destination, change: Change, first_link: str, overwrite: bool) -> None:
    parent, _, name = change.path.rpartition("/")
    directory = root.directory(parent)
    found = _lstat(directory, name)
    if found and not overwrite:
        # The file appeared after the check, or this disk treats two of the snapshot's names as one.
        raise OutlastError("export_conflict", f"Another file has taken the name {change.path!r}.")
    if change.kind == "dir":
        if found and stat.S_ISDIR(found.st_mode):
            os.chmod(name, stat.S_IMODE(found.st_mode) | 0o700, dir_fd=directory)
            return
        if found:
            os.unlink(name, dir_fd=directory)
        os.mkdir(name, 0o700 | change.mode & 0o755, dir_fd=directory)
        return
    # Write under a draft name first. Then no partial file is left, and no existing hard link is written to.
    try:
        if first_link == change.path:
            _make(directory, root.draft, change)
        else:
            _link(root, first_link, parent)
        directory = root.directory(parent)
        os.rename(root.draft, name, src_dir_fd=directory, dst_dir_fd=directory)
    except BaseException:
        with suppress(OSError):
            os.unlink(root.draft, dir_fd=root.directory(parent))
        raise


def _link(root: _Destination, path: str, directory: str) -> None:
    """Make the draft in `directory` a hard link to the file at `path`."""
    parent, _, name = path.rpartition("/")
    source = os.dup(root.directory(parent))
    try:
        os.link(
            name, root.draft, src_dir_fd=source, dst_dir_fd=root.directory(directory), follow_symlinks=False
        )
    finally:
        os.close(source)


def _make(directory: int, name: str, change: Change) -> None:
    if change.kind == "symlink":
        os.symlink(change.target, name, dir_fd=directory)
    else:
        if change.kind == "fifo":
            os.mkfifo(name, 0o600, dir_fd=directory)
        else:
            file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
            try:
                _write_sparse(file, change.content)
            finally:
                os.close(file)
        os.chmod(name, change.mode & SAFE_MODE, dir_fd=directory)
    os.utime(name, ns=(change.mtime_ns, change.mtime_ns), dir_fd=directory, follow_symlinks=False)


def _write_sparse(file: int, chunks: Iterable[bytes | str]) -> None:
    """Leaves a hole for each block of zeros."""
    for chunk in chunks:
        assert isinstance(chunk, bytes)
        for start in range(0, len(chunk), len(HOLE)):
            block = chunk[start : start + len(HOLE)]
            if block == HOLE:
                os.ftruncate(file, os.lseek(file, len(block), os.SEEK_CUR))
            else:
                write_all(file, block)


def _lstat(directory: int, name: str) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=directory)
    except FileNotFoundError:
        return None
