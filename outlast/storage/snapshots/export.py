"""Writes a snapshot into a directory of the user's.

Every operation is relative to a directory that was opened name by name without following symlinks, so nothing
in the snapshot or already in the destination can lead outside it.
"""

import os
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from outlast.core.errors import OutlastError
from outlast.storage.snapshots.changes import Change
from outlast.storage.snapshots.contracts import TreeEntry
from outlast.storage.snapshots.draft import parent_of
from outlast.storage.snapshots.objects import Objects

SAFE_MODE = 0o1777
"""Without setuid and setgid."""
HOLE = bytes(64 * 2**10)
DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
FORMATS = {"dir": stat.S_IFDIR, "file": stat.S_IFREG, "symlink": stat.S_IFLNK, "fifo": stat.S_IFIFO}


def export_tree(
    entries: Mapping[str, TreeEntry], changes: Iterable[Change], objects: Objects, dest: Path, overwrite: bool
) -> None:
    path = ""
    try:
        dest.mkdir(parents=True, exist_ok=True)
        with _opened(dest.resolve()) as root:
            _spare_directories(root, entries, dest)
            present = set() if overwrite else _already_there(root, entries, objects, dest)
            linked: dict[str, str] = {}
            for change in changes:
                path = change.path
                if path not in present:
                    first = linked.setdefault(change.link_group, path) if change.link_group else path
                    _write(root, change, first, overwrite)
            # Last and deepest first, since writing in a directory needs its permission and moves its mtime.
            for path, entry in reversed(list(entries.items())):
                if entry.kind == "dir" and path not in present:
                    with _inside(root, path) as directory:
                        os.utime(directory, ns=(entry.mtime_ns, entry.mtime_ns))
                        os.chmod(directory, entry.mode & SAFE_MODE)
    except OSError as error:
        raise OutlastError(
            "export_failed", f"Cannot write {str(dest / path)!r}: {error.strerror}."
        ) from error


def _occupied(root: int, entries: Mapping[str, TreeEntry]) -> Iterator[tuple[str, int, str, os.stat_result]]:
    """Each path that the destination has too, with its directory, its name and what is there."""
    directories = {""}
    for path, entry in entries.items():
        parent, _, name = path.rpartition("/")
        if parent in directories:
            with _inside(root, parent) as directory:
                if found := _lstat(directory, name):
                    yield path, directory, name, found
                    if entry.kind == "dir" and stat.S_ISDIR(found.st_mode):
                        directories.add(path)


def _spare_directories(root: int, entries: Mapping[str, TreeEntry], dest: Path) -> None:
    """Leave to overwrite files is no leave to delete a tree, which a sandbox could ask for with one link."""
    for path, _, _, found in _occupied(root, entries):
        if stat.S_ISDIR(found.st_mode) and (kind := entries[path].kind) != "dir":
            raise OutlastError(
                "export_conflict",
                f"{path!r} is a directory in {str(dest)!r} and a {kind} in the workspace: "
                "move it away, or choose another directory.",
            )


def _already_there(root: int, entries: Mapping[str, TreeEntry], objects: Objects, dest: Path) -> set[str]:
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


def _write(root: int, change: Change, first_link: str, overwrite: bool) -> None:
    parent, _, name = change.path.rpartition("/")
    with _inside(root, parent) as directory:
        found = _lstat(directory, name)
        if found and not overwrite:
            # It appeared since the check, or this disk takes two of the snapshot's names for one.
            raise OutlastError("export_conflict", f"Another file has taken the name {change.path!r}.")
        if change.kind == "dir":
            if found and stat.S_ISDIR(found.st_mode):
                os.chmod(name, stat.S_IMODE(found.st_mode) | 0o700, dir_fd=directory)
                return
            if found:
                os.unlink(name, dir_fd=directory)
            os.mkdir(name, 0o700 | change.mode & 0o755, dir_fd=directory)
            return
        # Under another name first, so that no half file is left and no hard link is written through.
        draft = f".outlast-{uuid.uuid4().hex}"
        try:
            if first_link == change.path:
                _make(directory, draft, change)
            else:
                with _inside(root, parent_of(first_link)) as source:
                    first = first_link.rpartition("/")[2]
                    os.link(first, draft, src_dir_fd=source, dst_dir_fd=directory, follow_symlinks=False)
            os.rename(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=directory)
            raise


def _make(directory: int, name: str, change: Change) -> None:
    if change.kind == "symlink":
        os.symlink(change.target, name, dir_fd=directory)
    else:
        if change.kind == "fifo":
            os.mkfifo(name, 0o600, dir_fd=directory)
        else:
            with open(
                os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory), "wb"
            ) as file:
                _write_sparse(file, (chunk for chunk in change.content if isinstance(chunk, bytes)))
        os.chmod(name, change.mode & SAFE_MODE, dir_fd=directory)
    os.utime(name, ns=(change.mtime_ns, change.mtime_ns), dir_fd=directory, follow_symlinks=False)


def _write_sparse(file: BinaryIO, chunks: Iterable[bytes]) -> None:
    """Leaves a hole for each block of zeros."""
    for chunk in chunks:
        for start in range(0, len(chunk), len(HOLE)):
            block = chunk[start : start + len(HOLE)]
            if block == HOLE:
                file.seek(len(block), os.SEEK_CUR)
            else:
                file.write(block)
    file.truncate()


def _lstat(directory: int, name: str) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=directory)
    except FileNotFoundError:
        return None


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _inside(root: int, path: str) -> Iterator[int]:
    directory = os.dup(root)
    try:
        for name in filter(None, path.split("/")):
            outer, directory = directory, os.open(name, DIRECTORY, dir_fd=directory)
            os.close(outer)
        yield directory
    finally:
        os.close(directory)
