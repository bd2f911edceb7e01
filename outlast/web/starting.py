"""Starting a task, from JSON or from a form with attachments."""

import asyncio
import logging
from typing import Any

from fastapi import APIRouter, Request
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from outlast.core.contracts import explain
from outlast.core.errors import OutlastError
from outlast.manifests import Manifest
from outlast.web.bodies import Start, Started
from outlast.web.checkouts import not_worth_sending, restore_modes
from outlast.web.context import Caller, Outlast
from outlast.web.guard import MAX_BODY_BYTES, START_PATH
from outlast.web.uploads import content_type, uploaded

logger = logging.getLogger(__name__)

_JSON_FIELDS = ("limits", "labels", "context")
_PATHS = TypeAdapter(list[str])

router = APIRouter(tags=["tasks"])


def _request_body() -> dict[str, Any]:
    """One route takes two content types, which FastAPI cannot describe by itself."""
    schema = Start.model_json_schema(ref_template="#/components/schemas/{model}")
    del schema["$defs"]
    files = {"type": "array", "items": {"type": "string", "format": "binary"}}
    form = schema | {
        "title": "StartForm",
        "properties": schema["properties"] | {"files": files, "tree": files},
    }
    content = {"application/json": {"schema": schema}, "multipart/form-data": {"schema": form}}
    return {"requestBody": {"required": True, "content": content}}


@router.post(START_PATH, status_code=201, openapi_extra=_request_body())
async def start(request: Request, client: Outlast, by: Caller) -> Started:
    """Start a task.

    In a form, each of `files` lands at `/workspace/<its name>`. Each of `tree` is named by its
    percent-encoded path, and the folders that they make up are attached as by `--file`.
    `limits`, `labels` and `context` are JSON.
    """
    if content_type(request) == "application/json":
        return Started(id=await client.start(**dict(await _from_json(request)), by=by))
    async with uploaded(request, client.settings.max_files) as form:
        given = _from_fields(form.fields)
        for attachment in form.attachments.values():
            await asyncio.to_thread(restore_modes, attachment)
        manifest = Manifest.of_files(form.attachments.values(), trusted=False)
        # The task's outline has the notices, so they need not fill the server's log.
        return Started(id=await client.start(**dict(given), manifest=manifest, by=by, notice=logger.debug))


@router.post("/api/tasks/left-out")
async def left_out(request: Request, client: Outlast) -> list[str]:
    """Which files of a folder need not be uploaded, such as all of an ignored `node_modules`.

    It takes a form. `paths` is a JSON list of paths within the folder, and `tree` has the folder's
    `.gitignore` and `pyvenv.cfg` files and the `HEAD`, `config`, `index` and `info/exclude` of its `.git`.
    """
    async with uploaded(request, client.settings.max_files) as form:
        try:
            [folder], paths = form.attachments.values(), _PATHS.validate_json(form.fields.get("paths", ""))
        except ValueError:
            raise OutlastError("bad_input", "Send one folder in `tree`, and a JSON list in `paths`") from None
        return await asyncio.to_thread(not_worth_sending, folder, paths)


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
