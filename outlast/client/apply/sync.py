"""Syncing: finds what the person has changed since the sync point, and stores it for the task. Blocking."""

import os
import stat
from pathlib import Path

from outlast.client import stored
from outlast.client.apply.checkouts import Checkouts
from outlast.client.apply.course import unread
from outlast.client.apply.disk import Disk
from outlast.client.apply.history import ApplyHistory
from outlast.client.apply.ledger import Brought, Ledger, SyncPoint
from outlast.client.apply.targets import ApplyTarget, attached_targets, owner, require_directory
from outlast.client.apply.undo import explained, roll_back_unfinished
from outlast.core.errors import OutlastError
from outlast.manifests.local import own_directories
from outlast.manifests.paths import within
from outlast.storage.checkpoints.records import Incoming
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshots, TreeEntry
from outlast.storage.snapshots.git import may_be_in_git
from outlast.storage.snapshots.merge.versions import Version, same


def store_changes(
    task_store: TaskStore, snapshots: Snapshots, home: Path, step: int | None = None
) -> list[Incoming]:
    """All the person's changes that the task lacks, at that step or its last, for a message to carry.

    The sync point moves even if that message is never sent. The next sync then sends these changes again.
    """
    latest, directories = stored.checkpoint_at(task_store, step), _Directories(task_store, home)
    ledger = directories.ledger
    if not directories.targets:
        raise OutlastError(
            "no_directory",
            f"Task {task_store.task} was given no directory from here, so there is none to sync",
        )
    incoming = []
    with ledger.locked():
        roll_back_unfinished(ledger)
        for target in directories.targets:
            require_directory(target.root, was_attached=True)
            point = ledger.point(target)
            try:
                if changes := directories.changes(target, point):
                    point = ledger.state.points[target.key] = _sent(ledger, snapshots, target, point, changes)
            except OSError as error:
                raise OutlastError("bad_file", f"Cannot sync {explained(error)}") from error
            incoming += unread(point, latest)
        ledger.save()
    return incoming


def unsynced(task_store: TaskStore, home: Path) -> list[Path]:
    """The person's files with changes that the task lacks."""
    if not (ApplyHistory(home).sources(task_store) and (latest := task_store.latest())):
        return []
    directories, found = _Directories(task_store, home), set[Path]()
    ledger = directories.ledger
    for target in (target for target in directories.targets if target.root.is_dir()):
        point = ledger.point(target)
        paths = [
            path for sent in unread(point, latest) for path in ledger.changes(sent.base, sent.files).work
        ]
        found.update(map(target.place, [*paths, *directories.changes(target, point)]))
    return sorted(found)


def _sent(
    ledger: Ledger,
    snapshots: Snapshots,
    target: ApplyTarget,
    point: SyncPoint,
    changes: dict[str, Version | None],
) -> SyncPoint:
    """Stores the sync point and the directory's files with the first task, which outlives its forks."""
    last, tree = point.sent[-1].files if point.sent else ledger.start, ledger.tree(point.files)
    applied = ledger.changes(last, point.files)
    base = snapshots.write_versions(
        ledger.root.task, last, {path: Version.at(tree, path) for path in (*applied.work, *applied.ignored)}
    )
    files = snapshots.write_versions(ledger.root.task, base, changes)
    sent = Incoming(base=base, files=files, at=target.at, source=point.source, number=len(point.sent) + 1)
    # An applied change that the person has reverted is not gone: this sync reverts it in the task too.
    ids = {path: new and new.id for path, new in changes.items()}
    brought = [
        Brought(before=None, without={p: old for p, old in each.without.items() if ids.get(p, "") not in old})
        for each in point.brought
    ]
    update = {"files": files, "sent": [*point.sent, sent], "brought": brought, "kept": {}}
    return point.model_copy(update=update)


class _Directories:
    """The directories that were attached to the task, or to the task that it was forked from."""

    def __init__(self, task_store: TaskStore, home: Path) -> None:
        self._history = ApplyHistory(home)
        self.ledger = ledger = Ledger(task_store, self._history)
        request = ledger.root.request()
        assert request, "A task with a checkpoint has a request"
        self._attached = ledger.tree(request.manifest.snapshot)
        self._private = own_directories(task_store.store)
        self.targets = attached_targets(self._attached, self._history.own_sources(request))
        self._others = self._history.other_entries(request)

    def changes(self, target: ApplyTarget, point: SyncPoint) -> dict[str, Version | None]:
        ledger, disk = self.ledger, Disk([target.root], self._private)
        base, start, now = ledger.tree(point.files), ledger.tree(ledger.start), disk.attachable(target)
        had = base.stack.flatten()
        others = [at for at in self._others if target.holds(at)]
        changes, exposed, checkouts = {}, set(point.exposed), Checkouts([target.root])
        for path in now.keys() | had.keys():
            if (path in now and _looks_unchanged(now[path], had.get(path))) or may_be_in_git(path):
                continue
            if owner(self.targets, path) != target:
                continue
            local = Path(now.get(path) or target.place(path))
            old, new = Version.at(base, path), disk.version(local)
            is_attached = self._attached.get(path) and not any(within(path, at) for at in others)
            if new:  # A file that would not be attached, such as a `.env` that the task made, stays private.
                counts = bool(path in now or is_attached)
            else:  # The workspace may have files that never came from this directory.
                counts = bool(is_attached or not same(old, Version.at(start, path)))
            if not counts or same(old, new):
                continue
            if checkout := checkouts.around(local.parent):
                name = checkout.name(local)
                is_private = new and path in exposed and not checkout.is_tracked(name)
                if is_private or (not new and checkout.is_left_off_disk(name)):
                    continue
            changes[path] = new
        return changes


def _looks_unchanged(local: str, entry: TreeEntry | None) -> bool:
    if not entry:
        return False
    found = os.lstat(local)
    if stat.S_ISDIR(found.st_mode):
        return entry.kind == "dir"
    on_disk = found.st_size, found.st_mtime_ns, stat.S_IMODE(found.st_mode)
    return on_disk == (entry.size, entry.mtime_ns, entry.mode)
