"""Objects of any bucket service, read as files."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from typing import NamedTuple, Protocol

from outlast.guest.wire import in_chunks
from outlast.manifests.paths import clash, invalid, is_plain, join, missing, parents, shown
from outlast.storage.snapshots.changes import CHUNK_BYTES, Change, Kind

READ_AHEAD = 16
"""How many small objects are fetched at once."""


class ListedObject(NamedTuple):
    key: str
    size: int
    modified: datetime
    etag: str
    is_folder: bool


class BucketSource(Protocol):
    """Raises `Outage` and `OutlastError`, never its SDK's errors."""

    def find(self, key: str) -> ListedObject | None: ...

    def list(self, prefix: str) -> Iterator[ListedObject]: ...

    def read(self, listed: ListedObject) -> Iterator[bytes]:
        """The content in pieces of any size. Fails if the object is no longer the one that was listed."""


class ObjectSource:
    """The object `key`, or else all below the folder `key`, placed at the path `at`."""

    def __init__(self, bucket: BucketSource, key: str, at: str, label: str, max_files: int) -> None:
        self.bucket = bucket
        self.label = label
        self.objects: dict[str, ListedObject | None] = {}
        """The objects by path. A directory has None, and comes before what is in it."""
        single = bucket.find(key) if key and not key.endswith("/") else None
        if single and not single.is_folder:
            self.objects[at] = single
            return
        prefix = key and key.removesuffix("/") + "/"
        for listed in bucket.list(prefix):
            self._add(at, listed.key.removeprefix(prefix).removesuffix("/"), listed)
            if len(self.objects) > max_files:
                raise invalid(
                    f"{label} has more than {max_files:,} files (OUTLAST_MAX_FILES). Mount it instead."
                )
        if not self.objects:
            raise missing(f"There is nothing at {label}. Check the address.")

    def _add(self, at: str, name: str, listed: ListedObject) -> None:
        if not (is_plain(name) or (not name and listed.is_folder)):
            raise invalid(f"{self.label} holds {shown(listed.key)}, which cannot be a path in the workspace.")
        placed: list[tuple[str, ListedObject | None]] = [
            (join(at, parent), None) for parent in ("", *parents(name))
        ]
        placed.append((join(at, name), None if listed.is_folder else listed))
        for path, what in placed:
            if self.objects.setdefault(path, what) != what:
                raise clash(path, f"is both a file and a folder in {self.label}")

    def listing(self) -> Iterator[tuple[str, Kind, int]]:
        for path, listed in self.objects.items():
            yield (path, "file", listed.size) if listed else (path, "dir", 0)

    def read(self) -> Iterator[Change]:
        ahead: deque[tuple[str, ListedObject | None, Future[bytes] | None]] = deque()
        with ThreadPoolExecutor(READ_AHEAD) as pool:
            for path, listed in self.objects.items():
                small = listed and 0 < listed.size <= CHUNK_BYTES
                whole = pool.submit(b"".join, self.bucket.read(listed)) if listed and small else None
                ahead.append((path, listed, whole))
                if len(ahead) > READ_AHEAD:
                    yield self._with_content(*ahead.popleft())
            while ahead:
                yield self._with_content(*ahead.popleft())

    def _with_content(self, path: str, listed: ListedObject | None, whole: Future[bytes] | None) -> Change:
        change = _change(path, listed)
        if not listed or not listed.size:
            return change
        return change._replace(content=[whole.result()] if whole else in_chunks(self.bucket.read(listed)))


def _change(path: str, listed: ListedObject | None) -> Change:
    if not listed:
        return Change(path, "dir", 0o755, time.time_ns())
    return Change(path, "file", 0o644, int(listed.modified.timestamp()) * 10**9, listed.size)
