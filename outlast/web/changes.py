"""What a task changed between two steps."""

import asyncio
from typing import Annotated

from cachetools import LRUCache
from fastapi import Depends, Query, Request

from outlast.client import stored
from outlast.core.errors import OutlastError
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import FileDiff
from outlast.web.bodies import Changes, FileChange
from outlast.web.context import AtStep, Outlast, TaskId

CACHED_CHARACTERS = 128_000_000

Since = Annotated[int | None, Query(ge=0, description="By default the step before `step`, else 0.")]
Everything = Annotated[bool, Query(alias="all", description="With what `outlast diff` leaves out.")]


def new_cache() -> LRUCache[tuple[str, str, bool], Changes]:
    """A review asks for its patches one by one, and a diff of two snapshots never changes."""
    return LRUCache(CACHED_CHARACTERS, lambda changes: 1000 + sum(len(file.patch) for file in changes.files))


async def changes_of(
    request: Request,
    client: Outlast,
    task: TaskId,
    step: AtStep = None,
    since: Since = None,
    everything: Everything = False,
) -> Changes:
    task_store = TaskStore(client.store, task)
    after = await asyncio.to_thread(stored.checkpoint_at, task_store, step)
    since = max((step or 0) - 1, 0) if since is None else since
    before = await asyncio.to_thread(stored.checkpoint_at, task_store, since)

    cache, key = request.app.state.changes, (before.workspace.id, after.workspace.id, everything)
    changes: Changes | None = cache.get(key)
    if changes is None:
        diffs = await client.diff(task, since=since, step=after.step, everything=everything)
        ignored = [] if everything else await client.ignored(task, since=since, step=after.step)
        changes = Changes(files=[*map(_counted, diffs)], total=len(diffs), left_out=len(ignored))
        if cache.getsizeof(changes) <= cache.maxsize:
            cache[key] = changes
    return changes.model_copy(update={"since": since, "step": after.step})


RequestedChanges = Annotated[Changes, Depends(changes_of)]


def whole_patch(changes: Changes) -> bytes:
    """A download has no way to warn, so a patch that would lack a file is refused."""
    if too_large := next((file.path for file in changes.files if file.truncated), None):
        message = f"{too_large!r} is too large for a patch; download the changed files instead"
        raise OutlastError("patch_incomplete", message)
    return "".join(file.patch for file in changes.files).encode()


def _counted(diff: FileDiff) -> FileChange:
    added, removed = diff.line_counts
    return FileChange(**dict(diff), added=added, removed=removed)
