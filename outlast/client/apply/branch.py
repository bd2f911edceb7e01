"""Puts a task's work in one repository on a branch: the agent's commits, then what it left uncommitted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from outlast.client.apply.commits import GITLINK, Blob, Commits
from outlast.client.apply.history import BranchRecord
from outlast.client.apply.objects import import_commit, import_lfs_content
from outlast.client.apply.targets import Target
from outlast.client.changes import Changes, file_at
from outlast.core.errors import OutlastError
from outlast.manifests.git.checkout import FOLDER_BASE
from outlast.manifests.git.command import GitCommand
from outlast.manifests.paths import join, listed, shown
from outlast.storage.snapshots.git import repository_of


@dataclass(frozen=True)
class BranchRequest:
    name: str
    changes: Changes
    message: str
    """For the commit of what the agent left uncommitted."""
    at: datetime


class BranchUpdate(NamedTuple):
    directory: Path
    name: str
    old: str | None
    new: str
    record: BranchRecord

    def make(self) -> None:
        if self.new != self.old:
            ref = f"refs/heads/{self.name}"
            GitCommand(self.directory).run("update-ref", "-m", "outlast apply", ref, self.new, self.old or "")


class BranchBuilder:
    """Adds objects to the user's repository, and leaves its refs to `BranchUpdate.make`."""

    def __init__(self, request: BranchRequest, target: Target, scratch: Path) -> None:
        self._request, self._target, self._scratch = request, target, scratch
        self._changes, self._name = request.changes, request.name
        self._ref = f"refs/heads/{self._name}"
        self._start = repository_of(self._changes.before, target.at)
        self._end = repository_of(self._changes.after, target.at)
        self._first = self._start.refs.get("HEAD") if self._start else None
        """The commit that the sandbox began on."""

        top = GitCommand(target.root).ask("rev-parse", "--show-toplevel")
        if not top or target.is_file:
            raise _refused(f"{shown(target.local)} is not a git checkout, so it can have no branch")
        self._git = GitCommand(Path(top))
        if (
            self._name.startswith("-")
            or self._name == "HEAD"
            or self._git.ask("check-ref-format", self._ref) is None
        ):
            raise _refused(f"{shown(self._name)} cannot be the name of a branch")
        self._folder = GitCommand(target.root).text("rev-parse", "--show-prefix").removesuffix("/")
        self._commits = Commits(self._git, scratch)

    def build(
        self, paths: Sequence[str], submodules: Mapping[str, str], last: BranchRecord | None
    ) -> BranchUpdate | None:
        """None if the task changed nothing here. `submodules` has the new commits of inner repositories."""
        base, chosen = self._base(), self._agents_commit()
        tip = self._import(chosen, base) if chosen and chosen != self._first else base
        is_checked_out = self._end is not None and chosen == self._end.refs.get("HEAD")
        committed = self._commits.changes(base, tip) if is_checked_out else {}
        tree = self._final_tree(
            tip,
            paths,
            [path for path, (old, new) in committed.items() if GITLINK not in (old.mode, new.mode)],
        )
        links = {self._in_repository(at): Blob(GITLINK, commit) for at, commit in submodules.items()}
        tree = self._commits.with_blobs(
            tree, {path: link for path, link in links.items() if self._is_submodule(tip, path)}
        )

        # With no new commits of the agent's, a later apply adds to the branch that the earlier one left.
        old = self._git.commit_id(self._ref)
        parent = (
            last.commit
            if old and last and last.agents_tip == (tip or "") and self._descends(old, last.commit)
            else tip
        )
        is_clean = tree == self._commits.tree_of(parent)
        new = (
            parent
            if is_clean
            else self._commits.commit(tree, parent, self._request.message, self._request.at)
        )
        if new is None or new == base:
            return None
        record = BranchRecord(tip or "", new)
        if old and self._descends(old, new):
            return BranchUpdate(self._git.directory, self._name, old, old, record)
        self._require_movable(old, new, last)
        return BranchUpdate(self._git.directory, self._name, old, new, record)

    def _base(self) -> str | None:
        """The commit of the user's repository that the task began from."""
        if self._start is None:
            return self._git.commit_id("HEAD")
        is_folder = self._changes.before.get(f"{self._start.directory}/{FOLDER_BASE}") is not None
        base = (self._start.text(FOLDER_BASE) or None) if is_folder else self._first
        if is_folder != bool(self._folder):
            kind = "a folder of a larger repository" if is_folder else "the top of a checkout"
            raise _refused(f"The task was given {kind}, and {shown(self._target.local)} is not one")
        if base and self._git.commit_id(base) != base:
            raise _refused(
                f"{shown(self._git.directory)} lacks the commit {shown(base)}, where the task began"
            )
        return base

    def _agents_commit(self) -> str | None:
        """The branch of that name if the agent made one, else HEAD, else the one branch that it left."""
        if not (self._start and self._end):
            return None
        had = set(self._start.refs.values())
        refs = self._end.refs.items()
        moved = {ref: commit for ref, commit in refs if ref.startswith("refs/heads/") and commit not in had}
        head = self._end.refs.get("HEAD")
        if self._ref in moved or head != self._first or not moved:
            return moved.get(self._ref, head)
        if len(set(moved.values())) > 1:
            names = listed([ref.removeprefix("refs/heads/") for ref in moved])
            raise _refused(f"The agent made several branches. Give --branch one of their names: {names}")
        return moved.popitem()[1]

    def _import(self, commit: str, base: str | None) -> str | None:
        git_dir = join(self._target.at, ".git")
        import_commit(self._git, self._changes.after, git_dir, commit, base, self._scratch)
        import_lfs_content(self._git, self._changes, git_dir)
        if not self._folder:
            return commit
        first = self._first and self._git.commit_id(self._first)  # It is absent if the agent amended it.
        return self._commits.graft(commit, first, base, self._folder)

    def _final_tree(self, tip: str | None, changed: Sequence[str], committed: Sequence[str]) -> str:
        """The tree of `tip` with the task's files, less what the user had left uncommitted in them."""
        commits, before, after = self._commits, self._changes.before, self._changes.after
        paths = {self._in_repository(path): path for path in changed}
        untouched = {
            name: file_at(before, path) for name, path in paths.items() if name not in set(committed)
        }
        is_sparse = bool(self._end and self._end.text("info/sparse-checkout"))
        for name in committed:
            path = join(self._target.at, name.removeprefix(self._folder).lstrip("/"))
            if after.get(path) or not is_sparse:
                paths[name] = path

        final = commits.with_files(tip, after, {name: file_at(after, path) for name, path in paths.items()})
        users, tasks = (
            commits.changes(tip, commits.with_files(tip, before, untouched)),
            commits.changes(tip, final),
        )
        separated = {
            name: commits.merged(users[name].new, users[name].old, tasks[name].new)
            for name in users.keys() & tasks
        }
        return commits.with_blobs(final, {name: blob for name, blob in separated.items() if blob})

    def _require_movable(self, old: str | None, new: str, last: BranchRecord | None) -> None:
        if old and not self._descends(new, old) and not (last and last.commit == old):
            raise _refused(
                f"The branch {shown(self._name)} has commits that the task lacks. Choose a new name"
            )
        if f"branch {self._ref}" in self._git.text("worktree", "list", "--porcelain").splitlines():
            raise _refused(
                f"The branch {shown(self._name)} is checked out. Switch away, or choose a new name"
            )

    def _in_repository(self, path: str) -> str:
        return str(self._target.place(path).relative_to(self._git.directory))

    def _is_submodule(self, commit: str | None, path: str) -> bool:
        row = self._git.text("--literal-pathspecs", "ls-tree", self._commits.tree_of(commit), "--", path)
        return row.startswith(GITLINK)

    def _descends(self, commit: str, ancestor: str) -> bool:
        return self._git.ask("merge-base", "--is-ancestor", ancestor, commit) is not None


def _refused(message: str) -> OutlastError:
    return OutlastError("no_branch", message)
