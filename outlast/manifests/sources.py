"""Entries opened for reading: each can list its paths before any content is read."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from outlast.core.settings import Settings
from outlast.core.text import well_formed
from outlast.manifests.entries import S3, AzureBlob, Dir, Entry, File, Git, Local
from outlast.manifests.git.clone import clone
from outlast.manifests.local import LocalSource
from outlast.manifests.objects import ObjectSource
from outlast.manifests.paths import invalid, shown, split_s3
from outlast.storage.snapshots.changes import CHUNK_BYTES, Change, Kind
from outlast.storage.stores.base import Store


class Source(Protocol):
    def listing(self) -> Iterator[tuple[str, Kind, int]]:
        """Each path, with its kind and its size."""

    def read(self) -> Iterator[Change]: ...


def open_source(at: str, entry: Entry, store: Store, scratch: Path, *, nested: bool) -> Source:
    """Refuses a source that is missing. `scratch` is a free path that lasts while the source is read.

    `nested` says that the path is the workspace itself, or lies inside another source.
    """
    match entry:
        case Dir():
            return Inline(Change(at, "dir", 0o755, time.time_ns()))
        case File():
            data = well_formed(entry.content).encode() if isinstance(entry.content, str) else entry.content
            chunks = [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]
            mode = 0o755 if entry.executable else 0o644
            return Inline(Change(at, "file", mode, time.time_ns(), len(data), content=chunks))
        case Local():
            return LocalSource(entry, at, store, scratch, folder_gets_git=not nested)
        case Git():
            clone(entry, scratch / "clone")
            return LocalSource(Local(scratch / "clone", trusted=False), at, store, scratch)
        case S3():
            from outlast.manifests.s3 import S3Bucket

            bucket = S3Bucket(entry)
            return ObjectSource(bucket, split_s3(entry.url)[1], at, bucket.label, Settings.load().max_files)
        case AzureBlob():
            from outlast.manifests.azure import AzureContainer

            container = AzureContainer(entry)
            return ObjectSource(container, entry.path, at, container.label, Settings.load().max_files)
    raise invalid(f"{shown(at)} holds a {type(entry).__name__}, which is no kind of entry that can be read.")


@dataclass(frozen=True)
class Inline:
    change: Change

    def read(self) -> Iterator[Change]:
        yield self.change

    def listing(self) -> Iterator[tuple[str, Kind, int]]:
        yield self.change.path, self.change.kind, self.change.size
