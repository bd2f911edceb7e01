"""What a task changed in its workspace, and which of that is work and which a by-product. Blocking."""

import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from outlast.core.errors import OutlastError
from outlast.manifests.paths import shown, within
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.snapshots import Snapshot, Snapshots, TreeEntry
from outlast.storage.snapshots.diff import file_at as file_at
from outlast.storage.snapshots.git import may_be_in_git
from outlast.storage.snapshots.ignore import Ignored
from outlast.storage.snapshots.tree import Tree


@dataclass(frozen=True)
class Changes:
    """The files and symlinks that differ as git sees them, sorted."""

    before: Tree
    after: Tree
    work: list[str]
    ignored: list[str]
    """What git ignores, untracked by-products, and all that is in a `.git`."""
    by_products: set[str]
    """The caches and virtual environments that account for the paths in `ignored` that git would show."""


def changes_between(snapshots: Snapshots, before: Snapshot, after: Snapshot) -> Changes:
    changes = Changes(snapshots.tree(before), snapshots.tree(after), [], [], set())
    ignored_before, ignored_after = snapshots.ignored(before), snapshots.ignored(after)
    for path in snapshots.changed_paths(before, after):
        old, new = file_at(changes.before, path), file_at(changes.after, path)
        if same_file(changes.after, old, new):
            continue
        is_work = not may_be_in_git(path) and (
            (old and not ignored_before(path)) or (new and not ignored_after(path))
        )
        (changes.work if is_work else changes.ignored).append(path)
        if not is_work and (found := (ignored_after if new else ignored_before).by_product(path)):
            changes.by_products.add(found)
    return changes


def has_work(snapshots: Snapshots, before: Snapshot, after: Snapshot) -> bool:
    """Whether a diff of the two shows anything."""
    return before.id != after.id and bool(changes_between(snapshots, before, after).work)


def is_executable(entry: TreeEntry) -> bool:
    return entry.kind == "file" and bool(entry.mode & stat.S_IXUSR)


def same_file(tree: Tree, one: TreeEntry | None, other: TreeEntry | None) -> bool:
    if one is None or other is None:
        return one is other
    return is_executable(one) == is_executable(other) and tree.same_content(one, other)


def steps_that_changed(
    snapshots: Snapshots, checkpoints: Iterable[Checkpoint], paths: Sequence[str]
) -> set[int]:
    """The steps after the first that changed a file at or below one of the paths.

    A file that a diff leaves out, such as an ignored one, counts only if the given path is itself ignored.
    """
    steps, absent = set[int](), set(paths)
    before: Snapshot | None = None
    for checkpoint in checkpoints:
        after = checkpoint.workspace
        if before and before.id == after.id:
            continue
        absent -= {path for path in absent if not path or snapshots.entry(after, path)}
        if before and _touches(changes_between(snapshots, before, after), paths):
            steps.add(checkpoint.step)
        before = after
    if absent:
        message = f"No step has {shown(min(absent))}; paths start at /workspace, as in `outlast diff`"
        raise OutlastError("unknown_file", message)
    return steps


def _touches(changes: Changes, paths: Sequence[str]) -> bool:
    trees = [(Ignored(tree), tree) for tree in (changes.before, changes.after)]
    for path in paths:
        is_ignored = path and any(ignored(path, tree.is_directory(path)) for ignored, tree in trees)
        if any(within(changed, path) for changed in changes.work + (changes.ignored if is_ignored else [])):
            return True
    return False
