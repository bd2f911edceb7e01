"""Writes a multipart form to a directory as it arrives, since a project has too many files to keep open."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from outlast.core.errors import OutlastError
from outlast.manifests.paths import MAX_NAME_BYTES, is_plain, shown
from outlast.web.guard import MAX_BODY_BYTES

MAX_ATTACHMENTS = 200
"""The limit on top-level files and folders. The workspace's own limit bounds what a folder holds."""
MAX_FIELDS = 20
MAX_PATH_BYTES = 3000
"""Leaves room for the temporary directory within the longest path that Linux takes."""


def content_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


@asynccontextmanager
async def uploaded(request: Request, max_files: int) -> AsyncIterator["Form"]:
    """The request's form. Its files are removed afterwards."""
    if content_type(request) != "multipart/form-data":
        raise OutlastError(
            "bad_content_type", "Send application/json, or multipart/form-data to attach files"
        )
    directory = tempfile.TemporaryDirectory(prefix="outlast-upload-")
    try:
        form = Form(Path(directory.name), max_files)
        await form.read(request)
        yield form
    finally:
        await asyncio.to_thread(directory.cleanup)


class Form:
    """A part of `files` has a plain name. One of `tree` has a path, such as `project/src/main.py`."""

    def __init__(self, directory: Path, max_files: int) -> None:
        self.attachments: dict[str, Path] = {}
        self._directory, self._files_left = directory, max_files
        self._fields: dict[str, bytearray] = {}
        self._headers = bytearray()
        self._part: BinaryIO | bytearray = bytearray()
        self._is_whole = False

    @property
    def fields(self) -> dict[str, str]:
        # Browsers send every line break of a field as CRLF.
        return {
            name: text.decode(errors="replace").replace("\r\n", "\n") for name, text in self._fields.items()
        }

    async def read(self, request: Request) -> None:
        _, options = parse_options_header(request.headers["content-type"])
        try:
            parser = MultipartParser(
                options.get(b"boundary", b""),
                {
                    "on_header_field": self._on_header,
                    "on_header_value": self._on_header,
                    "on_header_end": lambda: self._headers.extend(b"\n"),
                    "on_headers_finished": self._on_part_begin,
                    "on_part_data": self._on_data,
                    "on_part_end": self._on_part_end,
                    "on_end": self._on_end,
                },
            )
            async for chunk in request.stream():
                await asyncio.to_thread(parser.write, chunk)
        except FormParserError:
            raise OutlastError("bad_input", "The body is not the multipart form that it says it is") from None
        finally:
            self._on_part_end()
        if not self._is_whole:
            raise OutlastError("bad_input", "The form stops before its closing boundary; send it again")

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]

    def _on_part_begin(self) -> None:
        lines = bytes(self._headers).split(b"\n")
        self._headers.clear()
        disposition = next((line for line in lines if line.lower().startswith(b"content-disposition")), b"")
        options = {
            key: value.decode(errors="replace") for key, value in parse_options_header(disposition)[1].items()
        }
        field, name = options.get(b"name", ""), options.get(b"filename")
        if (name is not None) != (field in ("files", "tree")):
            raise OutlastError(
                "bad_input", f"{shown(field)}: send files, and only files, in `files` and `tree`"
            )
        if name is not None:
            self._part = self._create(_tree_path(name) if field == "tree" else _file_name(name))
        elif len(self._fields) < MAX_FIELDS:
            self._part = self._fields[field] = bytearray()
        else:
            raise OutlastError("bad_input", f"A form has at most {MAX_FIELDS} fields")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if not isinstance(self._part, bytearray):
            self._part.write(data[start:end])
        elif len(self._part) + end - start <= MAX_BODY_BYTES:
            self._part += data[start:end]
        else:
            raise OutlastError("too_large", f"A field is limited to {MAX_BODY_BYTES:,} bytes; attach a file")

    def _on_part_end(self) -> None:
        if not isinstance(self._part, bytearray):
            self._part.close()

    def _on_end(self) -> None:
        self._is_whole = True

    def _create(self, path: str) -> BinaryIO:
        top, _, rest = path.partition("/")
        # Each attachment gets its own directory, since this disk may treat `a` and `A` as one name.
        root = self.attachments.setdefault(top, self._directory / str(len(self.attachments)) / top)
        self._files_left -= 1
        if len(self.attachments) > MAX_ATTACHMENTS or self._files_left < 0:
            message = f"A form takes {MAX_ATTACHMENTS} attachments, and no more files than a workspace does"
            raise OutlastError("too_large", message)
        try:
            (root / rest).parent.mkdir(parents=True, exist_ok=True)
            return (root / rest).open("xb")
        except (FileExistsError, NotADirectoryError):
            raise OutlastError(
                "manifest_clash", f"Two attachments are named {shown(path)}; rename one"
            ) from None


def _file_name(given: str) -> str:
    name = given.replace("%22", '"')  # How browsers and curl send a quote.
    spelt_out = name.replace("%0A", "\n").replace("%0D", "\r")
    if not is_plain(name) or any(c < " " or c in "/\\\x7f" for c in spelt_out):
        raise OutlastError(
            "bad_file",
            f"An attachment cannot be named {shown(name)}; give a name of up to {MAX_NAME_BYTES} bytes, "
            "without slashes or control characters",
        )
    return name


def _tree_path(given: str) -> str:
    path = unquote(given)
    if not is_plain(path) or len(path.encode()) > MAX_PATH_BYTES:
        raise OutlastError(
            "bad_file",
            f"An attachment cannot have the path {shown(path)}; give a relative one without `..`, "
            f"of up to {MAX_PATH_BYTES:,} bytes",
        )
    return path
