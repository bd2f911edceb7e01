"""Removing ended tasks, and then the shared objects that only they claimed."""

import asyncio
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from pydantic import BaseModel
from temporalio.client import Client as Temporal
from temporalio.service import RPCError

from outlast.client.apply import ApplyHistory
from outlast.client.maintenance.folders import ATTACHMENTS, STEPS, THREADS, keys_below, task_prefixes
from outlast.client.reader import TaskReader
from outlast.core.error_kinds import COLLECTED, CORRUPT_OBJECT
from outlast.core.errors import OutlastError
from outlast.sandboxes.providers.host.kept_trees import KeptTrees
from outlast.storage.checkpoints.child_ids import is_unmerged
from outlast.storage.checkpoints.codec import decode
from outlast.storage.checkpoints.environments import ENVIRONMENTS, Builds
from outlast.storage.checkpoints.records import End, Request, now
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Use, Uses
from outlast.storage.snapshots.collect import collect
from outlast.storage.stores import ROOT_KEY, identify
from outlast.storage.stores.base import Store, StoredObject
from outlast.storage.stores.keys import task_prefix
from outlast.temporal import rpc

logger = logging.getLogger(__name__)

ABANDONED_AFTER = timedelta(days=7)
"""An upload or a fork that has had no request and no write for this long is not in progress."""
UNCONFIRMED_AFTER = timedelta(days=1)
"""An end that Temporal cannot confirm must be this old, since a late message can reopen a recent one."""
SILENT_BUILD = timedelta(hours=1)
"""A build whose record is this old is dead, since a running build rewrites it every few seconds."""


class GcReport(BaseModel):
    """What was removed, or in a dry run would be."""

    tasks: list[str]
    objects: int
    bytes: int
    environments: int = 0
    environments_kept: int = 0


@dataclass
class Folder:
    prefix: str
    uses: dict[int, Use]
    task: str = ""
    """The task's id. It is empty for an upload that has no request."""
    sealed: bool = False
    end: End | None = None
    written_at: datetime | None = None
    """For an upload, when its newest object was written."""
    dependants: set[str] = field(default_factory=set)
    """The folders of the tasks that read this one's files. They must go first."""
    kept_with: str | None = None
    """The folder of a parent that may yet start or merge this child. The child stays as long as it does."""
    never_began: bool = False
    """Whether it is a child that its parent asked for and that never took a step, such as a tenth attempt."""


@dataclass
class Environments:
    """Which builds of environments `gc` removes."""

    kept: int = 0
    unused: int = 0
    records: list[str] = field(default_factory=list)
    """The keys to delete: those of unused environments, and of builds that failed or were replaced."""
    is_due: dict[str, bool] = field(default_factory=dict)
    """Whether each build is to be removed, by the prefix of its folder."""


async def gc(client: TaskReader, older_than: timedelta, dry_run: bool) -> GcReport:
    """Remove the tasks that ended more than `older_than` ago and that no remaining task needs.

    Environments that no task has taken for that long are removed too.
    """
    if older_than < timedelta(0):
        raise OutlastError("bad_input", "The age of the tasks to remove cannot be negative")
    store, server, slots = client.store, await client.temporal(), asyncio.Semaphore(THREADS)
    if await asyncio.to_thread(store.exists, ROOT_KEY):
        await asyncio.to_thread(identify, store)  # A newer format may hold references that we cannot see.

    environments = await asyncio.to_thread(judge_environments, store, older_than)

    async def judge(prefix: str) -> Folder | None:
        async with slots:
            try:
                folder = await asyncio.to_thread(read_folder, store, prefix)
            except OutlastError as error:
                if error.kind not in (COLLECTED, CORRUPT_OBJECT):
                    raise
                logger.warning("Left %s alone: %s", prefix, error)
                return None
            if prefix in environments.is_due:
                return folder if environments.is_due[prefix] else None
            if not folder.sealed and not await is_due(server, folder, older_than):
                return None
            folder.dependants = await asyncio.to_thread(dependants, store, folder.uses.values())
            return folder

    prefixes = await asyncio.to_thread(task_prefixes, store)
    due = [folder for folder in await asyncio.gather(*map(judge, prefixes)) if folder]
    if environments.records and not dry_run:
        await asyncio.to_thread(store.delete, environments.records)
    report = await asyncio.to_thread(remove, store, due, dry_run)
    report.environments, report.environments_kept = environments.unused, environments.kept
    if not dry_run:
        home = client.settings.home
        await asyncio.to_thread(KeptTrees(home, client.settings.max_kept_bytes).forget, set(report.tasks))
        await asyncio.to_thread(ApplyHistory(home).forget, store, report.tasks)
    return report


