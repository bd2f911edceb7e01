"""Reads the person's files as git would see them. No symlink below an attached directory is followed."""

import os
import stat
from collections.abc import Collection, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from outlast.client.apply.targets import ApplyTarget
from outlast.core.errors import OutlastError
from outlast.manifests.git.repository import is_git_dir
from outlast.manifests.paths import join, shown
from outlast.manifests.selection import Selection
from outlast.storage.snapshots.changes import CHUNK_BYTES
from outlast.storage.snapshots.merge.versions import Version
from outlast.storage.snapshots.scratch import EXECUTABLE, FILE, SYMLINK


class Disk:
    """Each path is looked at once, so that a later write can tell whether it has changed since."""

    def __init__(self, roots: Collection[Path], private: Collection[Path] = ()) -> None:
        """`private` directories hold Outlast's own data, so no file of a task may be written in them."""
        self.roots, self._private = set(roots), private
        self.stat = cache(self._stat)
        self.version = cache(self._version)
        self._way_up = cache(self._up_to_root)
        self._names = cache(lambda directory: set(os.listdir(directory)))
        self._holds_data = cache(lambda directory: directory in private or is_git_dir(directory))

    def is_directory(self, local: Path) -> bool:
        found = self.stat(local)
        return found is not None and stat.S_ISDIR(found.st_mode)

    def root_of(self, local: Path) -> Path:
        return self._way_up(local.parent)[-1]

    def directories_above(self, local: Path) -> tuple[Path, ...]:
        """The directories between the path and its root, nearest first. The root is not included."""
        return self._way_up(local.parent)[:-1]

    def obstacle(self, local: Path, removed: Collection[Path]) -> str | None:
        """Why no file can be written here, even when the `removed` files have gone."""
        for directory in self.directories_above(local):
            if self._holds_data(directory):
                return f"It lies in {directory}, where git or Outlast keeps its own data"
            if self.stat(directory) and not self.is_directory(directory) and directory not in removed:
                return f"{directory.name} is a file or a symlink here, and a directory in the task"
        if self.is_directory(local):
            files = (path for path in local.rglob("*") if path.is_symlink() or not path.is_dir())
            if not all(path in removed for path in files):
                return "It is a directory here, and a file in the task"
        elif self.stat(local) and not self.version(local):
            return "It is a pipe or a socket here, and a file in the task"
        return None

    def attachable(self, target: ApplyTarget) -> dict[str, str]:
        """What would be attached of the target now: each path of the workspace, with its place on disk."""
        if target.is_file:
            return {target.at: str(target.local)} if self.stat(target.local) else {}
        with TemporaryDirectory(prefix="outlast-apply-") as scratch:
            selection = Selection(
                target.local,
                Path(scratch),
                include=(),
                private=self._private,
                trusted=True,
                folder_gets_git=False,
            )
        return {
            join(target.at, selection.spelled(name)): f"{target.local}/{name}" for name in selection.chosen
        }

    def _up_to_root(self, directory: Path) -> tuple[Path, ...]:
        return (directory,) if directory in self.roots else (directory, *self._way_up(directory.parent))

    def _stat(self, local: Path) -> os.stat_result | None:
        if local in self.roots:
            return local.stat()
        # Look for the exact name in the listing, since some file systems take `Readme` for `README`.
        if (
            local != local.parent
            and self.is_directory(local.parent)
            and local.name in self._names(local.parent)
        ):
            return local.lstat()
        return None

    def _version(self, local: Path) -> Version | None:
        """What is at the path now. None unless it is a file or a symlink."""
        found = self.stat(local)
        if found and stat.S_ISLNK(found.st_mode):
            return Version.of(os.fsencode(os.readlink(local)), SYMLINK)
        if found and stat.S_ISREG(found.st_mode):
            mode = EXECUTABLE if found.st_mode & stat.S_IXUSR else FILE
            return Version(mode, found.st_size, partial(_chunks, local, found.st_size))
        return None


def changed_meanwhile(path: Path) -> OutlastError:
    return OutlastError(
        "apply_failed",
        f"{shown(path)} was written meanwhile, or this disk takes another name for it. Try again.",
    )


def _chunks(file: Path, size: int) -> Iterator[bytes]:
    with file.open("rb") as opened:
        while size and (chunk := opened.read(min(size, CHUNK_BYTES))):
            size -= len(chunk)
            yield chunk
        if size or opened.read(1):
            raise changed_meanwhile(file)
