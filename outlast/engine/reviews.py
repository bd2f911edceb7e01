"""What a person is shown of a change under review. Only the store is read. Blocking."""

import os
from collections.abc import Callable, Sequence

from outlast.agents.protection import ProposedChange, UnreadableChange, is_installed_or_cached
from outlast.core.contracts import Approval, Review
from outlast.core.text import clip
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.snapshots.contracts import FileDiff
from outlast.storage.snapshots.diff import diff_trees, file_at
from outlast.storage.snapshots.git import in_git


def review_at(snapshots: Snapshots, task_store: TaskStore, step: int) -> Review:
    checkpoint = task_store.at(step)
    before, candidate = checkpoint.workspace, checkpoint.candidate
    assert candidate, "An approval names the step that made its candidate"
    return Review(
        step=step,
        before=before.id,
        after=candidate.workspace.id,
        paths=list(candidate.paths),
        diff=diff_of(snapshots, before, candidate.workspace, candidate.paths),
        wrote_outside=candidate.wrote_outside,
    )


def with_whole_review(task_store: TaskStore, approval: Approval, longest: int | None = None) -> Approval:
    """The approval with the paths and the diff that workflow history has only in part."""
    if not (approval.review and approval.truncated):
        return approval
    review = review_at(Snapshots(task_store.store), task_store, approval.review.step)
    shown = review.model_copy(update={"diff": clip(review.diff, longest)}) if longest else review
    return approval.model_copy(update={"review": shown, "truncated": shown != review})


def proposed_change(snapshots: Snapshots, before: Snapshot, after: Snapshot) -> ProposedChange:
    """What a `review` predicate is given.

    Files that git ignores are included, since a later step could stop ignoring them without changing them.
    """
    trees, is_ignored = (snapshots.tree(before), snapshots.tree(after)), _ignored_in(snapshots, before, after)
    paths = [
        path
        for path in snapshots.changed_paths(before, after)
        if any(file_at(tree, path) for tree in trees)
        and not (in_git(path) or (is_installed_or_cached(path) and is_ignored(path)))
    ]

    def diff() -> str:
        ignored = set(filter(is_ignored, paths))
        files = _read(snapshots, before, after, (set(paths) - ignored).__contains__)
        if unread := [file.path for file in files if file.truncated]:
            raise UnreadableChange(f"{unread[0]} is binary, or too large for a diff")
        files += _read(snapshots, before, after, ignored.__contains__)
        return "".join(file.patch for file in files)

    return ProposedChange(paths, diff)


def diff_of(snapshots: Snapshots, before: Snapshot, after: Snapshot, first: Sequence[str]) -> str:
    """A diff of the paths in `first`, even ignored ones, and then of the rest that git would show."""
    wanted, is_ignored = set(first), _ignored_in(snapshots, before, after)

    def is_other(path: str) -> bool:
        return not (printable(path) in wanted or in_git(path) or is_ignored(path))

    files = _read(snapshots, before, after, lambda path: printable(path) in wanted)
    return "".join(file.patch for file in [*files, *_read(snapshots, before, after, is_other)])


def _read(
    snapshots: Snapshots, before: Snapshot, after: Snapshot, only: Callable[[str], bool]
) -> list[FileDiff]:
    trees = snapshots.tree(before), snapshots.tree(after)
    return list(diff_trees(*trees, skip=lambda path: not only(path), for_reading=True))


def _ignored_in(snapshots: Snapshots, *both: Snapshot) -> Callable[[str], bool]:
    rules = [snapshots.ignored(snapshot) for snapshot in both]
    return lambda path: all(ignores(path) for ignores in rules)


def printable(path: str) -> str:
    """The path with any bytes that are not UTF-8 escaped, since a record cannot store them."""
    return os.fsencode(path).decode(errors="backslashreplace")
