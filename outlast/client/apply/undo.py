"""Makes an apply's edits so that they can be taken back, and takes them back.

The files before and after are stored first, and the ledger names them as unfinished until all are written. So
an apply that fails, one that is killed and one that the person regrets are all taken back in the same way.
"""

import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from outlast.client import stored
from outlast.client.apply.branch import Branch, refused
from outlast.client.apply.disk import Disk
from outlast.client.apply.edits import Editor, FileEdit
from outlast.client.apply.history import ApplyHistory
from outlast.client.apply.ledger import Journal, Ledger, SyncPoint
from outlast.client.apply.results import Applied, AppliedBranch, AppliedFile, ApplyConflict, Difference
from outlast.client.apply.targets import require_directory
from outlast.core.errors import OutlastError
from outlast.manifests.git.command import GitCommand
from outlast.manifests.paths import listed, shown
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Change, Snapshot, Snapshots
from outlast.storage.snapshots.merge.files import Sides, merge_files
from outlast.storage.snapshots.merge.versions import Version, same
from outlast.storage.stores.directory import DirectoryStore


def undo_last(
    task_store: TaskStore, home: Path, directory: Path | None, *, markers: bool, force: bool
) -> Applied:
    """Takes back the last apply of the task or of one of its forks, finished or not."""
    stored.checkpoint_at(task_store, None)
    history = ApplyHistory(home)
    ledger = Ledger(task_store, history)
    with ledger.locked():
        if not (journal := ledger.state.unfinished or ledger.state.last):
            raise OutlastError("nothing_to_undo", f"There is no apply of task {task_store.task} to undo here")
        places = [Path(name) for name in (*journal.roots, *(moved.directory for moved in journal.branches))]
        if directory and not any(p.is_relative_to(directory) or directory.is_relative_to(p) for p in places):
            raise OutlastError(
                "nothing_to_undo", f"The last apply was to {shown(places[0])}, and only it can be undone"
            )
        if journal is ledger.state.last:
            for place in places:
                require_directory(place)
        if journal.branches:
            return Applied(step=journal.step, branches=_move_back(ledger, history, journal))
        try:
            undo = Undo(ledger, journal)
            files, conflicts = undo.merge(markers=markers, force=force)
            left = [Difference(path=path, reason=why) for path, why in sorted(conflicts.items())]
            return Applied(step=journal.step, files=undo.write(files), conflicts=left)
        except OSError as error:
            raise OutlastError(
                "apply_failed", f"The undo did not finish; try again. {explained(error)}"
            ) from error


def make_edits(
    ledger: Ledger,
    disk: Disk,
    edits: Sequence[FileEdit],
    points: Mapping[str, tuple[SyncPoint, SyncPoint]],
    step: int,
) -> None:
    """Makes all the edits and moves the sync points, or does neither."""
    state = ledger.state
    if edits:
        journal = state.unfinished = _record(ledger, disk, edits, step)
        ledger.save()
        try:
            Editor(disk, journal.name).write(edits)
        except BaseException as error:
            saved = [str(path) for path in roll_back_unfinished(ledger)]
            if not isinstance(error, OSError | OutlastError):
                raise
            left = (
                f" You saved {listed(saved)} meanwhile, which were left as you saved them." if saved else ""
            )
            raise OutlastError(
                "apply_failed", f"The apply was taken back. {explained(error)}{left}"
            ) from error
        journal.points = dict(points)
        state.last, state.unfinished = journal, None
    state.points |= {key: after for key, (_, after) in points.items()}
    ledger.save()


def roll_back_unfinished(ledger: Ledger) -> list[Path]:
    """Takes back an apply that did not finish. Returns its files that were saved since, which it leaves."""
    if not (journal := ledger.state.unfinished):
        return []
    undo = Undo(ledger, journal)
    saved = [
        path
        for path, (after, now, before) in undo.sides.items()
        if not (same(now, after) or same(now, before))
    ]
    undo.write({path: sides.theirs for path, sides in undo.sides.items() if path not in saved})
    return saved


