"""Reads a file or directory of this machine as a stream of changes."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from outlast.core.errors import OutlastError
from outlast.storage.snapshots.changes import CHUNK_BYTES, Change, Kind

KINDS: dict[int, Kind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "dir",
    stat.S_IFLNK: "symlink",
    stat.S_IFIFO: "fifo",
}


def read_tree(source: Path, at: str) -> Iterator[Change]:
    """`source` as it would lie at the path `at`, which for a directory may be empty: the workspace itself.

    If `source` is a symlink it is followed; those inside it are not. Sockets and devices inside it are left
    out.
    """
    pending = [(os.path.realpath(source), at)]
    top = True
    while pending:
        local, path = pending.pop()
        change = read_path(local, path, at)
        if top and not (change and change.kind in ("file", "dir")):
            raise _unreadable(str(source), "it is neither a file nor a directory")
        if change and (path or change.kind != "dir"):
            yield change
        if change and change.kind == "dir":
            prefix = path and path + "/"
            try:
                names = os.listdir(local)
            except OSError as error:
                raise _unreadable(local, error.strerror) from error
            pending += [(f"{local}/{name}", prefix + name) for name in sorted(names, reverse=True)]
        top = False


def read_path(local: str, path: str, at: str) -> Change | None:
    """One path of the tree that lies at `at`, or None for a socket or a device."""
    try:
        found = os.lstat(local)
        kind, mode, mtime_ns = (
            KINDS.get(stat.S_IFMT(found.st_mode)),
            stat.S_IMODE(found.st_mode),
            found.st_mtime_ns,
        )
        if kind == "file":
            group = f"{at}:{found.st_dev}:{found.st_ino}" if found.st_nlink > 1 else ""
            content = _content(local, found.st_size)
            return Change(path, kind, mode, mtime_ns, found.st_size, "", group, content)
        return kind and Change(
            path, kind, mode, mtime_ns, target=os.readlink(local) if kind == "symlink" else ""
        )
    except OSError as error:
        raise _unreadable(local, error.strerror) from error


def _content(local: str, size: int) -> Iterator[bytes]:
    try:
        with open(os.open(local, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
            while size and (chunk := file.read(min(size, CHUNK_BYTES))):
                size -= len(chunk)
                yield chunk
            if size or file.read(1):
                raise _unreadable(local, "it changed while it was read")
    except OSError as error:
        raise _unreadable(local, error.strerror) from error


def _unreadable(local: str, cause: str | None) -> OutlastError:
    return OutlastError("bad_file", f"Cannot read {local!r}: {cause}.")
