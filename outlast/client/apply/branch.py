"""A branch of the user's that `apply` makes or moves."""

from typing import NamedTuple

from outlast.core.errors import OutlastError
from outlast.manifests.git.command import GitCommand
from outlast.manifests.paths import shown


class BranchTip(NamedTuple):
    commit: str
    agents_commit: str | None
    """The agent's own last commit. It lies below `commit` if the agent left uncommitted work."""


class Branch:
    def __init__(self, git: GitCommand, name: str, left_at: BranchTip | None) -> None:
        """`left_at` is where an earlier `apply` of this task left the branch."""
        self.git, self.name, self.ref = git, name, f"refs/heads/{name}"
        if name.startswith("-") or name == "HEAD" or git.ask("check-ref-format", self.ref) is None:
            raise refused(f"{shown(name)} cannot be the name of a branch")
        self.old = git.commit_id(self.ref)
        self.left_at = left_at if left_at and self._contains(self.old, left_at.commit) else None

    def destination(self, commit: str) -> str:
        """Where the branch must be to have the commit. Refuses to drop commits that `apply` did not bring."""
        is_ours = self.left_at is not None and self.left_at.commit == self.old
        if self.old == commit or (self.old and not is_ours and self._contains(self.old, commit)):
            return self.old
        if self.old and not is_ours and not self._contains(commit, self.old):
            raise refused(f"The branch {shown(self.name)} has commits that the task lacks. Choose a new name")
        self.require_not_checked_out()
        return commit

    def require_not_checked_out(self) -> None:
        if f"branch {self.ref}" in self.git.text("worktree", "list", "--porcelain").splitlines():
            raise refused(f"The branch {shown(self.name)} is checked out. Switch away, or choose a new name")

    def move(self, commit: str | None) -> None:
        """Point the branch at `commit`. None deletes the branch."""
        if commit != self.old:
            change = (self.ref, commit) if commit else ("-d", self.ref)
            self.git.run("update-ref", "-m", "outlast apply", *change, self.old or "")

    def _contains(self, commit: str | None, ancestor: str) -> bool:
        return commit is not None and self.git.ask("merge-base", "--is-ancestor", ancestor, commit) == ""


def refused(message: str) -> OutlastError:
    return OutlastError("no_branch", message)
