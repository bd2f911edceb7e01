"""What a task changed between two steps."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from typing import Annotated
from weakref import WeakValueDictionary

from cachetools import LRUCache
from fastapi import Depends, Query, Request

from outlast.client import stored
from outlast.core.errors import OutlastError
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import FileDiff, Snapshots
from outlast.storage.snapshots.git import may_be_in_git
from outlast.web.bodies import ChangedFiles, FileChange
from outlast.web.context import AtStep, Outlast, TaskId

CACHED_CHARACTERS = 128_000_000

Since = Annotated[int | None, Query(ge=0, description="By default the step before `step`, else 0.")]
Everything = Annotated[bool, Query(alias="all", description="With what `outlast diff` leaves out.")]


class ChangesCache:
    """Caches diffs, since a review asks for its patches one by one and snapshots never change."""

    def __init__(self) -> None:
        self._changes: LRUCache[Hashable, ChangedFiles] = LRUCache(
            CACHED_CHARACTERS, lambda changes: 1000 + sum(len(file.patch) for file in changes.files)
        )
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def get(self, key: Hashable, compute: Callable[[], Awaitable[ChangedFiles]]) -> ChangedFiles:
        # A page sends several requests for one diff at once, and the lock has it computed only once.
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key in self._changes:
                return self._changes[key]
            changes = await compute()
            with suppress(ValueError):  # The diff is larger than the whole cache.
                self._changes[key] = changes
            return changes


async def changes_of(
    request: Request,
    client: Outlast,
    task: TaskId,
    step: AtStep = None,
    since: Since = None,
    everything: Everything = False,
) -> ChangedFiles:
    task_store = TaskStore(client.store, task)
    after = await asyncio.to_thread(stored.checkpoint_at, task_store, step)
    since = max((step or 0) - 1, 0) if since is None else since
    before = await asyncio.to_thread(stored.checkpoint_at, task_store, since)
    if since > after.step:
        message = f"Step {since} comes after step {after.step}; give the earlier one first"
        raise OutlastError("bad_input", message)

    async def compute() -> ChangedFiles:
        diffs = await client.diff(task, since=since, step=after.step, everything=everything)
        ignored = [] if everything else await client.ignored(task, since=since, step=after.step)
        return ChangedFiles(files=[*map(_counted, diffs)], total=len(diffs), left_out=len(ignored))

    cache: ChangesCache = request.app.state.changes
    changes = await cache.get((before.workspace.id, after.workspace.id, everything), compute)
    folders = await asyncio.to_thread(_attached_folders, client.snapshots, task_store, changes)
    return changes.model_copy(update={"since": since, "step": after.step, "folders": folders})


def _attached_folders(snapshots: Snapshots, task_store: TaskStore, changes: ChangedFiles) -> list[str]:
    first = snapshots.tree(task_store.at(0).workspace)
    tops = {file.path.partition("/")[0] for file in changes.files if "/" in file.path}
    return [] if first.get(".git") else sorted(filter(first.is_directory, tops))


RequestedChanges = Annotated[ChangedFiles, Depends(changes_of)]


def whole_patch(changes: ChangedFiles, folder: str | None) -> bytes:
    """A download has no way to warn, so a patch that would lack a file is refused."""

    def folder_of(path: str) -> str:
        return top if (top := path.partition("/")[0]) in changes.folders else "."

    # Git applies no patch that has a path in a `.git`.
    files = [file for file in changes.files if not may_be_in_git(file.path)]
    files = [file for file in files if folder in (None, folder_of(file.path))]
    if too_large := next((file.path for file in files if file.truncated), None):
        message = f"{too_large!r} is too large for a patch; download the changed files instead"
        raise OutlastError("patch_incomplete", message)
    return "".join(file.patch for file in files).encode()


def _counted(diff: FileDiff) -> FileChange:
    added, removed = diff.line_counts
    return FileChange(**dict(diff), added=added, removed=removed)
