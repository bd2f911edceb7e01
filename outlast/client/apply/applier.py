"""One use of `apply`: finds the task's changes, and takes them to the directories that they belong in."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from outlast.client import stored
from outlast.client.apply.branch import BranchBuilder, BranchRequest, BranchUpdate
from outlast.client.apply.edits import make_edits
from outlast.client.apply.history import ApplyHistory
from outlast.client.apply.merge import DirectoryMerge, TaskChange
from outlast.client.apply.results import Applied, AppliedBranch, AppliedFile, ApplyConflict
from outlast.client.apply.targets import Target, find_targets, share_out
from outlast.client.changes import Changes, changes_between, file_at, same_file
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.manifests.local import own_directories
from outlast.manifests.paths import join, normalize, parents, shown
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshots


class Applier:
    def __init__(
        self,
        task_store: TaskStore,
        snapshots: Snapshots,
        home: Path,
        directory: Path | None = None,
        source: str | None = None,
        step: int | None = None,
    ) -> None:
        self._task_store, self._snapshots, self._history = task_store, snapshots, ApplyHistory(home)
        self._last = stored.checkpoint_at(task_store, step)
        self._start = task_store.at(0).workspace
        self._changes = changes_between(snapshots, self._start, self._last.workspace)

        at = None if source is None else normalize(source)
        if at and directory and not self._changes.after.is_directory(at):
            raise OutlastError("unknown_file", f"The workspace has no directory {shown(at)}")
        sources = self._history.sources(task_store)
        changed = self._changes.work or self._changes.ignored
        self._targets = find_targets(self._changes.before, changed, sources, directory, at)
        for target in self._targets:
            if not target.root.is_dir():
                raise OutlastError("no_directory", f"There is no directory {shown(target.root)} to apply to")

    def merge(self, since: int | None = None) -> Applied:
        """By default, each directory gets what is new since it was last applied to."""
        history, task_store, step = self._history, self._task_store, self._last.step
        bases = {
            target: history.applied_step(task_store, step, target.at, target.local)
            if since is None
            else since
            for target in self._targets
        }
        news = {base: self._news_since(base) for base in set(bases.values())}
        private = own_directories(task_store.store)
        with _os_errors_explained():
            merges = []
            for target, base in bases.items():
                own = {
                    path: news[base][path] for path in share_out(self._targets, news[base]).get(target, ())
                }
                merges.append(DirectoryMerge(self._changes.after, target, own, private))
            if conflicts := {path: why for merge in merges for path, why in merge.conflicts.items()}:
                raise ApplyConflict(dict(sorted(conflicts.items())))
            edits = sorted((edit for merge in merges for edit in merge.edits), key=lambda edit: edit.path)
            make_edits(edits)
        for target in self._targets:
            history.remember_applied(task_store, step, target.at, target.local)
        return Applied(
            step=step,
            since=max(bases.values()),
            files=[AppliedFile(path=edit.path, change=edit.change) for edit in edits],
            outside=share_out(self._targets, self._changes.work).get(None, []),
        )

    def branch(self, name: str) -> Applied:
        """A branch in each repository that the task changed, submodules included."""
        request = self._task_store.request()
        assert request, "a task with a checkpoint has a request"
        message = f"{preview(request.prompt, 72)}\n\nLeft uncommitted by task {request.task}."
        wanted = BranchRequest(name, self._changes, message, self._last.at)
        repositories = self._changed_repositories()
        shares = share_out(repositories, self._changes.work)
        updates: dict[Target, BranchUpdate] = {}
        with _os_errors_explained(), TemporaryDirectory(prefix="outlast-apply-") as scratch:
            for target in sorted(repositories, key=lambda target: -len(target.at)):
                builder = BranchBuilder(wanted, target, Path(mkdtemp(dir=scratch)))
                inner = {
                    other.at: update.record.commit
                    for other, update in updates.items()
                    if target.holds(other.at)
                }
                if update := builder.build(
                    shares.get(target, []), inner, self._history.branch(request, target.local, name)
                ):
                    updates[target] = update
        if len({update.directory for update in updates.values()}) < len(updates):
            message = "The task changed several folders of one repository. Apply each to a branch of its own"
            raise OutlastError("no_branch", message)
        for target, update in updates.items():
            update.make()
            self._history.remember_branch(request, target.local, name, update.record)
        branches = [
            AppliedBranch(
                directory=update.directory, name=name, commit=update.new, is_new=update.new != update.old
            )
            for update in updates.values()
        ]
        return Applied(step=self._last.step, branches=branches, outside=shares.get(None, []))

    def _news_since(self, step: int) -> dict[str, TaskChange]:
        """A path's base is what the user got of it by that step, which for an ignored one is nothing."""
        start, end = self._changes.before, self._changes.after
        had = changes_between(
            self._snapshots, self._start, stored.checkpoint_at(self._task_store, step).workspace
        )
        bases = {path: file_at(start, path) for path in self._changes.work}
        bases |= {path: file_at(had.after, path) for path in had.work}
        news = {path: TaskChange(base, file_at(end, path)) for path, base in sorted(bases.items())}
        return {path: change for path, change in news.items() if not same_file(end, *change)}

    def _changed_repositories(self) -> list[Target]:
        changes = self._changes
        touched = [*changes.work, *(path for path in changes.ignored if "/.git/" in f"/{path}")]
        found = []
        for target, paths in share_out(self._targets, touched).items():
            if target and (changes.before.get(join(target.at, ".git")) or not target.is_file):
                inner = {parent for path in paths for parent in parents(path) if target.holds(parent)}
                found += [
                    target,
                    *(Target(at, target.place(at)) for at in inner if _is_repository(changes, at)),
                ]
        return found


def _is_repository(changes: Changes, at: str) -> bool:
    return changes.before.is_directory(f"{at}/.git")


@contextmanager
def _os_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f"{shown(error.filename2 or error.filename)}: " if error.filename else ""
        raise OutlastError("apply_failed", f"Nothing was changed. {where}{error.strerror}") from error
