"""Builds a task's request, and checks that an id is only ever used for one request. Blocking."""

from collections.abc import Collection

from outlast.core.contracts import TaskInput
from outlast.core.error_kinds import TASK_EXISTS
from outlast.core.errors import OutlastError
from outlast.engine import lineage
from outlast.manifests import File, Manifest
from outlast.manifests.resolve import resolve
from outlast.storage.checkpoints.manifest import Resolved, StoredMount
from outlast.storage.checkpoints.records import Request
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshots
from outlast.storage.snapshots.git import in_git
from outlast.storage.stores.base import Store
from outlast.storage.stores.keys import task_prefix

_COPIED = ("prompt", "agent", "git", "limits", "verify", "context", "labels", "attempts")


def request_from(task_store: TaskStore, given: TaskInput, manifest: Resolved, task_queue: str) -> Request:
    return Request(
        task=task_store.task,
        manifest=manifest,
        workspaces=lineage.pin(task_store.store, task_store.task, given.workspaces),
        task_queue=task_queue,
        **{name: getattr(given, name) for name in _COPIED},
    )


def request_from_input(
    task_store: TaskStore, snapshots: Snapshots, given: TaskInput, task_queue: str
) -> Request:
    """The request of a task that was started straight through Temporal, with its files in the input."""
    files = Manifest({path: File(text) for path, text in given.files.items()})
    manifest = resolve(files, task_store.task, snapshots, task_store.store) if given.files else Resolved()
    return request_from(task_store, given, manifest, task_queue)


def check_same_request(
    snapshots: Snapshots,
    stored: Request,
    again: Request,
    given: TaskInput,
    only: Collection[str] | None = None,
) -> None:
    """Raise `task_exists` if the two requests differ. If `only` is given, compare just those input fields."""
    same = {name: getattr(stored, name) == getattr(again, name) for name in _COPIED}
    same["media"] = stored.media == again.media
    same["model"] = stored.model == again.model
    same["origin"] = stored.forked_from == again.forked_from
    same["say"] = stored.first_message == again.first_message
    same["workspace"] = len(stored.workspaces) == len(given.workspaces) and all(
        asked.task == origin.task and asked.step in (None, origin.step)
        for asked, origin in zip(given.workspaces, stored.workspaces, strict=True)
    )
    same["files"] = _same_files(snapshots, stored.task, stored.manifest, again.manifest)
    if others := [name for name, is_same in same.items() if not is_same and (only is None or name in only)]:
        raise OutlastError(
            TASK_EXISTS, f"Task {stored.task} exists, with another `{others[0]}`; choose a new id"
        )


def _same_files(snapshots: Snapshots, task: str, stored: Resolved, again: Resolved) -> bool:
    """Compare files by content only. Their times differ with every upload, and so do git's own files."""
    first, second = (
        [_mounted(snapshots.store, task, mount) for mount in each.mounts] for each in (stored, again)
    )
    if first != second or stored.descriptions != again.descriptions:
        return False
    return not snapshots.diff(stored.snapshot, again.snapshot, skip=in_git)


def _mounted(store: Store, task: str, mount: StoredMount) -> object:
    """What to compare of a mount.

    Each upload gets a new URL, so an attachment goes by file names and sizes.
    """
    _, attachments, upload = mount.url.partition(f"{task_prefix(task)}attachments/")
    if not attachments:
        return mount
    folder = attachments + upload
    return mount.path, [(found.key.removeprefix(folder), found.size) for found in store.list(folder)]
