"""Where one directory stands, and where an apply is to take it: from its sync point to a step's files."""

from collections.abc import Iterator, Mapping

from outlast.client.apply.disk import Disk
from outlast.client.apply.ledger import Ledger, SyncPoint
from outlast.client.apply.targets import ApplyTarget
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.records import Incoming
from outlast.storage.snapshots import Snapshot
from outlast.storage.snapshots.merge.files import find_moves
from outlast.storage.snapshots.merge.versions import Version, same


class Course:
    def __init__(
        self,
        ledger: Ledger,
        disk: Disk,
        target: ApplyTarget,
        last: Checkpoint,
        since: Checkpoint | None,
        force: bool,
    ) -> None:
        """`since` is the step to start from, in place of the sync point."""
        self._ledger, self._disk, self.target = ledger, disk, target
        self.point, self.step = ledger.point(target), last.step
        self.base, self.end = self.point.files, last.workspace
        self.brought, self.kept = list(self.point.brought), dict(self.point.kept)
        self.conflicts: dict[str, str] = {}
        self.gone: list[str] = []
        """The files in which the change of an earlier apply is gone."""
        self.again: list[str] = []
        """The files in which an earlier apply's change is gone, and to which this apply brings it again."""

        self._skips_steps = bool(since and since.step)
        if since and self._skips_steps:
            self.base = since.workspace
        else:
            self._add_unread(last)
            self._look_for_gone()
            if since:
                self._start_over()
        if force:
            self._rebase({path: Version.at(ledger.tree(had), path) for path, had in self.kept.items()})
            self.kept = {}
        self.end_tree, self.ignored = ledger.tree(self.end), ledger.snapshots.ignored(self.base)
        paths = [path for path in ledger.work(self.base, self.end) if target.holds(path)]
        self.changes = {
            p: (Version.at(ledger.tree(self.base), p), Version.at(self.end_tree, p)) for p in paths
        }
        """Each path's version at the base and at the end."""

    def all_new_files(self) -> Iterator[tuple[str, Version]]:
        """What the task has written anywhere since the base, ignored or not, except git's own objects."""
        changes = self._ledger.changes(self.base, self.end)
        for path in (*changes.work, *changes.ignored):
            is_object = ".git/" in path and "/objects/" in path
            if not is_object and (version := Version.at(self.end_tree, path)):
                yield path, version

    def advanced(self, files: Mapping[str, Version | None]) -> Snapshot:
        """What the sync point's files will be once the task's `files` have been applied."""
        if not self._skips_steps:
            return self._ledger.written(self.base, files)
        merged, conflicts = self._ledger.replay(self.point.files, self.base, self.end, [*files])
        return self._ledger.written(merged, {each.path: files.get(each.path) for each in conflicts})

    def _add_unread(self, last: Checkpoint) -> None:
        """Add the person's synced changes that a fork or an earlier step lacks, or they would be undone."""
        for sent in unread(self.point, last):
            paths = self._ledger.snapshots.changed_paths(sent.base, sent.files)
            self.end, conflicts = self._ledger.replay(
                self.end, sent.base, sent.files, paths, ("task", "yours")
            )
            self.conflicts |= {conflict.path: conflict.reason for conflict in conflicts}

    def _look_for_gone(self) -> None:
        """Find earlier applies' changes that are no longer on disk.

        A whole apply that is gone, as after `git stash -u`, is brought again. Less is only reported.
        """
        seen: set[str] = set()
        for each in reversed(self.point.brought):
            gone = [p for p, ids in each.without.items() if p not in seen and self._our_id(p) in ids]
            gone = self._not_moved(gone)
            if each.before and not seen and len(gone) == len(each.without):
                self.base = each.before
                self.brought.pop()
                self.again += gone
            else:
                self.gone += gone
                seen.update(each.without)

    def _not_moved(self, paths: list[str]) -> list[str]:
        tree = self._ledger.tree(self.base)
        missing = {p: old for p in paths if not self._ours(p) and (old := Version.at(tree, p))}
        new = (path for path in (self._disk.attachable(self.target) if missing else ()) if not tree.get(path))
        moved = find_moves(missing, {path: ours for path in new if (ours := self._ours(path))})
        return [path for path in paths if path not in moved]

    def _start_over(self) -> None:
        """Make the task's first files the base again, except where an earlier apply must be undone."""
        start, base, end = map(self._ledger.tree, (self._ledger.start, self.base, self.end))
        applied = self._ledger.snapshots.changed_paths(self._ledger.start, self.base)
        forgotten = [
            path
            for path in applied
            if path in self.gone
            or not self._ours(path)
            or same(Version.at(base, path), Version.at(end, path))
        ]
        # A file that is there already needs no merge, and a directory goes or comes with its files.
        self._rebase(
            {
                path: Version.at(start, path)
                for path in forgotten
                if Version.at(start, path) or Version.at(base, path)
            }
        )
        self.again, self.gone, self.brought = self.again + self.gone, [], []

    def _rebase(self, files: Mapping[str, Version | None]) -> None:
        self.base = self._ledger.written(self.base, files)

    def _ours(self, path: str) -> Version | None:
        return self._disk.version(self.target.place(path))

    def _our_id(self, path: str) -> str | None:
        return ours.id if (ours := self._ours(path)) else None


def unread(point: SyncPoint, checkpoint: Checkpoint) -> list[Incoming]:
    """The changes that were sent from the directory, and that the checkpoint does not have."""
    return point.sent[(checkpoint.state.synced or {}).get(point.source, 0) :]
