"""A file or directory of this machine, opened for reading."""

import os
import posixpath
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from outlast.core.settings import Settings
from outlast.manifests.entries import Local
from outlast.manifests.git.repository import OBJECT_FILE
from outlast.manifests.paths import invalid, join, listed, matches, missing, shown
from outlast.manifests.selection import SECRETS_FILE, Selection
from outlast.storage.snapshots.changes import Change
from outlast.storage.snapshots.disk import read_tree
from outlast.storage.stores.base import Store

MANY = 4


class _Part(NamedTuple):
    """A tree on disk, and where it goes in the workspace."""

    root: Path
    at: str
    only: Callable[[str], object] | None = None


class LocalSource:
    def __init__(
        self, entry: Local, at: str, store: Store, scratch: Path, *, folder_gets_git: bool = False
    ) -> None:
        self.root, self._at = Path(os.path.realpath(entry.path)), at
        try:
            self.root.stat()
        except OSError as error:
            raise missing(f"Cannot attach {shown(entry.path)}: {error.strerror}. Check the path.") from None
        if self.root in (private := own_directories(store)):
            raise invalid(
                f"{shown(entry.path)} is where Outlast keeps its own data. Attach another directory."
            )
        self.left_out: list[str] = []
        self.lfs_pointers: list[str] = []
        self.state = ""
        """What the model is told of a checkout's uncommitted work."""
        self._parts = [_Part(self.root, at)]
        if self.root.is_dir():
            include = [path for pattern in entry.include for path in self._find(os.fspath(pattern))]
            options = {"trusted": entry.trusted, "folder_gets_git": folder_gets_git}
            self._select(Selection(self.root, scratch, include=include, private=private, **options))

    def read(self) -> Iterator[Change]:
        return (change for change, _ in self._walk())

    def listing(self) -> Iterator[Change]:
        return (change for change, _ in self.files())

    def files(self) -> Iterator[tuple[Change, str]]:
        """The listing, with each path's place on disk."""
        for change, part in self._walk():
            local = f"{part.root}/{change.path.removeprefix(part.at).lstrip('/')}".rstrip("/")
            if change.kind == "file" and not os.access(local, os.R_OK):
                raise missing(f"Cannot attach {shown(local)}: Permission denied.")
            yield change, local

    def _walk(self) -> Iterator[tuple[Change, _Part]]:
        seen: set[str] = set()  # Two object directories may hold the same file.
        for part in self._parts:
            for change in read_tree(part.root, part.at, only=part.only):
                if change.path not in seen:
                    seen.add(change.path)
                    yield change, part

    def _find(self, pattern: str) -> list[str]:
        if found := matches(self.root, pattern):
            return found
        raise missing(f"{shown(self.root)} has no {shown(pattern)} to include. Check the path.")

    def _select(self, selection: Selection) -> None:
        in_workspace = partial(join, self._at)
        self._parts = [_Part(self.root, self._at, selection.chosen.__contains__)]
        for path, git_dir in selection.make_git_dirs().items():
            self._parts.append(_Part(git_dir.path, in_workspace(path)))
            for objects in filter(Path.is_dir, git_dir.object_dirs):
                self._parts.append(_Part(objects, in_workspace(join(path, "objects")), OBJECT_FILE.fullmatch))
        self.left_out = [*map(in_workspace, selection.left_out)]
        self.lfs_pointers = [*map(in_workspace, selection.lfs_pointers)]
        if selection.uncommitted is not None:
            paths = selection.uncommitted
            self.state = f"Uncommitted when attached: {listed(paths)}" if paths else "No uncommitted changes"


def own_directories(store: Store) -> list[Path]:
    """Where Outlast keeps other tasks. They grow while they are read, and no task's changes belong there."""
    return [Settings.load().home.resolve(), *([] if "://" in store.url else [Path(store.url).resolve()])]


def notices(sources: list[LocalSource]) -> list[str]:
    """What the user and the model are told about files that they might expect."""
    lines = []
    if left_out := sorted(
        (path for source in sources for path in _as_globs(source.left_out)), key=_by_interest
    ):
        lines.append(f"Left out: {listed(left_out)} (ignored or private; --include attaches one).")
    if pointers := [path for source in sources for path in source.lfs_pointers]:
        lines.append(f"Git LFS pointers, whose content was not downloaded: {listed(pointers)}.")
    return lines


def _as_globs(paths: list[str]) -> list[str]:
    """Many of one kind, such as compiled files, are named once, so that they do not crowd out the others."""
    kinds: dict[str, list[str]] = {}
    for path in paths:
        name = PurePosixPath(path)
        kind = f"{name.name}/" if path.endswith("/") else f"*{name.suffix}" if name.suffix else name.name
        kinds.setdefault(path if SECRETS_FILE.fullmatch(name.name) else kind, []).append(path)
    return [
        each
        for kind, found in kinds.items()
        for each in (found if len(found) < MANY else [join(_common_directory(found), f"**/{kind}")])
    ]


def _common_directory(paths: list[str]) -> str:
    return posixpath.commonpath([posixpath.dirname(path.rstrip("/")) for path in paths])


def _by_interest(path: str) -> tuple[bool, bool, int, str]:
    *above, name = path.rstrip("/").split("/")
    return not SECRETS_FILE.fullmatch(name), "cache" in name, len(above), path
