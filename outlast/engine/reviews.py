"""What a person is shown of a change under review. It is read from the store alone. Blocking."""

import os
from collections.abc import Sequence

from outlast.core.contracts import Approval, Review
from outlast.core.text import clip
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.snapshots.diff import file_at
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


def changed_files(snapshots: Snapshots, before: Snapshot, after: Snapshot) -> list[str]:
    """The files and symlinks that differ, but for those in a `.git`."""
    trees = snapshots.tree(before), snapshots.tree(after)
    paths = (path for path in snapshots.changed_paths(before, after) if not in_git(path))
    return [path for path in paths if any(file_at(tree, path) for tree in trees)]


def diff_of(snapshots: Snapshots, before: Snapshot, after: Snapshot, first: Sequence[str]) -> str:
    """The paths in `first`, also if git ignores them, and then the other changes that git would show."""
    wanted, ignored = set(first), (snapshots.ignored(before), snapshots.ignored(after))

    def is_left_out(path: str) -> bool:
        return printable(path) in wanted or in_git(path) or all(ignores(path) for ignores in ignored)

    files = snapshots.diff(before, after, lambda path: printable(path) not in wanted) if wanted else []
    return "".join(file.patch for file in [*files, *snapshots.diff(before, after, is_left_out)])


def printable(path: str) -> str:
    """A name that is not UTF-8 cannot be stored in a record as it is."""
    return os.fsencode(path).decode(errors="backslashreplace")
