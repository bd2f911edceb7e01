"""Routes that hand out a file, a patch or an archive. Each is a download, so none is ever shown as a page."""

import asyncio
import re
from collections.abc import Iterable
from itertools import chain, islice
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse

from outlast.client import stored
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots.git import may_be_in_git
from outlast.web.archive import archive
from outlast.web.bodies import Ticket
from outlast.web.changes import Everything, RequestedChanges, Since, changes_of, whole_patch
from outlast.web.context import AtStep, Caller, KnownTokens, Outlast, TaskId
from outlast.web.files import exact_path, quoted, readable

TICKET_S = 60

router = APIRouter(prefix="/api/task", tags=["files"])

_DOWNLOAD: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: {"content": {"application/octet-stream": {}}}},
}


@router.get("/file", **_DOWNLOAD)
async def download(
    request: Request, client: Outlast, task: TaskId, path: str, step: AtStep = None
) -> StreamingResponse:
    """One file. Symlinks are not followed."""
    path = exact_path(request, "path")
    return await _download(path.rpartition("/")[2], await client.open_file(task, path, step=step))


@router.get("/patch", **_DOWNLOAD)
async def patch(
    task: TaskId,
    changes: RequestedChanges,
    folder: Annotated[
        str | None, Query(description="Only this attached folder. `.` is all outside them.")
    ] = None,
) -> StreamingResponse:
    """What `outlast diff` prints, for `git apply`."""
    name = f"{task}-other.patch" if folder == "." else f"{task}-{folder}.patch" if folder else f"{task}.patch"
    return await _download(name, [whole_patch(changes, folder)])


@router.get("/archive", **_DOWNLOAD)
async def download_archive(
    request: Request,
    client: Outlast,
    task: TaskId,
    step: AtStep = None,
    changed: Annotated[bool, Query(description="Only the files that the patch adds or modifies.")] = False,
    since: Since = None,
    everything: Everything = False,
) -> StreamingResponse:
    """The workspace as a `.tar.gz`, with modes and symlinks. A `.git` has no hooks or commands."""
    checkpoint = await asyncio.to_thread(stored.checkpoint_at, TaskStore(client.store, task), step)
    tree = await asyncio.to_thread(client.snapshots.tree, checkpoint.workspace)
    if not changed:
        return await _download(f"{task}-workspace.tar.gz", archive(tree))
    since = 0 if since is None and step is None else since
    changes = await changes_of(request, client, task, checkpoint.step, since, everything)
    # Users unpack this over their checkout, and files from another `.git` would damage that.
    paths = {file.path for file in changes.files if file.change != "removed" and not may_be_in_git(file.path)}
    return await _download(f"{task}-changes.tar.gz", archive(tree, lambda path: readable(path) in paths))


@router.post("/ticket")
async def ticket(
    request: Request,
    tokens: KnownTokens,
    by: Caller,
    task: TaskId,
    of: Literal["file", "patch", "archive"] = "file",
) -> Ticket:
    """An address for one download, since a browser that saves to disk sends no `Authorization`.

    The rest of the query is that of the route that `of` names.
    """
    known = ("id", "path", "step", "since", "all", "changed", "folder")
    names = [name for name in known if name in request.query_params]
    url = f"/api/task/{of}?" + "&".join(f"{name}={quoted(exact_path(request, name))}" for name in names)
    return Ticket(url=f"{url}&ticket={tokens.issue(by.name, f'download {url}', TICKET_S)}")


async def _download(name: str, content: Iterable[bytes]) -> StreamingResponse:
    chunks = iter(content)
    # Read the first chunk before the status line is sent, so that a store error can still be reported.
    head = await asyncio.to_thread(lambda: list(islice(chunks, 1)))
    headers = {
        "Content-Disposition": _attachment(name),
        "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox allow-downloads",
    }
    return StreamingResponse(chain(head, chunks), media_type="application/octet-stream", headers=headers)


def _attachment(name: str) -> str:
    # Replace the characters that could disguise the file's extension, or break the header.
    name = "".join(c if c.isprintable() and c not in "/\\" else "_" for c in name)
    plain = re.sub(r"[^A-Za-z0-9._ -]", "_", name)
    return f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quoted(name)}"
