"""One use of `apply`: finds the task's changes, and takes them to the directories that they belong in."""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from outlast.client import stored
from outlast.client.apply.branch import Branch, BranchTip, refused
from outlast.client.apply.builder import CommitBuilder
from outlast.client.apply.checkouts import REBASE_STATE, PersonsCheckout
from outlast.client.apply.commits import CommitDetails
from outlast.client.apply.course import Course
from outlast.client.apply.disk import Disk
from outlast.client.apply.guarded import GuardedFiles
from outlast.client.apply.hazards import has_new_markers
from outlast.client.apply.history import ApplyHistory
from outlast.client.apply.ledger import Journal, Ledger, MovedBranch, OnBranch
from outlast.client.apply.plan import Plan
from outlast.client.apply.results import Applied, AppliedBranch, AppliedFile, ApplyConflict, Difference
from outlast.client.apply.targets import ApplyTarget, find_targets, owner, require_directory, share_out
from outlast.client.apply.undo import applied_file, explained, make_edits, roll_back_unfinished
from outlast.client.changes import file_at
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.manifests.git.command import GitCommand
from outlast.manifests.local import own_directories
from outlast.manifests.paths import join, normalize, parents, shown
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import FileDiff
from outlast.storage.snapshots.git import in_git
from outlast.storage.snapshots.merge.versions import Version

_NO_CHECKOUT = "It is a separate repository, and there is no checkout of it to take the changes"


