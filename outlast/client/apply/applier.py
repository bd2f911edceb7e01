"""One use of `apply`: finds the task's changes, and takes them to the directories that they belong in."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from outlast.client import stored
from outlast.client.apply.branch import Branch, BranchTip, refused
from outlast.client.apply.builder import CommitBuilder
from outlast.client.apply.commits import Description
from outlast.client.apply.edits import make_edits
from outlast.client.apply.history import ApplyHistory
from outlast.client.apply.merge import DirectoryMerge, TaskChange
from outlast.client.apply.results import Applied, AppliedBranch, AppliedFile, ApplyConflict
from outlast.client.apply.targets import ApplyTarget, find_targets, share_out
from outlast.client.changes import changes_between, file_at, same_file
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.manifests.git.command import GitCommand
from outlast.manifests.local import own_directories
from outlast.manifests.paths import normalize, parents, shown
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshots
from outlast.storage.snapshots.git import in_git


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

        if directory:
            _require_directory(directory)
        at = None if source is None else normalize(source)
        if at and directory and not self._changes.after.is_directory(at):
            raise OutlastError("unknown_file", f"The workspace has no directory {shown(at)}")
        sources = self._history.sources(task_store)
        changed = self._changes.work or self._changes.ignored
        self._targets = find_targets(self._changes.before, changed, sources, directory, at)
        for target in self._targets:
            _require_directory(target.root)

    def merge(self, since: int | None = None) -> Applied:
        """By default, each directory gets what is new since it was last applied to."""
        task_store, step = self._task_store, self._last.step
        had = {target: self._history.applied_step(task_store, step, target) for target in self._targets}
        bases = had if since is None else dict.fromkeys(had, since)
        with _os_errors_explained():
            merges = [self._plan(target, base) for target, base in bases.items()]
            if conflicts := {path: why for merge in merges for path, why in merge.conflicts.items()}:
                raise ApplyConflict(dict(sorted(conflicts.items())))
            edits = sorted((edit for merge in merges for edit in merge.edits), key=lambda edit: edit.path)
            make_edits(edits)
        for target in self._targets:
            self._history.remember_applied(task_store, step, target)
        return Applied(
            step=step,
            since=max(bases.values()),
            files=[AppliedFile(path=edit.path, change=edit.change) for edit in edits],
            outside=share_out(self._targets, self._changes.work).get(None, []),
            ignored=self._attached_but_ignored(),
            builds_on=self._builds_on(),
        )

    def branch(self, name: str) -> Applied:
        """A branch in each repository that the task changed, submodules included."""
        request = self._task_store.request()
        assert request, "A task with a checkpoint has a request"
        message = f"{preview(request.prompt, 72)}\n\nLeft uncommitted by task {request.task}."
        rest, repositories = Description(message, self._last.at), self._changed_repositories()
        shares = share_out(repositories, self._changes.work)

        branches: dict[Path, Branch] = {}
        tips: dict[Path, BranchTip] = {}
        carried: list[Path] = []
        with _os_errors_explained(), TemporaryDirectory(prefix="outlast-apply-") as scratch:
            # A submodule comes first, since the repository around it names its new commit.
            for target in sorted(repositories, key=lambda target: (-len(target.at), target.at)):
                top = _top_of(target.local)
                branch = branches[top] = Branch(
                    GitCommand(top), name, self._history.branch(request, top, name)
                )
                builder = CommitBuilder(self._changes, target, branch, Path(mkdtemp(dir=scratch)))
                commits = {directory: tip.commit for directory, tip in tips.items()}
                base = commits.get(top) or builder.base()  # Folders of one repository share its branch.
                if tip := builder.build(base, shares.get(target, []), commits, rest):
                    tips[top] = tip
                    carried += builder.carried

        destinations = {top: branches[top].destination(tip.commit) for top, tip in tips.items()}
        made = []
        for top, commit in destinations.items():
            branches[top].move(commit)
            self._history.remember_branch(request, top, name, tips[top])
            made.append(
                AppliedBranch(directory=top, name=name, commit=commit, moved=commit != branches[top].old)
            )
        return Applied(
            step=self._last.step,
            branches=made,
            carried=carried,
            outside=shares.get(None, []),
            builds_on=self._builds_on(),
        )

    def _plan(self, target: ApplyTarget, since: int) -> DirectoryMerge:
        """A path's base is what the user had got of it by that step, which for an ignored one is nothing."""
        start, end = self._changes.before, self._changes.after
        then = stored.checkpoint_at(self._task_store, since).workspace
        had = changes_between(self._snapshots, self._start, then)
        bases = {path: file_at(start, path) for path in self._changes.work}
        bases |= {path: file_at(had.after, path) for path in had.work}
        own = share_out(self._targets, sorted(bases)).get(target, [])
        changes = {path: TaskChange(bases[path], file_at(end, path)) for path in own}
        new = {path: change for path, change in changes.items() if not same_file(end, *change)}
        return DirectoryMerge(start, end, target, new, own_directories(self._task_store.store))

    def _builds_on(self) -> list[str]:
        request = TaskStore(self._task_store.store, self._task_store.at(0).task).request()
        return [origin.task for origin in request.workspaces] if request else []

    def _attached_but_ignored(self) -> list[str]:
        paths = (path for path in self._changes.ignored if not in_git(path) and "__pycache__" not in path)
        return [path for path in paths if file_at(self._changes.before, path)]

    def _changed_repositories(self) -> list[ApplyTarget]:
        """The directories with changes, and the repositories in them that have changes of their own."""
        touched = [*self._changes.work, *filter(in_git, self._changes.ignored)]
        found = []
        for target, paths in share_out(self._targets, touched).items():
            if target and not target.is_file:
                folders = {parent for path in paths for parent in parents(path) if target.holds(parent)}
                inner = (at for at in folders if self._changes.before.is_directory(f"{at}/.git"))
                found += [target, *(ApplyTarget(at, target.place(at)) for at in inner)]
        return found


def _require_directory(path: Path) -> None:
    if not path.is_dir():
        raise OutlastError("no_directory", f"There is no directory {shown(path)} to apply to")


def _top_of(directory: Path) -> Path:
    try:
        return Path(GitCommand(directory).text("rev-parse", "--show-toplevel"))
    except OutlastError as error:
        raise refused(
            f"{shown(directory)} is not a git checkout, so it can have no branch ({error})"
        ) from None


@contextmanager
def _os_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f"{shown(error.filename2 or error.filename)}: " if error.filename else ""
        raise OutlastError("apply_failed", f"Nothing was changed. {where}{error.strerror}") from error
