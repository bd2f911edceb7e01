"""Attaching a directory again without reading the files that have not changed.

The home keeps a note of the last snapshot of the same directories, with each file's inode and change time.
As in git's index, a file is unchanged if those and its size, mode and modification time are the same.
"""

import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from tempfile import NamedTemporaryFile
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.core.text import digest
from outlast.storage.snapshots import Snapshot, Snapshots, TreeEntry
from outlast.storage.snapshots.objects import SHARED
from outlast.storage.snapshots.writer import INLINE_BYTES

SETTLED_NS = 2 * 10**9
"""A file that changed this recently could change again within one tick of the disk's clock, unnoticed."""
MAX_NOTES = 32

M = TypeVar("M", bound=BaseModel)


class Notes(Generic[M]):
    """A cache of what the last attachment found out. If it is lost, the next one only takes longer."""

    def __init__(self, kind: type[M], about: object) -> None:
        """The `repr` of `about` tells one note from another."""
        self._kind = kind
        self._file = Settings.load().home / "attached" / digest(ascii((kind.__name__, about)), 32)

    def read(self) -> M | None:
        try:
            return self._kind.model_validate_json(self._file.read_bytes())
        except (OSError, ValidationError):
            return None

    def write(self, note: M) -> None:
        folder = self._file.parent
        with suppress(OSError):
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(exist_ok=True)
            with NamedTemporaryFile("w", dir=folder, delete=False) as draft:
                draft.write(note.model_dump_json())
            os.replace(draft.name, self._file)
            for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-MAX_NOTES]:
                old.unlink()


class _Stamps(BaseModel):
    snapshot: Snapshot
    stamps: list[int]
    """For each path of the snapshot, in order: its stamp, or 0 if it has none."""


class LastAttachment:
    """The last attachment of these directories. Make it before calling `stat` on their files."""

    def __init__(self, snapshots: Snapshots, directories: object) -> None:
        self._snapshots = snapshots
        self._notes = Notes(_Stamps, (snapshots.store.url, directories))
        self._settled_before = time.time_ns() - SETTLED_NS
        # The snapshot is fetched while the directories are being walked.
        thread = ThreadPoolExecutor(1)
        self._last = thread.submit(self._read)
        thread.shutdown(wait=False)

    def stamps(self, files: Mapping[str, os.stat_result]) -> dict[str, int]:
        """For each path that has settled, a number that any change to the path alters."""
        return {
            path: hash((found.st_ino, found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_mode))
            for path, found in files.items()
            if found.st_ctime_ns < self._settled_before
        }

    def unchanged(self, stamps: Mapping[str, int]) -> dict[str, TreeEntry]:
        """The stored entries that still stand for the files with these stamps."""
        entries, last_stamps = self._last.result()
        same: dict[str, TreeEntry] = {}
        outdated: set[str] = set()
        for (path, entry), stamp in zip(entries.items(), last_stamps, strict=False):
            if stamp == stamps.get(path):
                same[path] = entry
            else:
                outdated.update(piece.key for piece in entry.pieces)
        # Do not reuse a pack that also holds a changed or removed file, or the task would keep content that
        # it was not given.
        return {
            path: entry
            for path, entry in same.items()
            if entry.pieces and (key := entry.pieces[0].key) not in outdated and key.startswith(SHARED)
        }

    def remember(self, snapshot: Snapshot, stamps: Mapping[str, int]) -> None:
        if snapshot.bytes > INLINE_BYTES:
            in_order = [stamps.get(path, 0) for path in self._snapshots.entries(snapshot)]
            self._notes.write(_Stamps(snapshot=snapshot, stamps=in_order))

    def _read(self) -> tuple[Mapping[str, TreeEntry], list[int]]:
        with suppress(OutlastError):  # The snapshot's task has been removed.
            if note := self._notes.read():
                return self._snapshots.entries(note.snapshot), note.stamps
        return {}, []
