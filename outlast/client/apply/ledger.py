"""What a task and its forks have in common with this machine's directories, and how to undo the last apply.

The ledger is kept in `OUTLAST_HOME`, since `apply` only reads the store.
"""

import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, Field

from outlast.client.apply.branch import BranchTip
from outlast.client.apply.checkouts import Checkouts
from outlast.client.apply.disk import Disk
from outlast.client.apply.history import ApplyHistory, store_mark
from outlast.client.apply.targets import ApplyTarget
from outlast.client.changes import Changes, changes_between
from outlast.storage.checkpoints.records import Incoming
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Conflict, Snapshot, Snapshots
from outlast.storage.snapshots.git import may_be_in_git
from outlast.storage.snapshots.merge.files import Sides, merge_files
from outlast.storage.snapshots.merge.versions import Version, same
from outlast.storage.stores.base import Store
from outlast.storage.stores.directory import DirectoryStore

LABELS = "yours", "task"


class Brought(BaseModel):
    """The files that one apply wrote."""

    before: Snapshot | None
    """The sync point's files before this apply.

    None after a later sync, since the point cannot go back then.
    """
    without: dict[str, list[str | None]]
    """For each path, the ids of the versions that lack this apply's change: the replaced one, and git's."""


class OnBranch(BaseModel):
    """A step that was put on a branch. The directory gets it when the person merges or checks that out."""

    commit: str
    files: Snapshot
    step: int


class SyncPoint(BaseModel):
    files: Snapshot
    """The files that a directory and the task last had in common."""
    step: int = 0
    """The step that was last applied."""
    source: str = Field(default_factory=lambda: secrets.token_hex(6))
    """A random name for the directory. It is the `source` of the changes in `sent`."""
    sent: list[Incoming] = []
    """The person's changes that went to the task or to one of its forks."""
    brought: list[Brought] = []
    kept: dict[str, Snapshot] = {}
    """The paths where `apply` kept work that the task had dropped, each with the sync point that had it."""
    exposed: list[str] = []
    """The person's files that git ignored until an apply brought the task's `.gitignore`."""
    on_branch: OnBranch | None = None
    """The last apply, if it made a branch."""


class MovedBranch(BaseModel):
    directory: str
    name: str
    task: str
    old: str | None
    new: str
    left_at: BranchTip | None


class Journal(BaseModel):
    """One apply, as it is needed to take it back."""

    name: str = Field(default_factory=lambda: f".outlast-{secrets.token_hex(6)}")
    """The name of this apply's store in the ledger's folder, and of its scratch folders."""
    step: int
    roots: list[str] = []
    paths: list[str] = []
    before: Snapshot = Snapshot()
    after: Snapshot = Snapshot()
    """`before` and `after` hold the files at `paths`, as they were before and after the apply."""
    directories: dict[str, int] = {}
    """The modes of the directories above `paths` that existed before the apply."""
    points: dict[str, tuple[SyncPoint, SyncPoint]] = {}
    """Each directory's sync point, before and after the apply."""
    branches: list[MovedBranch] = []


class _State(BaseModel):
    points: dict[str, SyncPoint] = {}
    last: Journal | None = None
    unfinished: Journal | None = None


class _StoreAbove(DirectoryStore):
    """Keeps what is written on this machine, and reads all else from the store below it."""

    def __init__(self, directory: Path, below: Store) -> None:
        super().__init__(directory)
        self._below = below

    def get(self, key: str) -> bytes | None:
        found = super().get(key)
        return self._below.get(key) if found is None else found


