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
    """`merged` if the user had changed it too."""


class AppliedBranch(BaseModel, frozen=True):
    directory: Path
    name: str
    commit: str
    moved: bool
    """False if the branch had it all already."""


class Applied(BaseModel, frozen=True):
    step: int
    since: int = 0
    """The step up to which the changes had been applied before."""
    files: list[AppliedFile] = []
    branches: list[AppliedBranch] = []
    carried: list[Path] = []
    """Files in which the branch also has work that the user had not committed when the task began."""
    outside: list[str] = []
    """Changed paths of the workspace that belong to none of the directories. `files` has them."""
    ignored: list[str] = []
    """Files that were attached and changed, but that git ignores. `files` has these too."""
    builds_on: list[str] = []
    """The tasks whose workspaces this one began with. Their changes are not among its own."""


class ApplyConflict(OutlastError):
    """The user and the task changed the same thing, so nothing was written."""

    def __init__(self, conflicts: Mapping[Path, str]) -> None:
        names = listed([str(path) for path in conflicts])
        super().__init__("apply_conflict", f"Nothing was changed, because of conflicts in {names}")
        self.conflicts = conflicts
        """The reason for each path."""
