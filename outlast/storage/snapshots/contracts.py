"""What the rest of Outlast sees of a snapshot."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from outlast.storage.snapshots.changes import Kind


class Snapshot(BaseModel, frozen=True):
    """A reference to a workspace's state. `Snapshot()` is the empty one."""

    layer: str = ""
    """The key of the top layer, which names those below it. It changes when the layer is embedded."""
    files: int = 0
    """Everything but directories."""
    directories: int = 0
    bytes: int = 0
    split_chunks: bool = Field(default=False, exclude_if=lambda is_set: not is_set)
    """Whether the last chunk of a large file may be in several pieces."""

    @property
    def id(self) -> str:
        """Snapshots with the same id hold the same files."""
        return self.layer.rpartition("/")[2] or "empty"


class Piece(NamedTuple):
    """A run of bytes in a stored object's content."""

    key: str
    offset: int
    size: int


class TreeEntry(NamedTuple):
    """One path of a snapshot."""

    kind: Kind
    mode: int
    mtime_ns: int
    size: int = 0
    target: str = ""
    link_group: str = ""
    pieces: tuple[Piece, ...] = ()


class Conflict(NamedTuple):
    path: str
    reason: str
    """What each side did, in words for a model or a person."""
    theirs_at: str | None = None
    """Where their version is, if it is a file of its own."""

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}" + (f"; theirs is at {self.theirs_at}" if self.theirs_at else "")


class Merged(NamedTuple):
    snapshot: Snapshot
    changed: tuple[str, ...]
    """The paths that they added, changed or removed, except directories, `.git` and ignored files."""
    conflicts: tuple[Conflict, ...]
    notes: tuple[str, ...]
    """Sentences about things that are not conflicts but should be known, such as where their commits are."""


class FileDiff(BaseModel, frozen=True):
    path: str
    """Bytes that are not UTF-8 are shown as `\\xNN`. The patch has the exact name."""
    change: Literal["added", "removed", "modified"]
    binary: bool = False
    patch: str
    """In the format of `git diff --binary`."""
    truncated: bool = False
    """The content was too large to show, so the patch has only headers and cannot be applied."""

    @property
    def line_counts(self) -> tuple[int, int]:
        """How many lines the patch adds, and how many it removes."""
        # A patch has two sections if a file became a symlink, or the reverse.
        sections = [] if self.binary else self.patch.split("\ndiff --git ")
        hunks = "".join(section.partition("\n@@")[2] for section in sections)
        return hunks.count("\n+"), hunks.count("\n-")