class Undo:
    """Taking an apply back is a merge too: from the files after it, towards those before it."""

    def __init__(self, ledger: Ledger, journal: Journal) -> None:
        self._ledger, self._journal = ledger, journal
        roots = [root for root in map(Path, journal.roots) if root.is_dir()]
        paths = [path for path in map(Path, journal.paths) if any(root in path.parents for root in roots)]
        Editor(Disk(roots), journal.name).clean_up(paths)
        self._disk = Disk(roots)
        before, after = map(_snapshots(ledger, journal).tree, (journal.before, journal.after))
        self.sides = {
            path: Sides(
                Version.at(after, _name(path)), self._disk.version(path), Version.at(before, _name(path))
            )
            for path in paths
        }

    def merge(self, *, markers: bool, force: bool) -> tuple[dict[Path, Version | None], dict[Path, str]]:
        """What to write, so that the person's later changes stay. Also returns the conflicts."""
        if force:
            return {path: sides.theirs for path, sides in self.sides.items()}, {}
        merged = merge_files(
            {_name(path): sides for path, sides in self.sides.items()},
            ("yours", "undone"),
            # Pretend that each directory keeps a file, so that git never takes a directory for renamed.
            base_files=lambda directory: [f"{directory}/.outlast-stays"],
        )
        files = {Path("/", name): version for name, version in merged.files.items()}
        # Git tracks only the executable bit, so use the stored old file, which has its whole mode.
        files |= {p: old for p, (_, _, old) in self.sides.items() if p in files and same(files[p], old)}
        conflicts = {Path("/", conflict.path): conflict.reason for conflict in merged.conflicts}
        if self._journal is self._ledger.state.unfinished and not markers:
            # The apply may never have reached a file that the person has saved since, so that file stays.
            files = {path: new for path, new in files.items() if path not in conflicts and path in self.sides}
            return files, conflicts
        if conflicts and not markers:
            raise ApplyConflict(conflicts)
        return files, conflicts

    def write(self, files: Mapping[Path, Version | None]) -> list[AppliedFile]:
        ledger, journal, disk = self._ledger, self._journal, self._disk
        removed = {path for path, version in files.items() if not version}
        edits = [
            FileEdit(path, version, version.entry.mode if version and version.entry else None)
            for path, version in sorted(files.items())
            if not same(version, disk.version(path))
        ]
        if blocked := {e.path: why for e in edits if e.new and (why := disk.obstacle(e.path, removed))}:
            raise ApplyConflict(blocked)
        done = [applied_file(edit, disk) for edit in edits]
        self._begin()
        directories = {Path(name): mode for name, mode in journal.directories.items()}
        lost = [path for path in sorted(directories) if not disk.is_directory(path)]
        editor = Editor(disk, journal.name)
        editor.write(edits, keep=directories)
        for path in removed:  # A kill may have left directories that were made for a file.
            editor.prune(path, keep=directories)
        for directory in lost:
            if directory.is_dir() and not directory.is_symlink():
                directory.chmod(directories[directory])
        ledger.state.unfinished = None
        ledger.save()
        return done

    def _begin(self) -> None:
        """Mark the apply as unfinished, so that an undo that is killed is completed by the next command."""
        ledger, journal = self._ledger, self._journal
        if ledger.state.last is not journal:
            return
        for key, (before, after) in journal.points.items():
            now = ledger.state.points.get(key, after)
            # Changes of the person's that have gone to the task since then stay in the sync point.
            if now.sent != after.sent:
                paths = ledger.snapshots.changed_paths(after.files, before.files)
                files, _ = ledger.replay(now.files, after.files, before.files, paths)
                before = now.model_copy(update={"files": files})
            ledger.state.points[key] = before
        ledger.state.last, ledger.state.unfinished = None, journal
        ledger.save()


def applied_file(edit: FileEdit, disk: Disk) -> AppliedFile:
    if not edit.new:
        return AppliedFile(path=edit.path, change="removed")
    if not edit.new.entry:
        return AppliedFile(path=edit.path, change="merged")
    return AppliedFile(path=edit.path, change="modified" if disk.version(edit.path) else "added")


def explained(error: OSError | OutlastError) -> str:
    if isinstance(error, OutlastError):
        return str(error)
    where = f"{shown(error.filename2 or error.filename)}: " if error.filename else ""
    return f"{where}{error.strerror}."


def _move_back(ledger: Ledger, history: ApplyHistory, journal: Journal) -> list[AppliedBranch]:
    branches = [Branch(GitCommand(Path(moved.directory)), moved.name, None) for moved in journal.branches]
    for branch, moved in zip(branches, journal.branches, strict=True):
        if branch.old not in (moved.new, moved.old):
            raise refused(f"The branch {shown(moved.name)} has moved since the apply, so it stays")
        branch.require_not_checked_out()
    for branch, moved in zip(branches, journal.branches, strict=True):
        branch.move(moved.old)
        if request := TaskStore(ledger.root.store, moved.task).request():
            history.remember_branch(request, branch.git.directory, moved.name, moved.left_at)
    ledger.state.last = None
    ledger.save()
    return [
        AppliedBranch(directory=Path(moved.directory), name=moved.name, commit=moved.old, moved=True)
        for moved in journal.branches
    ]


def _record(ledger: Ledger, disk: Disk, edits: Sequence[FileEdit], step: int) -> Journal:
    journal = Journal(step=step, roots=[*map(str, disk.roots)], paths=[str(edit.path) for edit in edits])
    snapshots, now = _snapshots(ledger, journal), time.time_ns()

    def old_files() -> Iterator[Change]:
        for edit in edits:
            if (old := disk.version(edit.path)) and (found := disk.stat(edit.path)):
                yield old.change(_name(edit.path), now, stat.S_IMODE(found.st_mode))

    journal.before = snapshots.extend("undo", Snapshot(), old_files())
    journal.after = snapshots.write_versions(
        "undo", Snapshot(), {_name(edit.path): edit.new for edit in edits}
    )
    for directory in {directory for edit in edits for directory in disk.directories_above(edit.path)}:
        if disk.is_directory(directory) and (found := disk.stat(directory)):
            journal.directories[str(directory)] = stat.S_IMODE(found.st_mode)
    return journal


def _snapshots(ledger: Ledger, journal: Journal) -> Snapshots:
    return Snapshots(DirectoryStore(ledger.folder / journal.name))


def _name(path: Path) -> str:
    return str(path).removeprefix("/")
