"""Routes for a task's workspace."""

import asyncio
import re
from collections.abc import Mapping
from itertools import chain, islice
from typing import Annotated
from urllib.parse import parse_qsl, quote

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse

from outlast.client import stored
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Entry, FileDiff
from outlast.web.bodies import Changes, File, Files, Ticket
from outlast.web.context import AtStep, Caller, KnownTokens, Outlast, TaskId
from outlast.web.guard import DOWNLOAD_PATH

TICKET_S = 60

router = APIRouter(tags=["files"])

Limit = Annotated[int, Query(ge=1, le=100_000)]


@router.get("/api/task/diff")
async def diff(
    client: Outlast,
    task: TaskId,
    step: AtStep = None,
    since: Annotated[
        int | None, Query(ge=0, description="By default the step before `step`, else 0.")
    ] = None,
    limit: Limit = 1000,
    clip: Annotated[int | None, Query(ge=100, description="Cut each patch to this many characters.")] = None,
) -> Changes:
    """What one step changed or, without `step`, what the whole task did."""
    if since is None and step:  # So that a missing step is named, and not the one before it.
        await asyncio.to_thread(stored.checkpoint_at, TaskStore(client.store, task), step)
    since = max((step or 0) - 1, 0) if since is None else since
    changed = await client.diff(task, since=since, step=step)
    return Changes(files=[_cut(file, clip) for file in changed[:limit]], total=len(changed))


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
    entries = await client.entries(task, step=step)
    inside = None if folder is None else _exact(request, "folder").strip("/")
    paths = await asyncio.to_thread(_paths, entries, inside)
    return Files(
        files=[_file(path, entries[path]) for path in paths[offset : offset + limit]], total=len(paths)
    )


@router.get(
    DOWNLOAD_PATH,
    response_class=StreamingResponse,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
async def download(
    request: Request, client: Outlast, task: TaskId, path: str, step: AtStep = None
) -> StreamingResponse:
    """One file, always as a download. Symlinks are not followed."""
    path = _exact(request, "path")
    chunks = await client.open_file(task, path, step=step)
    # Read before the status line is sent, so that a fault of the store can still be told.
    head = await asyncio.to_thread(lambda: list(islice(chunks, 1)))
    headers = {
        "Content-Disposition": _attachment(path),
        "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox allow-downloads",
    }
    return StreamingResponse(chain(head, chunks), media_type="application/octet-stream", headers=headers)


@router.post("/api/task/ticket")
async def ticket(
    request: Request, tokens: KnownTokens, by: Caller, task: TaskId, path: str, step: AtStep = None
) -> Ticket:
    """An address for one download, since a browser that saves a file to disk sends no `Authorization`."""
    query = f"id={_quoted(task)}&path={_quoted(_exact(request, 'path'))}"
    query += "" if step is None else f"&step={step}"
    return Ticket(url=f"{DOWNLOAD_PATH}?{query}&ticket={tokens.issue(by, f'download {query}', TICKET_S)}")


def _exact(request: Request, name: str) -> str:
    """A path from the query, with any bytes that are not UTF-8, which FastAPI's own value has lost."""
    query = request.scope["query_string"].decode(errors="surrogateescape")
    return str(dict(parse_qsl(query, keep_blank_values=True, errors="surrogateescape"))[name])


def _paths(entries: Mapping[str, Entry], folder: str | None) -> list[str]:
    if folder is None:
        return [path for path in entries if path]
    inside = (path for path in entries if path and path.rpartition("/")[0] == folder)
    return sorted(inside, key=lambda path: entries[path].kind != "dir")


def _file(path: str, entry: Entry) -> File:
    target = _readable(entry.target) or None
    return File(path=_readable(path), quoted=_quoted(path), kind=entry.kind, size=entry.size, target=target)


def _cut(file: FileDiff, limit: int | None) -> FileDiff:
    if limit is None or len(file.patch) <= limit:
        return file
    return file.model_copy(update={"patch": file.patch[:limit], "truncated": True})


def _readable(path: str) -> str:
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _quoted(path: str) -> str:
    return quote(path, safe="", errors="surrogateescape")


def _attachment(path: str) -> str:
    # Without the characters that could disguise its extension, or break the header.
    name = "".join(c if c.isprintable() and c != "\\" else "_" for c in path.rpartition("/")[2])
    plain = re.sub(r"[^A-Za-z0-9._ -]", "_", name)
    return f"attachment; filename=\"{plain}\"; filename*=UTF-8''{_quoted(name)}"