def judge_environments(store: Store, older_than: timedelta) -> Environments:
    found = Environments()
    for key in store.folders(ENVIRONMENTS):
        builds = Builds(store, key)
        for place, build in enumerate(builds.all()):
            is_current = place == 0 and build.state == "built"
            age = SILENT_BUILD if build.state == "building" else older_than if is_current else timedelta.min
            found.is_due[task_prefix(build.folder)] = is_old = now() - build.at >= age
            if is_old:
                found.records.append(builds.key_of(build))
            found.kept += is_current and not is_old
            found.unused += is_current and is_old
    return found


def read_folder(store: Store, prefix: str) -> Folder:
    # Read the uses first, so that any use that comes later makes the seal fail.
    uses = Uses(store, prefix)
    folder = Folder(prefix, uses.all())
    seal = next((use for use in folder.uses.values() if use.kind == "seal"), None) or uses.tombstone()
    if seal:
        folder.task, folder.sealed = seal.of, True
    elif data := store.get(prefix + "request"):
        request = decode(Request, prefix + "request", data)
        task_store = TaskStore(store, request.task)
        latest = task_store.latest()
        folder.task, folder.end = task_store.task, task_store.end(latest.step if latest else None)
        parent = TaskStore(store, request.parent).latest() if request.parent else None
        was_resumed = any(use.kind == "start" for use in folder.uses.values())
        folder.never_began = bool(parent) and not (latest or folder.end or was_resumed)
        if parent and (folder.never_began or is_unmerged(parent, request.task)):
            folder.kept_with = task_prefix(parent.task)
    elif not any(store.list(prefix + STEPS, limit=1)):  # A folder with steps is a damaged task.
        folder.written_at = max((found.modified for found in store.list(prefix)), default=None)
    return folder


async def is_due(server: Temporal, folder: Folder, older_than: timedelta | None) -> bool:
    """Whether the task ended that long ago. With None, a person has named it, and any end will do."""
    if not folder.task:
        age = max(older_than or ABANDONED_AFTER, ABANDONED_AFTER)
        return bool(folder.written_at and now() - folder.written_at > age)
    description = await rpc.describe(server, folder.task)
    if rpc.is_open(description):
        return False
    if folder.never_began:
        return True  # Such a child has no age of its own. `kept_with` keeps it until its parent is due.

    starts = [use for use in folder.uses.values() if use.kind in ("start", "run")]
    runs = [use.of for use in starts if use.kind == "run"]
    # The same id in this namespace proves nothing: the task may be running in another.
    if description and description.close_time and runs and await _knows(server, folder.task, runs[-1]):
        ended_at, confirmed = description.close_time, True
    elif folder.end:
        ended_at, confirmed = folder.end.at, False
    elif older_than is None and description and description.close_time and not runs:
        ended_at, confirmed = description.close_time, False  # It ended before any worker saw it.
    else:
        return False
    if starts and starts[-1].at > ended_at and not (confirmed and starts[-1].kind == "run"):
        return False  # It is being resumed.
    if older_than is None:
        return True
    return now() - ended_at >= (older_than if confirmed else max(older_than, UNCONFIRMED_AFTER))


