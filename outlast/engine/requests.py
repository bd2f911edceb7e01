"""A task's request. An id stands for the whole of it. Blocking."""

from collections.abc import Collection

from outlast.core.contracts import TaskInput
from outlast.core.error_kinds import TASK_EXISTS
from outlast.core.errors import OutlastError
from outlast.engine import lineage
from outlast.storage.checkpoints.manifest import Resolved
from outlast.storage.checkpoints.records import Request
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshots

_COPIED = ("prompt", "agent", "git", "limits", "verify", "context", "labels", "attempts")


def request_from(task_store: TaskStore, given: TaskInput, manifest: Resolved, task_queue: str) -> Request:
    return Request(
        task=task_store.task,
        manifest=manifest,
        workspaces=lineage.pin(task_store.store, task_store.task, given.workspaces),
        task_queue=task_queue,
        **{name: getattr(given, name) for name in _COPIED},
    )


def check_same_request(
    snapshots: Snapshots,
    stored: Request,
    again: Request,
    given: TaskInput,
    only: Collection[str] | None = None,
) -> None:
    """Raises `task_exists` if the two differ, or differ in one of the input fields named by `only`."""
    same = {name: getattr(stored, name) == getattr(again, name) for name in _COPIED}
    same["media"] = stored.media == again.media
    same["origin"] = stored.forked_from == again.forked_from
    same["say"] = only is not None or stored.first_message == again.first_message
    same["workspace"] = len(stored.workspaces) == len(given.workspaces) and all(
        asked.task == origin.task and asked.step in (None, origin.step)
        for asked, origin in zip(given.workspaces, stored.workspaces, strict=True)
    )
    same["files"] = _same_files(snapshots, stored.manifest, again.manifest)
    if others := [name for name, is_same in same.items() if not is_same and (only is None or name in only)]:
        raise OutlastError(
            TASK_EXISTS, f"Task {stored.task} exists, with another `{others[0]}`; choose a new id"
        )


def _same_files(snapshots: Snapshots, stored: Resolved, again: Resolved) -> bool:
    """By content. Times differ with every upload, and so do git's own files."""
    if [mount.path for mount in stored.mounts] != [mount.path for mount in again.mounts]:
        return False
    return not snapshots.diff(stored.snapshot, again.snapshot, skip=lambda path: ".git" in path.split("/"))
