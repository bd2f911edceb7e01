"""Reads a checkpoint's files as a command would, through symlinks, but never from outside the workspace."""

import posixpath
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from outlast.manifests.paths import join
from outlast.sandboxes.provider import WORKSPACE
from outlast.storage.snapshots import Snapshot, Snapshots, TreeEntry

MAX_SYMLINKS = 8


class Head(NamedTuple):
    """The start of a text file, with `\\n` for every line ending."""

    text: str
    is_whole: bool


def in_workspace(path: str, directory: str = "") -> str | None:
    """`path` relative to the workspace, for a command that runs in `directory`. None if it is outside."""
    absolute = posixpath.normpath(posixpath.join(WORKSPACE, directory, path))
    return absolute[len(WORKSPACE) + 1 :] if f"{absolute}/".startswith(f"{WORKSPACE}/") else None


class ProjectFiles:
    """One snapshot's files, by paths that may lead through symlinks. Blocking."""

    def __init__(self, snapshots: Snapshots, snapshot: Snapshot) -> None:
        self._snapshots, self._snapshot = snapshots, snapshot

    @cached_property
    def entries(self) -> Mapping[str, TreeEntry]:
        """All entries. This reads the whole tree, so use `kind` to look up a single path."""
        return self._snapshots.entries(self._snapshot)

    def kind(self, path: str) -> str | None:
        return self._find(path)[1]

    def real(self, path: str) -> str:
        """The path without symlinks."""
        return self._find(path)[0]

    def names(self, directory: str) -> list[str]:
        real, kind = self._find(directory)
        if kind != "dir":
            return []
        paths = self._snapshots.tree(self._snapshot).inside(real) if real else self.entries
        return [name for parent, name in map(posixpath.split, paths) if parent == real]

    def head(self, path: str, max_bytes: int) -> Head | None:
        real, kind = self._find(path)
        if kind != "file":
            return None
        data = b""
        for chunk in self._snapshots.read(self._snapshot, real):
            if len(data := data + chunk) > 4 * max_bytes:
                break
        # Cut after decoding, so that a BOM and CRLF endings take up no room.
        text = data[: 4 * max_bytes + 4].decode("utf-8-sig", "replace")
        clean = text.replace("\r\n", "\n").replace("\r", "\n").encode()
        return Head(clean[:max_bytes].decode(errors="ignore"), len(clean) <= max_bytes)

    def _find(self, path: str, symlinks: int = 0) -> tuple[str, str | None]:
        """The path without symlinks, and its kind if it exists."""
        real, kind = "", "dir"
        names = path.split("/") if path else []
        for depth, name in enumerate(names, 1):
            entry = self._snapshots.entry(self._snapshot, join(real, name))
            if entry is None:
                return path, None
            if entry.kind == "symlink":
                target = in_workspace(posixpath.join(entry.target, *names[depth:]), real)
                if target is None or symlinks == MAX_SYMLINKS:
                    return path, None
                return self._find(target, symlinks + 1)
            real, kind = join(real, name), entry.kind
        return real, kind
