"""What `apply` reports."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from outlast.core.errors import OutlastError
from outlast.manifests.paths import listed

FileChange = Literal["added", "removed", "modified", "merged"]


class AppliedFile(BaseModel, frozen=True):
    path: Path
    change: FileChange
    """What happened to the file. It is `merged` if the user had changed the file too."""


class AppliedBranch(BaseModel, frozen=True):
    directory: Path
    name: str
    commit: str | None
    """The commit that the branch is at now. None if an undo removed the branch."""
    moved: bool
    """False if the branch already had all of the task's work."""


class Difference(BaseModel, frozen=True):
    """A file that is not as the task has it."""

    path: Path
    reason: str


class Applied(BaseModel, frozen=True):
    step: int
    since: int = 0
    """The step that the directory was last brought to, or the one that was given."""
    files: list[AppliedFile] = []
    branches: list[AppliedBranch] = []
    conflicts: list[Difference] = []
    """The conflicts that are left for the user to resolve."""
    withheld: list[Difference] = []
    """Changes of the task's that were not applied."""
    kept: list[Path] = []
    """Files with uncommitted or synced work of the user's that the task dropped. That work stays."""
    overwritten: list[Path] = []
    """Files in which the task edited or removed lines that the user had not committed.

    An undo restores them.
    """
    gone: list[Path] = []
    """Files that lack what an earlier apply brought, and that this one did not bring again."""
    again: list[Path] = []
    """Files that lacked what an earlier apply brought, and have it again."""
    exposed: list[Path] = []
    """Files of the user's that git no longer ignores. A sync leaves them out until git tracks them."""
    marked: list[Path] = []
    """Files in which the task itself left conflict markers."""
    by_products: list[str] = []
    """Caches and environments that were left out, although git does not ignore them."""
    carried: list[Path] = []
    """Files in which the branch also has work that the user had not committed when the task began."""
    outside: list[str] = []
    """Changed paths of the workspace that belong to none of the directories.

    `Client.files` can fetch them.
    """
    ignored: list[str] = []
    """Files that were attached and changed, but that git ignores. `Client.files` can fetch them."""
    builds_on: list[str] = []
    """The tasks whose workspaces this one began with. Their changes are not among its own."""


class ApplyConflict(OutlastError):
    """The user and the task changed the same thing, so nothing was written."""

    def __init__(self, conflicts: Mapping[Path, str]) -> None:
        names = listed([str(path) for path in conflicts])
        super().__init__("apply_conflict", f"Nothing was changed, because of conflicts in {names}")
        self.conflicts = conflicts
        """The reason for each path."""
