"""Entries opened for reading: each can list its paths before any content is read."""

import os
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from outlast.core.settings import Settings
from outlast.core.text import well_formed
from outlast.manifests import git
from outlast.manifests.entries import S3, AzureBlob, Dir, Entry, File, Git, Local
from outlast.manifests.objects import ObjectSource
from outlast.manifests.paths import invalid, join, missing, shown, split_s3
from outlast.storage.snapshots.changes import CHUNK_BYTES, Change
from outlast.storage.snapshots.disk import read_tree
from outlast.storage.stores.base import Store


class Source(Protocol):
    def listing(self) -> Iterator[Change]:
        """The changes, whose content is not to be read."""

    def read(self) -> Iterator[Change]: ...


def open_source(at: str, entry: Entry, store: Store, scratch: Path) -> Source:
    """Refuses a source that is missing. `scratch` is a free path that lasts while the source is read."""
    match entry:
        case Dir():
            return Inline(Change(at, "dir", 0o755, time.time_ns()))
        case File():
            data = well_formed(entry.content).encode() if isinstance(entry.content, str) else entry.content
            chunks = [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]
            mode = 0o755 if entry.executable else 0o644
            return Inline(Change(at, "file", mode, time.time_ns(), len(data), content=chunks))
        case Local():
            return Disk.open(entry, at, store)
        case Git():
            git.clone(entry, scratch)
            return Disk(scratch, at)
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

    listing = read


@dataclass(frozen=True)
class Disk:
    root: Path
    at: str
    left_out: Collection[Path] = ()

    @classmethod
    def open(cls, entry: Local, at: str, store: Store) -> "Disk":
        """The user's files, without Outlast's own, which hold other tasks and grow while they are read."""
        root = Path(os.path.realpath(entry.path))
        try:
            root.stat()
        except OSError as error:
            raise missing(f"Cannot attach {shown(entry.path)}: {error.strerror}. Check the path.") from None
        ours = [Settings.load().home.resolve()]
        if "://" not in store.url:
            ours.append(Path(store.url).resolve())
        if root in ours:
            raise invalid(
                f"{shown(entry.path)} is where Outlast keeps its own data. Attach another directory."
            )
        return cls(root, at, ours)

    def read(self) -> Iterator[Change]:
        for change in self._walk(self.root, self.at):
            # Hard links stay together across the parts in which a tree is walked.
            inode = change.link_group.rsplit(":", 2)[1:]
            yield change._replace(link_group=":".join([self.at, *inode])) if inode else change

    def listing(self) -> Iterator[Change]:
        for change in self.read():
            if change.kind == "file" and not os.access(local := self.local(change), os.R_OK):
                raise missing(f"Cannot attach {shown(local)}: Permission denied.")
            yield change

    def local(self, change: Change) -> str:
        return f"{self.root}/{change.path.removeprefix(self.at).lstrip('/')}".rstrip("/")

    def _walk(self, local: Path, at: str) -> Iterator[Change]:
        if not any(local in path.parents for path in self.left_out):
            yield from read_tree(local, at)
            return
        if at:
            yield next(read_tree(local, at))
        for child in sorted(local.iterdir()):
            path = join(at, child.name)
            if child.is_symlink():
                yield Change(path, "symlink", 0o777, child.lstat().st_mtime_ns, target=os.readlink(child))
            elif child.is_fifo():
                yield Change(path, "fifo", child.stat().st_mode & 0o777, child.stat().st_mtime_ns)
            elif child not in self.left_out and (child.is_dir() or child.is_file()):
                yield from self._walk(child, path)