class Applier:
    def __init__(
        self,
        task_store: TaskStore,
        home: Path,
        directory: Path | None = None,
        source: str | None = None,
        step: int | None = None,
    ) -> None:
        self._task_store, self._history = task_store, ApplyHistory(home)
        self._last = stored.checkpoint_at(task_store, step)
        self._ledger = Ledger(task_store, self._history)
        self._changes = self._ledger.changes(self._ledger.start, self._last.workspace)

        if directory:
            require_directory(directory)
        at = None if source is None else normalize(source)
        if at and directory and not self._changes.after.is_directory(at):
            raise OutlastError("unknown_file", f"The workspace has no directory {shown(at)}")
        sources = self._history.sources(task_store)
        changed = self._changes.work or self._changes.ignored
        self._targets = find_targets(self._changes.before, changed, sources, directory, at)
        for target in self._targets:
            require_directory(target.root, was_attached=True)

    def merge(self, since: int | None = None, *, markers: bool = False, force: bool = False) -> Applied:
        """Takes each directory from its sync point, or from the step `since`, to the task's files."""
        ledger, last = self._ledger, self._last
        first = None if since is None else stored.checkpoint_at(self._task_store, since)
        if not force:
            self._refuse_if_rebased()
        with _os_errors_explained(), ledger.locked():
            roll_back_unfinished(ledger)
            disk = Disk([target.root for target in self._targets], own_directories(self._task_store.store))
            courses = [Course(ledger, disk, target, last, first, force) for target in self._targets]
            plan = Plan(ledger, disk, courses, force=force)
            if plan.conflicts and not markers:
                raise ApplyConflict({plan.place(path): why for path, why in sorted(plan.conflicts.items())})
            files = [applied_file(edit, disk) for edit in plan.edits]
            changes_rules = any(file.path.name.lower() == ".gitignore" for file in files)
            visible = {target: disk.attachable(target) for target in self._targets if changes_rules}
            make_edits(ledger, disk, plan.edits, plan.points(), last.step)
            exposed = self._note_exposed(disk, visible, files)
            for target in self._targets:
                ledger.follow_move(target)
        kept = {*plan.kept, *(path for course in courses for path in course.kept if not files)}
        return Applied(
            step=last.step,
            since=max(course.point.step for course in courses) if since is None else since,
            files=files,
            conflicts=_differences({plan.place(path): why for path, why in plan.conflicts.items()}),
            withheld=_differences({plan.place(path): why for path, why in plan.withheld.items()}),
            kept=sorted(map(plan.place, kept)),
            overwritten=sorted(map(plan.place, plan.overwritten)),
            gone=sorted(plan.place(path) for course in courses for path in course.gone),
            again=sorted(
                {plan.place(path) for course in courses for path in course.again} & {f.path for f in files}
            ),
            exposed=exposed,
            marked=sorted(map(plan.place, plan.marked)),
            by_products=self._by_products(),
            outside=share_out(self._targets, self._changes.work).get(None, []),
            ignored=self._attached_but_ignored(),
            builds_on=self._builds_on(),
        )

    def unapplied(self) -> list[FileDiff]:
        """The task's side of what `merge` would do."""
        ledger, changes = self._ledger, list[FileDiff]()
        with _os_errors_explained(), ledger.locked():
            disk = Disk([target.root for target in self._targets], own_directories(self._task_store.store))
            for target in self._targets:
                course = Course(ledger, disk, target, self._last, None, force=False)
                others = set(ledger.snapshots.differences(course.base, course.end)) - course.changes.keys()
                changes += ledger.snapshots.diff(course.base, course.end, others.__contains__)
        return changes

    def branch(self, name: str, *, only_head: bool = False) -> Applied:
        """A branch in each repository that the task changed, submodules included."""
        request = self._task_store.request()
        assert request, "A task with a checkpoint has a request"
        subject = preview(request.prompt.strip().partition("\n")[0], 72)
        message = f"{subject}\n\nThe agent left this uncommitted."
        rest, repositories = CommitDetails(message, self._last.at), self._changed_repositories()
        shares = share_out(repositories, self._changes.work)

        guarded = GuardedFiles(self._task_store, self._ledger.snapshots, self._last)
        branches: dict[Path, Branch] = {}
        tips: dict[Path, BranchTip] = {}
        carried, withheld = self._synced_files(), dict[Path, str]()
        with _os_errors_explained(), TemporaryDirectory(prefix="outlast-apply-") as scratch:
            # A submodule comes first, since the repository around it names its new commit.
            for target in sorted(repositories, key=lambda target: (-len(target.at), target.at)):
                if target not in self._targets and not (target.local / ".git").exists():
                    withheld |= {target.local: _NO_CHECKOUT} if target in shares else {}
                    continue
                top = _top_of(target.local)
                branch = branches[top] = Branch(
                    GitCommand(top), name, self._history.branch(request, top, name)
                )
                builder = CommitBuilder(
                    self._changes,
                    guarded,
                    target,
                    branch,
                    request.task,
                    Path(mkdtemp(dir=scratch)),
                    only_head,
                )
                commits = {directory: tip.commit for directory, tip in tips.items()}
                base = commits.get(top) or builder.base()  # Folders of one repository share its branch.
                if tip := builder.build(base, shares.get(target, []), commits, rest):
                    tips[top] = tip
                    carried += builder.carried
                withheld |= builder.withheld

        destinations = {top: branches[top].destination(tip.commit) for top, tip in tips.items()}
        journal = Journal(step=self._last.step)
        with _os_errors_explained(), self._ledger.locked():
            for top, commit in destinations.items():
                branch = branches[top]
                branch.move(commit)
                self._history.remember_branch(request, top, name, tips[top])
                if commit != branch.old:
                    journal.branches.append(
                        MovedBranch(
                            directory=str(top),
                            name=name,
                            task=request.task,
                            old=branch.old,
                            new=commit,
                            left_at=branch.left_at,
                        )
                    )
                    self._ledger.state.last = journal
                    self._ledger.save()
            self._note_branches(destinations)
        return Applied(
            step=self._last.step,
            branches=[
                AppliedBranch(directory=top, name=name, commit=commit, moved=commit != branches[top].old)
                for top, commit in destinations.items()
            ],
            carried=sorted(set(carried)),
            withheld=_differences(withheld),
            marked=[
                its_target.place(path)
                for path in self._changes.work
                if (its_target := owner(self._targets, path))
                and has_new_markers(
                    Version.at(self._changes.before, path), Version.at(self._changes.after, path)
                )
            ],
            by_products=self._by_products(),
            outside=shares.get(None, []),
            builds_on=self._builds_on(),
        )

    def _refuse_if_rebased(self) -> None:
        """Refuse if the task continued the person's rebase: its files have commits not yet picked here."""
        before, after = self._changes.before, self._changes.after
        for target in self._targets:
            states = [join(target.at, f".git/{name}") for name in REBASE_STATE]
            progress = [f"{state}/{name}" for state in states for name in ("msgnum", "next")]
            went_on = any(before.read(path) not in (b"", after.read(path)) for path in progress)
            if went_on and PersonsCheckout(target.root).is_rebasing():
                raise OutlastError(
                    "rebase_under_way",
                    f"A rebase is under way in {shown(target.root)}, and the task went on with it. "
                    "Take its commits with --branch NAME, or its files as they are with --force",
                )

    def _note_branches(self, commits: Mapping[Path, str]) -> None:
        """Note each repository's new commit, so that a later apply can tell whether the files came by it."""
        ledger, last = self._ledger, self._last
        for target in self._targets:
            top = next((top for top in (target.local, *target.local.parents) if top in commits), None)
            # A commit that was merged earlier says nothing of the files now, since applies may have followed.
            if top and not PersonsCheckout(top).descends_from(commits[top]):
                point = ledger.state.points[target.key] = ledger.point(target).model_copy()
                point.on_branch = OnBranch(commit=commits[top], files=last.workspace, step=last.step)
        ledger.save()

    def _note_exposed(
        self, disk: Disk, visible: Mapping[ApplyTarget, Container[str]], files: Iterable[AppliedFile]
    ) -> list[Path]:
        """Note the files that git has stopped ignoring, or the task could get them by editing `.gitignore`.

        `visible` has the paths that would have been attached before `files` were written.
        """
        added, exposed = {file.path for file in files if file.change == "added"}, list[Path]()
        for target, before in visible.items():
            found = {path: Path(at) for path, at in disk.attachable(target).items() if path not in before}
            found = {path: at for path, at in found.items() if at not in added and not at.is_dir()}
            point = self._ledger.state.points[target.key]
            point.exposed = sorted({*point.exposed, *found})
            exposed += found.values()
        if exposed:
            self._ledger.save()
        return sorted(exposed)

    def _synced_files(self) -> list[Path]:
        """The files that have the person's synced changes.

        A branch cannot separate those from the task's own.
        """
        ledger, work, found = self._ledger, set(self._changes.work), list[Path]()
        for target in self._targets:
            point = ledger.point(target)
            for sent in point.sent[: (self._last.state.synced or {}).get(point.source, 0)]:
                found += map(target.place, work.intersection(ledger.changes(sent.base, sent.files).work))
        return found

    def _by_products(self) -> list[str]:
        """The by-products that were left out. Python's caches are never wanted, so they are not listed."""
        return sorted(
            path for path in self._changes.by_products if not path.endswith(("__pycache__", "_cache"))
        )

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
                staying = (at for at in folders if self._changes.after.get(f"{at}/.git"))
                inner = (at for at in staying if self._changes.before.is_directory(f"{at}/.git"))
                found += [target, *(ApplyTarget(at, target.place(at)) for at in inner)]
        return found


def _differences(reasons: Mapping[Path, str]) -> list[Difference]:
    return [Difference(path=path, reason=reason) for path, reason in sorted(reasons.items())]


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
        raise OutlastError("apply_failed", f"Nothing was changed. {explained(error)}") from error
