"""Starting a task, from JSON or from a form with attachments."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from pydantic import ValidationError
from pydantic_core import from_json

from outlast.core.contracts import explain
from outlast.core.errors import OutlastError
from outlast.manifests import Manifest
from outlast.web.bodies import Start, Started
from outlast.web.context import Outlast
from outlast.web.guard import MAX_BODY_BYTES, START_PATH
from outlast.web.modes import restore_modes
from outlast.web.uploads import Form

logger = logging.getLogger(__name__)

_JSON_FIELDS = ("limits", "labels", "context")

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
async def start(request: Request, client: Outlast) -> Started:
    """Start a task.

    In a form, each of `files` lands at `/workspace/<its name>`. Each of `tree` is named by its path, and
    the folders that they make up are attached as by `--file`. `limits`, `labels` and `context` are JSON.
    """
    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type == "application/json":
        return Started(id=await client.start(**dict(await _from_json(request))))
    if content_type != "multipart/form-data":
        raise OutlastError(
            "bad_content_type", "Send application/json, or multipart/form-data to attach files"
        )
    async with _temporary_directory() as directory:
        form = Form(directory, client.settings.max_files)
        await form.read(request)
        given = _from_fields(form.fields)
        await asyncio.to_thread(restore_modes, directory)
        manifest = Manifest.of_files(form.attachments.values(), trusted=False)
        # The task's outline has the notices, so they need not fill the server's log.
        return Started(id=await client.start(**dict(given), manifest=manifest, notice=logger.debug))


@asynccontextmanager
async def _temporary_directory() -> AsyncIterator[Path]:
    directory = tempfile.TemporaryDirectory(prefix="outlast-upload-")
    try:
        yield Path(directory.name)
    finally:
        await asyncio.to_thread(directory.cleanup)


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