class Ledger:
    def __init__(self, task_store: TaskStore, history: ApplyHistory) -> None:
        self.root = task_store
        """The task that all the forks come from. `gc` keeps it for as long as any of them."""
        while (request := self.root.request()) and request.forked_from:
            self.root = TaskStore(task_store.store, request.forked_from.task)
        self.start = self.root.at(0).workspace
        self.folder, self._history = history.folder(self.root), history
        self.snapshots = Snapshots(
            _StoreAbove(self.folder / "points", task_store.store), max_files=2**62, max_bytes=2**62
        )
        self.tree = cache(self.snapshots.tree)
        self.changes = cache(self._changes)
        self.state = self._read()

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.folder / store_mark(self.root.store)).touch()
        with FileLock(self.folder / "lock"):
            self.state = self._read()
            yield

    def save(self) -> None:
        with (draft := self.folder / "state.new").open("w") as file:
            json.dump(self.state.model_dump(), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.folder / "state")
        needed = {journal.name for journal in (self.state.last, self.state.unfinished) if journal}
        for stale in self.folder.glob(".outlast-*"):
            if stale.name not in needed:
                shutil.rmtree(stale)

    def point(self, target: ApplyTarget) -> SyncPoint:
        own = self.state.points.get(target.key)
        point = own or self._point_of_original(target) or self._point_of_last_release(target)
        return self._with_branch(target, point, point.on_branch) if point.on_branch else point

    def follow_move(self, target: ApplyTarget) -> None:
        """If the directory that was attached has gone, the target takes its place."""
        request, points = self.root.request(), self.state.points
        attached = self._history.own_sources(request).get(target.at) if request else None
        if not (request and attached) or os.path.lexists(attached):
            return
        # Syncs are numbered in order, so a copy that has missed a sync cannot take the original's place.
        old = target._replace(local=attached).key
        if old not in points or points[old].sent == points[target.key].sent:
            self._history.move_source(request, target)
            points.pop(old, None)
            self.save()

    def work(self, before: Snapshot, after: Snapshot) -> list[str]:
        """The changed paths that `apply` brings.

        A path that was applied before counts even if it is now ignored.
        """
        changes = self.changes(before, after)
        shared = set(self.snapshots.changed_paths(self.start, before)) if changes.ignored else set()
        start, ignored = self.tree(self.start), self.snapshots.ignored(self.start)
        again = (
            path
            for path in shared.intersection(changes.ignored)
            if not (may_be_in_git(path) or (start.get(path) and ignored(path)))
        )
        return sorted([*changes.work, *again])

    def written(self, base: Snapshot, files: Mapping[str, Version | None]) -> Snapshot:
        return self.snapshots.write_versions(self.root.task, base, files)

    def replay(
        self,
        onto: Snapshot,
        before: Snapshot,
        after: Snapshot,
        paths: list[str],
        labels: tuple[str, str] = LABELS,
    ) -> tuple[Snapshot, list[Conflict]]:
        """`onto` with the changes to these paths that lead from `before` to `after`."""
        base, ours, theirs = map(self.tree, (before, onto, after))
        changes = {path: Sides(*(Version.at(tree, path) for tree in (base, ours, theirs))) for path in paths}
        for path in self.changes(before, onto).work:
            changes.setdefault(path, Sides(old := Version.at(base, path), Version.at(ours, path), old))
        merged = merge_files(
            changes, labels, ours=lambda path: Version.at(ours, path), base_files=self.files_of(before)
        )
        return self.written(onto, merged.files), merged.conflicts

    def files_of(self, snapshot: Snapshot) -> Callable[[str], Iterator[str]]:
        """A function that lists the snapshot's files below a directory, except ignored ones."""
        tree, ignored = self.tree(snapshot), self.snapshots.ignored(snapshot)
        return lambda directory: (
            path for path in tree.stack.inside(directory) if Version.at(tree, path) and not ignored(path)
        )

    def _changes(self, before: Snapshot, after: Snapshot) -> Changes:
        return changes_between(self.snapshots, before, after)

    def _read(self) -> _State:
        file = self.folder / "state"
        return _State.model_validate(json.loads(file.read_bytes())) if file.exists() else _State()

    def _with_branch(self, target: ApplyTarget, point: SyncPoint, branch: OnBranch) -> SyncPoint:
        """The sync point, with those of the branch's files that have reached the directory through git."""
        disk, checkout = Disk([target.root]), Checkouts([target.root]).around(target.root)
        merged = checkout.at(branch.commit) if checkout and checkout.descends_from(branch.commit) else None
        before, after = self.tree(point.files), self.tree(branch.files)
        arrived, without = {}, {}
        for path in filter(target.holds, self.work(point.files, branch.files)):
            local, old, new = target.place(path), Version.at(before, path), Version.at(after, path)
            if same(new, disk.version(local)) or (merged and merged.has(merged.name(local), new)):
                arrived[path], without[path] = new, [old.id if old else None]
        if not arrived:
            return point
        brought = [*point.brought, Brought(before=point.files, without=without)]
        update = {"files": self.written(point.files, arrived), "step": branch.step, "brought": brought}
        return point.model_copy(update={**update, "on_branch": None})

    def _point_of_original(self, target: ApplyTarget) -> SyncPoint | None:
        """A directory that was moved, copied or cloned goes on from where its original stands."""
        disk = Disk([target.root])
        for key, point in reversed(self.state.points.items()):
            at, _, original = key.partition("\0")
            if at != target.at:
                continue
            tree = self.tree(point.files)
            paths = [path for path in self.changes(self.start, point.files).work if target.holds(path)]
            alike = sum(same(Version.at(tree, path), disk.version(target.place(path))) for path in paths)
            if 0 < alike == len(paths) or (not os.path.lexists(original) and (alike or not point.sent)):
                return point
        return None

    def _point_of_last_release(self, target: ApplyTarget) -> SyncPoint:
        """Release 0.2.0 noted the last step that it had applied of each task, and never took one back."""
        point = SyncPoint(files=self.start)
        for task_store, first, last in self._history.applied_steps(self.root, target):
            before, after = task_store.at(first).workspace, task_store.at(last).workspace
            paths = [path for path in self.changes(before, after).work if target.holds(path)]
            olds = {path: Version.at(self.tree(self.start), path) for path in paths}
            without = {path: [old.id if old else None] for path, old in olds.items()}
            point.brought.append(Brought(before=point.files, without=without))
            point.step = last
            point.files, _ = self.replay(point.files, before, after, paths)
        return point
