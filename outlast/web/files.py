"""Routes that describe a task's workspace, and what changed in it."""

import asyncio
from collections.abc import Mapping
from typing import Annotated
from urllib.parse import parse_qsl, quote

from fastapi import APIRouter, Query, Request

from outlast.client import stored
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import TreeEntry
from outlast.web.bodies import ChangedFiles, File, FileChange, Files
from outlast.web.changes import RequestedChanges
from outlast.web.context import AtStep, Outlast, TaskId

router = APIRouter(tags=["files"])

Limit = Annotated[int, Query(ge=1, le=100_000)]


@router.get("/api/task/diff")
async def diff(
    changes: RequestedChanges,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Limit = 1000,
    clip: Annotated[int | None, Query(ge=100, description="Cut each patch to this many characters.")] = None,
    patches: Annotated[bool, Query(description="False leaves each `patch` empty.")] = True,
) -> ChangedFiles:
    """What one step changed or, without `step`, what the whole task did."""
    page = changes.files[offset : offset + limit]
    files = [_cut(file, clip) if patches else file.model_copy(update={"patch": ""}) for file in page]
    return changes.model_copy(update={"files": files})


@router.get("/api/task/files")
async def files(
    request: Request,
    client: Outlast,
    task: TaskId,
    step: AtStep = None,
    folder: Annotated[
        str | None, Query(description="Only what is directly in it. Empty for the root.")
    ] = None,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Limit = 1000,
) -> Files:
    """The workspace's paths, sorted."""
    checkpoint = await asyncio.to_thread(stored.checkpoint_at, TaskStore(client.store, task), step)
    entries = await client.entries(task, step=checkpoint.step)
    inside = None if folder is None else exact_path(request, "folder").strip("/")
    paths = await asyncio.to_thread(_paths, entries, inside)
    return Files(
        files=[_file(path, entries[path]) for path in paths[offset : offset + limit]],
        total=len(paths),
        step=checkpoint.step,
    )


def exact_path(request: Request, name: str) -> str:
    """A path from the query, with any bytes that are not UTF-8, which FastAPI's own value has lost."""
    query = request.scope["query_string"].decode(errors="surrogateescape")
    return str(dict(parse_qsl(query, keep_blank_values=True, errors="surrogateescape"))[name])


def _paths(entries: Mapping[str, TreeEntry], folder: str | None) -> list[str]:
    if folder is None:
        return [path for path in entries if path]
    inside = (path for path in entries if path and path.rpartition("/")[0] == folder)
    return sorted(inside, key=lambda path: entries[path].kind != "dir")


def _file(path: str, entry: TreeEntry) -> File:
    target = readable(entry.target) or None
    return File(path=readable(path), quoted=quoted(path), kind=entry.kind, size=entry.size, target=target)


def _cut(file: FileChange, limit: int | None) -> FileChange:
    if limit is None or len(file.patch) <= limit:
        return file
    return file.model_copy(update={"patch": file.patch[:limit], "truncated": True})


def readable(path: str) -> str:
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def quoted(path: str) -> str:
    return quote(path, safe="", errors="surrogateescape")