async def _knows(server: Temporal, task: str, run: str) -> bool:
    with rpc.explained(server):
        try:
            await server.get_workflow_handle(task, run_id=run).describe(rpc_timeout=rpc.RPC_TIMEOUT)
        except RPCError as error:
            if rpc.is_gone(error):
                return False
            raise
    return True


def dependants(store: Store, uses: Iterable[Use]) -> set[str]:
    """The folders that still need a task.

    A fork or a child always does; a copy, until its first checkpoint.
    """
    found = set()
    for use in uses:
        if use.kind in ("fork", "copy"):
            other = TaskStore(store, use.of)
            is_abandoned = now() - use.at > ABANDONED_AFTER and not any(store.list(other.prefix, limit=1))
            has_copied = use.kind == "copy" and other.highest("steps") is not None
            if not (is_abandoned or has_copied or other.uses.tombstone()):
                found.add(other.prefix)
    return found


def _unneeded(folders: dict[str, Folder]) -> dict[str, Folder]:
    """The folders that can all go together, because no task outside of them needs any of them."""
    while True:
        free = {
            prefix: folder
            for prefix, folder in folders.items()
            if folder.dependants <= folders.keys() and (not folder.kept_with or folder.kept_with in folders)
        }
        if len(free) == len(folders):
            return free
        folders = free


def remove(store: Store, due: list[Folder], dry_run: bool) -> GcReport:
    removed: dict[str, str] = {}
    objects = size = 0

    def seal(folder: Folder) -> Use | None:
        return Uses(store, folder.prefix).seal(folder.task, folder.uses)

    def remove_one(folder: Folder) -> list[StoredObject] | None:
        found = list(store.list(folder.prefix))
        if not dry_run:
            if not (sealed := seal(folder)):
                return None
            Uses(store, folder.prefix).add_tombstone(sealed)
            _delete(store, folder.prefix, list(store.list(folder.prefix)))
        return found

    folders = _unneeded({folder.prefix: folder for folder in due})
    if not dry_run:  # A parent is sealed before its unmerged children go, or a resume could miss them.
        parents = {folder.kept_with for folder in folders.values()}
        folders = _unneeded({p: folder for p, folder in folders.items() if p not in parents or seal(folder)})
    with ThreadPoolExecutor(THREADS) as pool:
        while free := [folder for folder in folders.values() if folder.dependants <= removed.keys()]:
            for folder, found in zip(free, pool.map(remove_one, free), strict=True):
                del folders[folder.prefix]
                if found is not None:
                    removed[folder.prefix] = folder.task
                    objects, size = objects + len(found), size + sum(item.size for item in found)

    shared = collect(store, dry_run=dry_run, without=removed if dry_run else ())
    return GcReport(
        tasks=sorted(filter(None, removed.values())),
        objects=objects + len(shared),
        bytes=size + sum(item.size for item in shared),
    )


def _delete(store: Store, prefix: str, found: list[StoredObject]) -> None:
    """Delete a folder.

    The last checkpoint goes after the earlier ones, so no reader sees an earlier state.
    """
    steps, attachments = keys_below(found, prefix + STEPS), keys_below(found, prefix + ATTACHMENTS)
    store.delete(steps[1:])
    store.delete(steps[:1])
    if attachments:
        _delete_attachments(store, attachments)
    store.delete(sorted({item.key for item in found}.difference(steps, attachments)))


def _delete_attachments(store: Store, keys: list[str]) -> None:
    """Delete attachments straight from the bucket, since the store may refuse their names as keys."""
    from outlast.manifests import Mount
    from outlast.manifests.paths import split_s3_folder
    from outlast.manifests.s3 import S3Bucket

    root = Mount(store.url + "/")
    bucket, folder = S3Bucket(root), split_s3_folder(root.url)[1]
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(bucket.delete, [folder + key for key in keys]))
