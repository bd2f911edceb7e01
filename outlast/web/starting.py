"""Starting a task, from JSON or from a form with attachments."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from outlast.core.contracts import explain
from outlast.core.errors import OutlastError
from outlast.manifests.paths import MAX_NAME_BYTES, shown
from outlast.web.bodies import Start, Started
from outlast.web.context import Outlast
from outlast.web.guard import MAX_BODY_BYTES, START_PATH

MAX_ATTACHMENTS = 200

router = APIRouter(tags=["tasks"])


def _request_body() -> dict[str, Any]:
    """One route takes two content types, which FastAPI cannot describe by itself."""
    schema = Start.model_json_schema(ref_template="#/components/schemas/{model}")
    del schema["$defs"]
    files = {"type": "array", "maxItems": MAX_ATTACHMENTS, "items": {"type": "string", "format": "binary"}}
    form = schema | {"title": "StartForm", "properties": schema["properties"] | {"files": files}}
    content = {"application/json": {"schema": schema}, "multipart/form-data": {"schema": form}}
    return {"requestBody": {"required": True, "content": content}}


@router.post(START_PATH, status_code=201, openapi_extra=_request_body())
async def start(request: Request, client: Outlast) -> Started:
    """Start a task. In a form, each of `files` lands at `/workspace/<its name>`, and `limits` is JSON."""
    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type == "application/json":
        return Started(id=await client.start(**dict(await _from_json(request))))
    if content_type != "multipart/form-data":
        raise OutlastError(
            "bad_content_type", "Send application/json, or multipart/form-data to attach files"
        )
    async with _form(request) as form:
        given, uploads = _from_form(form)
        with tempfile.TemporaryDirectory(prefix="outlast-upload-") as folder:
            files = await asyncio.to_thread(_save, uploads, Path(folder))
            return Started(id=await client.start(**dict(given), files=files))


class _FormParser(MultiPartParser):
    """Starlette takes a form that stops short for a whole one, which would attach part of a file."""

    is_whole = False

    def on_end(self) -> None:
        self.is_whole = True


@asynccontextmanager
async def _form(request: Request) -> AsyncIterator[FormData]:
    """Its files are streamed to temporary ones."""
    parser = _FormParser(
        request.headers,
        request.stream(),
        max_files=MAX_ATTACHMENTS,
        max_fields=20,
        max_part_size=MAX_BODY_BYTES,
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise OutlastError("bad_input", error.message) from None
    try:
        if not parser.is_whole:
            raise OutlastError("bad_input", "The form stops before its closing boundary; send it again")
        yield form
    finally:
        await form.close()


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


def _from_form(form: FormData) -> tuple[Start, dict[str, UploadFile]]:
    fields: dict[str, Any] = {}
    uploads: dict[str, UploadFile] = {}
    for field, value in form.multi_items():
        if isinstance(value, UploadFile) != (field == "files"):
            raise OutlastError(
                "bad_input", f"{shown(field)}: send files, and only files, in the field `files`"
            )
        if not isinstance(value, UploadFile):
            fields[field] = value.replace("\r\n", "\n")  # Browsers send every line break of a field so.
        elif uploads.setdefault(name := _file_name(value), value) is not value:
            raise OutlastError("manifest_clash", f"Two attachments are named {shown(name)}; rename one")
    try:
        if "limits" in fields:
            fields["limits"] = from_json(fields["limits"])
        return Start.model_validate(fields), uploads
    except ValueError as error:
        said = explain(error) if isinstance(error, ValidationError) else f"limits: not JSON ({error})"
        raise OutlastError("bad_input", said) from None


def _file_name(upload: UploadFile) -> str:
    name = (upload.filename or "").replace("%22", '"')  # How browsers and curl send a quote.
    if (
        name in ("", ".", "..")
        or len(name.encode()) > MAX_NAME_BYTES
        or any(c in "/\\\x7f" or c < " " for c in name.replace("%0A", "\n").replace("%0D", "\r"))
    ):
        raise OutlastError(
            "bad_file",
            f"An attachment cannot be named {shown(name)}; give a name of up to {MAX_NAME_BYTES} bytes, "
            "without slashes or control characters",
        )
    return name


def _save(uploads: dict[str, UploadFile], folder: Path) -> list[Path]:
    paths = []
    for place, (name, upload) in enumerate(uploads.items()):
        # A folder each, since this disk may take `a` and `A` for one name.
        path = folder / str(place) / name
        path.parent.mkdir()
        with path.open("wb") as file:
            shutil.copyfileobj(upload.file, file)
        upload.file.close()
        paths.append(path)
    return paths
