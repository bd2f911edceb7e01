"""Finds where the user has moved files since they were attached."""

import os
import stat
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from outlast.client.apply.targets import ApplyTarget
from outlast.manifests.paths import join
from outlast.manifests.selection import Selection
from outlast.storage.snapshots import Entry
from outlast.storage.snapshots.contracts import Piece
from outlast.storage.snapshots.merge.renames import Renames
from outlast.storage.snapshots.tree import Tree


def find_moves(
    paths: Iterable[str], had: Mapping[str, Entry], end: Tree, target: ApplyTarget, private: Collection[Path]
) -> dict[str, Path]:
    """Where each of these paths is now, if it was moved. `had` is what the directory had of the workspace.

    A file can have moved only to a path that the task never had, and that would be attached.
    """
    with TemporaryDirectory(prefix="outlast-apply-") as scratch:
        names = Selection(
            target.local, Path(scratch), include=(), private=private, trusted=True, folder_gets_git=False
        ).chosen
    now = {join(target.at, name) for name in names}
    removed = {path: entry for path, entry in had.items() if not os.path.lexists(target.place(path))}
    added = {
        path: entry
        for path in sorted(now - had.keys())
        if not end.get(path) and (entry := _entry(target.place(path)))
    }
    on_disk = {entry: target.place(path) for path, entry in added.items()}

    def read(entry: Entry) -> bytes:
        return on_disk[entry].read_bytes() if entry in on_disk else end.content(entry)

    return {old: target.place(new) for old, new in Renames(read, removed, added).find(paths).items()}


def _entry(file: Path) -> Entry | None:
    found = file.lstat()
    if not stat.S_ISREG(found.st_mode):
        return None
    content = Piece(str(file), 0, found.st_size)
    return Entry("file", stat.S_IMODE(found.st_mode), found.st_mtime_ns, found.st_size, pieces=(content,))
