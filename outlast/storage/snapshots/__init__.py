"""Immutable, incremental copies of a workspace. See docs/reference/storage-format.md."""

from outlast.storage.snapshots.changes import Change
from outlast.storage.snapshots.contracts import Conflict, FileDiff, Merged, Snapshot, TreeEntry
from outlast.storage.snapshots.snapshots import Snapshots

__all__ = ["Change", "Conflict", "FileDiff", "Merged", "Snapshot", "Snapshots", "TreeEntry"]
