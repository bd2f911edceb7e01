"""Starting a task: from JSON, from a form with attachments, or as a fork."""

import asyncio
import logging
import tempfile
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from outlast.client import Client, stored
from outlast.core.contracts import explain
from outlast.core.errors import OutlastError
from outlast.manifests import Manifest
from outlast.manifests.local import Upload
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.web.bodies import Choices, Fork, Sifted, Start, Started
from outlast.web.checkouts import restore_modes, sift
from outlast.web.context import Caller, Outlast, TaskId
from outlast.web.guard import MAX_BODY_BYTES, START_PATH
from outlast.web.uploads import content_type, uploaded

logger = logging.getLogger(__name__)

_JSON_FIELDS = ("limits", "labels", "context")
_PATHS = TypeAdapter(list[str])
_CHOICES = TypeAdapter(dict[str, Choices])

router = APIRouter(tags=["tasks"])


def _request_body() -> dict[str, Any]:
    """One route takes two content types, which FastAPI cannot describe by itself."""
    schema = Start.model_json_schema(ref_template="#/components/schemas/{model}")
    del schema["$defs"]
    files = {"type": "array", "items": {"type": "string", "format": "binary"}}
    form = schema | {
        "title": "StartForm",
        "properties": schema["properties"] | {"files": files, "tree": files, "folders": {"type": "string"}},
    }
    content = {"application/json": {"schema": schema}, "multipart/form-data": {"schema": form}}
    return {"requestBody": {"required": True, "content": content}}


@router.post(START_PATH, status_code=201, openapi_extra=_request_body())
async def start(request: Request, client: Outlast, by: Caller) -> Started:
    """Start a task.

    In a form, each of `files` lands at `/workspace/<its name>`. Each of `tree` is named by its
    percent-encoded path, and the folders that they make up are attached as by `--file`.
    `limits`, `labels`, `context` and `folders` are JSON. By a folder's name, `folders` has lists of paths in
    it: `include` for those that come although git ignores them, and `left_out` for those that were not sent.
    """
    if content_type(request) == "application/json":
        given = await _from_json(request)
        await _check_attempts(client, given, given.agent)
        return Started(id=await client.start(**dict(given), by=by))
    async with uploaded(request, client.settings.max_files) as form:
        fields = form.fields
        folders = fields.pop("folders", "{}")
        given = _from_fields(fields)
        await _check_attempts(client, given, given.agent)
        manifest = await asyncio.to_thread(_manifest_of, form.attachments, folders)
        # The task's outline has the notices, so they need not fill the server's log.
        return Started(id=await client.start(**dict(given), manifest=manifest, by=by, notice=logger.debug))


@router.post("/api/task/fork", status_code=201)
async def fork(client: Outlast, task: TaskId, body: Fork, by: Caller) -> Started:
    """Start a new task from a step's conversation and files."""
    state = (await asyncio.to_thread(stored.checkpoint_at, TaskStore(client.store, task), body.step)).state
    if not state.checks:
        await _check_attempts(client, body, body.agent or state.agent)
    return Started(id=await client.fork(task, **dict(body), by=by))


@router.post("/api/tasks/left-out")
async def left_out(request: Request, client: Outlast) -> Sifted:
    """Which files of a folder need not be uploaded, such as all of an ignored `node_modules`.

    It takes a form. `paths` is a JSON list of paths within the folder, and `tree` has the folder's
    `.gitignore` and `pyvenv.cfg` files and the `HEAD`, `config`, `index` and `info/exclude` of its `.git`.
    """
    async with uploaded(request, client.settings.max_files) as form:
        with tempfile.TemporaryDirectory(prefix="outlast-upload-") as empty:
            try:
                [folder] = form.attachments.values() or [Path(empty)]
                paths = _PATHS.validate_json(form.fields.get("paths", ""))
                if not folder.is_dir():
                    raise ValueError("not a folder")
            except ValueError:
                message = "Send one folder in `tree`, and a JSON list in `paths`"
                raise OutlastError("bad_input", message) from None
            return await asyncio.to_thread(sift, folder, paths)


async def _check_attempts(client: Client, given: Start | Fork, agent: str | None) -> None:
    """Refuse several attempts with no `verify` now, since a worker would fail such a task at once.

    Only a worker knows whether the agent has a `verify` of its own, so the workers are asked.
    """
    if given.attempts > 1 and not given.verify:
        served = next((each for each in await client.agents() if agent in (None, each.name)), None)
        if served and served.has_verify is False:
            message = "Several attempts need a `verify` command, to tell which one passes"
            raise OutlastError("bad_input", message)


def _manifest_of(attachments: dict[str, Path], folders: str) -> Manifest:
    try:
        choices = _CHOICES.validate_json(folders)
    except ValidationError as error:
        raise OutlastError("bad_input", f"folders: {explain(error)}") from None
    if unknown := choices.keys() - attachments.keys():
        raise OutlastError("bad_input", f"folders: no attachment is named {min(unknown)[:200]!r}")
    entries = {}
    for name, path in attachments.items():
        restore_modes(path)
        chosen = choices.get(name, Choices())
        entries[name] = Upload(path, include=chosen.include, not_sent=chosen.left_out)
    return Manifest(entries)


async def _from_json(request: Request) -> Start:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise OutlastError("too_large", f"JSON is limited to {MAX_BODY_BYTES:,} bytes; attach a file")
    try:
        return Start.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise OutlastError("bad_input", explain(error)) from None


def _from_fields(fields: dict[str, Any]) -> Start:
    for name in fields.keys() & _JSON_FIELDS:
        try:
            fields[name] = from_json(fields[name])
        except ValueError as error:
            raise OutlastError("bad_input", f"{name}: not JSON ({error})") from None
    try:
        return Start.model_validate(fields)
    except ValidationError as error:
        raise OutlastError("bad_input", explain(error)) from None
