"""Turns a manifest into a task's first snapshot. Everything here blocks.

A worker resolves its agent's manifest. A starter resolves the task's manifest with its own keys, straight
into the store. So a worker only ever gets a `Resolved` from outside, and `combine` does not trust it.
"""

import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from posixpath import basename, dirname
from tempfile import TemporaryDirectory

from outlast.core.collector import rare_collections
from outlast.core.error_kinds import CORRUPT_OBJECT
from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.core.text import digest, well_formed
from outlast.manifests.attachments import MountedAttachment
from outlast.manifests.entries import Dir, File, Local, Mount
from outlast.manifests.local import LocalSource, notices
from outlast.manifests.manifest import Manifest, is_mounted
from outlast.manifests.mounts import bucket_mounts, check_allowed, check_apart_from_store, stored_mount
from outlast.manifests.outline import outline
from outlast.manifests.paths import clash, invalid, missing, parents, shown, split_s3_folder, within
from outlast.manifests.reuse import LastAttachment
from outlast.manifests.sources import Source, open_source
from outlast.storage.checkpoints.manifest import Resolved, StoredMount
from outlast.storage.snapshots import Change, Snapshot, Snapshots, TreeEntry
from outlast.storage.stores.base import Store

__all__ = [
    "Progress",
    "Resolved",
    "StoredMount",
    "bucket_mounts",
    "combine",
    "describe",
    "fill_in",
    "overlay",
    "resolve",
    "source_of",
]

Progress = Callable[[int, int | None], None]
"""Called with the bytes done and the total, which is None while sources are still being found."""


@rare_collections()
def resolve(
    manifest: Manifest, task: str, snapshots: Snapshots, store: Store, progress: Progress | None = None
) -> Resolved:
    """Read every source into the store. Nothing is uploaded until all are found and none clash."""
    meter = _Meter(progress)
    sources: dict[str, Source] = {}
    attachments: list[MountedAttachment] = []
    mounts: list[StoredMount] = []
    roots = [
        (at, os.path.realpath(entry.path))
        for at, entry in manifest.entries.items()
        if isinstance(entry, Local)
    ]
    last = LastAttachment(snapshots, roots) if roots else None
    with TemporaryDirectory(prefix="outlast-manifest-") as scratch:
        # Open local paths first, so that a mistake in one is reported without waiting for a clone.
        ordered = sorted(manifest.entries.items(), key=lambda item: not isinstance(item[1], Local))
        for number, (at, entry) in enumerate(ordered):
            own_scratch = Path(scratch, str(number))
            if isinstance(entry, Mount):
                mounts.append(_open_mount(at, entry, task, store))
            elif isinstance(entry, Local) and is_mounted(entry):
                attachments.append(MountedAttachment(at, entry, task, store, own_scratch))
                mounts.append(attachments[-1].mount)
            else:
                sources[at] = open_source(at, entry, store, own_scratch, nested=_is_nested(at, manifest))
        kinds, size = _survey(sources)
        _check_room(mounts, kinds)

        meter.begin(size + sum(attachment.size for attachment in attachments))
        snapshot = _store(task, snapshots, sources, last, meter)
        for attachment in attachments:
            attachment.upload(meter.add)
    local = {at: source for at, source in sources.items() if isinstance(source, LocalSource)}
    told = notices([*local.values(), *(attachment.source for attachment in attachments)])
    descriptions = {}
    for at, entry in manifest.entries.items():
        if text := "; ".join(filter(None, [entry.description, local[at].state if at in local else ""])):
            descriptions[well_formed(at)] = well_formed(text)
    return Resolved(
        snapshot=snapshot,
        descriptions=descriptions,
        mounts=tuple(mounts),
        notices=tuple(told),
        source=source_of(manifest, machine=socket.gethostname() if roots else ""),
    )


def source_of(manifest: Manifest, machine: str = "") -> str | None:
    """A hash of the directories, repositories and refs that the files come from. None for an upload."""
    places: list[object] = [machine]
    for at, entry in manifest.entries.items():
        if isinstance(entry, Local) and not entry.trusted:
            return None
        if isinstance(entry, Local):
            places.append((at, os.path.realpath(entry.path), entry.include, entry.mount))
        else:
            places.append((at, replace(entry, description=""), isinstance(entry, File) and entry.content))
    return digest(ascii(places), 32)


def combine(
    task: str,
    snapshots: Snapshots,
    store: Store,
    agents: Resolved,
    tasks: Resolved,
    mountable: Sequence[str | Mount],
) -> Resolved:
    """The agent's workspace and the task's in one.

    The task may mount its own attachments, and whatever lies below a prefix in `mountable`: read-only, unless
    that prefix is given as `Mount(url, read_only=False)`.
    """
    for mount in tasks.mounts:
        check_allowed(mount, task, store, mountable)
        check_apart_from_store(mount, task, store)
    return overlay(task, snapshots, agents, tasks)


def overlay(task: str, snapshots: Snapshots, under: Resolved, over: Resolved) -> Resolved:
    """Both workspaces in one. They may share directories and nothing else."""
    mounts = tuple(dict.fromkeys(under.mounts + over.mounts))
    if mounts:
        for resolved in (under, over):
            entries = snapshots.entries(resolved.snapshot)
            _check_room(mounts, {path: entry.kind for path, entry in entries.items()})
    return Resolved(
        snapshot=snapshots.overlay(task, under.snapshot, over.snapshot),
        descriptions=under.descriptions | over.descriptions,
        mounts=mounts,
        notices=under.notices + over.notices,
    )


