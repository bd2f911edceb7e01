"""A file or directory of this machine, opened for reading."""

import os
import posixpath
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from stat import S_IFMT, S_IRUSR, S_ISREG

from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.manifests.entries import Local
from outlast.manifests.paths import invalid, join, listed, matches, missing, shown
from outlast.manifests.selection import SECRETS_FILE, Selection
from outlast.storage.snapshots.changes import Change, Kind
from outlast.storage.snapshots.disk import KINDS, read_path
from outlast.storage.stores.base import Store

MANY = 4


@dataclass(frozen=True)
class Upload(Local):
    """A folder that a browser has sent."""

    trusted: bool = field(default=False, kw_only=True)
    not_sent: tuple[str, ...] = field(default=(), kw_only=True)
    """What the browser has left out already. A directory ends in `/`."""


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
        self._user = os.geteuid()
        self.left_out: list[str] = []
        self.lfs_pointers: list[str] = []
        self.state = ""
        """What the model is told of a checkout's uncommitted work."""
        self.paths: dict[str, os.stat_result] = {}
        """The `stat` of each path to attach, by its path in the workspace."""
        self.on_disk: dict[str, str] = {}
        """The local path that each of `paths` is read from."""
        self._add(at, str(self.root))
        if self.root.is_dir():
            include = [path for pattern in entry.include for path in self._find(os.fspath(pattern))]
            options = {"trusted": entry.trusted, "folder_gets_git": folder_gets_git}
            self._select(Selection(self.root, scratch, include=include, private=private, **options))
            if isinstance(entry, Upload):
                self.left_out += (join(at, path) for path in entry.not_sent)
        elif not self.root.is_file():
            raise OutlastError(
                "bad_file", f"Cannot read {shown(entry.path)}: it is neither a file nor a directory."
            )

    def listing(self) -> Iterator[tuple[str, Kind, int]]:
        for path, found in self.paths.items():
            kind = KINDS[S_IFMT(found.st_mode)]
            yield path, kind, found.st_size if kind == "file" else 0

    def read(self, without: Container[str] = ()) -> Iterator[Change]:
        # In the order of a walk, so that each pack of small files can be stored as soon as it is full.
        for path in sorted((path for path in self.paths if path not in without), key=lambda p: p.split("/")):
            if change := read_path(self.on_disk[path], path, self._at):
                yield change

    def _add(self, path: str, local: str) -> None:
        try:
            found = os.lstat(local)
        except OSError as error:
            raise missing(f"Cannot attach {shown(local)}: {error.strerror}.") from None
        if S_ISREG(found.st_mode):
            is_own = found.st_uid == self._user and found.st_mode & S_IRUSR
            if not (is_own or os.access(local, os.R_OK)):
                raise missing(f"Cannot attach {shown(local)}: Permission denied.")
        elif S_IFMT(found.st_mode) not in KINDS:  # A socket or a device.
            return
        self.paths[path], self.on_disk[path] = found, local

    def _find(self, pattern: str) -> list[str]:
        if found := matches(self.root, pattern):
            return found
        raise missing(f"{shown(self.root)} has no {shown(pattern)} to include. Check the path.")

    def _select(self, selection: Selection) -> None:
        in_workspace = partial(join, self._at)
        prefix, root = self._at and f"{self._at}/", str(self.root).rstrip("/")
        for path in selection.chosen:
            self._add(prefix + selection.spelled(path), f"{root}/{path}")
        for path, git_dir in selection.make_git_dirs().items():
            at = prefix + selection.spelled(path)
            for own in (git_dir.path, *git_dir.path.rglob("*")):
                self._add(posixpath.normpath(join(at, str(own.relative_to(git_dir.path)))), str(own))
            for name, file in git_dir.borrowed.items():
                if (folder := join(at, f"objects/{posixpath.dirname(name)}")) not in self.paths:
                    self._add(folder, str(file.parent))
                self._add(join(at, f"objects/{name}"), str(file))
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
    """Name many paths of one kind, such as compiled files, by one glob, to leave room for the others."""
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