def fill_in(present: Resolved, manifest: Manifest, task: str, snapshots: Snapshots, store: Store) -> Resolved:
    """Add to a workspace what the manifest has and the workspace lacks. Nothing is replaced."""
    new = resolve(manifest, task, snapshots, store)
    ours, theirs = snapshots.entries(present.snapshot), snapshots.entries(new.snapshot)
    # The files of two repositories at one place cannot be mixed, so the present one is kept whole.
    shared = ours.keys() & theirs.keys()
    repositories = {dirname(path) for path in shared if basename(path) == ".git"}
    kept = {path for path in shared if not ours[path].kind == theirs[path].kind == "dir"}
    kept |= {path for path in theirs if dirname(path) in repositories}
    if outermost := sorted(path for path in kept if kept.isdisjoint(parents(path))):
        names = ", ".join(map(shown, outermost[:5]))
        new = new.model_copy(
            update={
                "snapshot": snapshots.write_files(task, new.snapshot, dict.fromkeys(outermost)),
                "notices": (*new.notices, f"The workspace keeps its own, and not the manifest's: {names}"),
            }
        )
    return overlay(task, snapshots, present, new)


def describe(resolved: Resolved, snapshots: Snapshots) -> str:
    """The tree that the model is shown at the start."""
    tree = outline(snapshots.entries(resolved.snapshot), resolved.descriptions, resolved.mounts)
    return "\n".join([tree, *resolved.notices])


def _store(
    task: str,
    snapshots: Snapshots,
    sources: Mapping[str, Source],
    last: LastAttachment | None,
    meter: "_Meter",
) -> Snapshot:
    def store(unchanged: Mapping[str, TreeEntry]) -> Snapshot:
        meter.done = sum(entry.size for entry in unchanged.values())
        ordered = (sources[at] for at in sorted(sources))
        streams = (each.read(unchanged) if isinstance(each, LocalSource) else each.read() for each in ordered)
        changes = (meter.watch(change) for stream in streams for change in stream if change.path)
        return snapshots.create(task, changes, unchanged)

    if last is None:
        return store({})
    stamps: dict[str, int] = {}
    for source in sources.values():
        if isinstance(source, LocalSource):
            stamps |= last.stamps(source.paths)
    try:
        snapshot = store(last.unchanged(stamps))
    except OutlastError as error:
        if error.kind != CORRUPT_OBJECT:
            raise
        snapshot = store({})  # `gc` has just removed the last attachment's content.
    last.remember(snapshot, stamps)
    return snapshot


def _is_nested(at: str, manifest: Manifest) -> bool:
    above = (manifest.entries.get(parent) for parent in ["", *parents(at)])
    return any(entry and not isinstance(entry, Dir) for entry in above)


def _open_mount(at: str, entry: Mount, task: str, store: Store) -> StoredMount:
    from outlast.manifests.s3 import S3Bucket

    mount = stored_mount(at, entry)
    check_apart_from_store(mount, task, store)
    if not S3Bucket(entry).has_any(split_s3_folder(entry.url)[1]) and entry.read_only:
        raise missing(f"There is nothing at {shown(entry.url)} to mount. Check the address.")
    return mount


def _survey(sources: Mapping[str, Source]) -> tuple[dict[str, str], int]:
    """The kind of every path and the bytes in all. Two sources may share directories and nothing else."""
    settings = Settings.load()
    max_files, max_bytes = settings.max_files, settings.max_workspace_bytes
    kinds: dict[str, str] = {"": "dir"}
    size = 0

    def claim(path: str, kind: str) -> None:
        if path in kinds and not kinds[path] == kind == "dir":
            raise clash(path, f"is a {kinds[path]} in one entry and a {kind} in another")
        kinds[path] = kind

    for at, source in sources.items():
        for parent in parents(at):
            claim(parent, "dir")
        for path, kind, own_size in source.listing():
            claim(path, kind)
            size += own_size
            if len(kinds) - 1 > max_files or size > max_bytes:
                raise invalid(
                    f"With {shown(at)} the workspace has more than {settings.max_files:,} paths "
                    f"(OUTLAST_MAX_FILES) or {settings.max_workspace_bytes:,} bytes "
                    "(OUTLAST_MAX_WORKSPACE_BYTES). Mount it instead."
                )
    return kinds, size


def _check_room(mounts: Sequence[StoredMount], kinds: Mapping[str, str]) -> None:
    for mount in mounts:
        if mount.path in kinds:
            raise clash(mount.path, f"is a mount in one entry and a {kinds[mount.path]} in another")
        for parent in parents(mount.path):
            if kinds.get(parent, "dir") != "dir":
                raise clash(mount.path, f"is a mount below the {kinds[parent]} {shown(parent)}")
        for other in mounts:
            if other is not mount and within(mount.path, other.path):
                raise clash(mount.path, f"lies in the mount {shown(other.path)}")


class _Meter:
    def __init__(self, progress: Progress | None) -> None:
        self.progress = progress
        self.done = 0
        self.total: int | None = None
        self.lock = threading.Lock()
        self.add(0)

    def begin(self, total: int) -> None:
        self.total = total
        self.add(0)

    def add(self, size: int) -> None:
        if self.progress:
            with self.lock:
                self.done += size
                self.progress(self.done, self.total)

    def watch(self, change: Change) -> Change:
        return change._replace(content=self._counted(change.content)) if self.progress else change

    def _counted(self, chunks: Iterable[bytes | str]) -> Iterator[bytes | str]:
        for chunk in chunks:
            self.add(len(chunk))
            yield chunk
