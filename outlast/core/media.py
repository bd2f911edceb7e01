"""Images and PDFs that a model can look at."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from outlast.core.errors import OutlastError
from outlast.core.text import preview

PDF = "application/pdf"
MAX_BYTES = 20 * 2**20
"""The limit for all files of one message. As base64, that still fits Anthropic's 32 MB for a request."""

_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"(?s)RIFF....WEBP",
    PDF: rb"%PDF-",
}


def media_type_of(data: bytes) -> str | None:
    """The type that the file's first bytes show. Model servers go by those too, and not by its name."""
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, data)), None)


class Media(BaseModel):
    """An image or a PDF in a person's message."""

    model_config = ConfigDict(frozen=True)

    name: str
    media_type: str
    base64: str

    @classmethod
    def of(cls, name: str, data: bytes) -> Self:
        name = preview(name, 200)
        if not (media_type := media_type_of(data)):
            raise OutlastError("bad_media", f"{name} is not a PNG, JPEG, GIF, WebP or PDF file")
        return cls(name=name, media_type=media_type, base64=b64encode(data).decode())


MediaSource = str | PathLike[str] | Media


def read_media(sources: Iterable[MediaSource]) -> tuple[Media, ...]:
    """The files of one message. Blocking."""
    found, room = [], MAX_BYTES
    for source in [sources] if isinstance(sources, str | PathLike | Media) else sources:
        if isinstance(source, Media):
            name, data = source.name, b64decode(source.base64)
        else:
            name, data = Path(source).name, _read(Path(source).expanduser(), room + 1)
        if (room := room - len(data)) < 0:
            raise OutlastError("bad_media", f"A message takes up to {MAX_BYTES >> 20} MiB of images and PDFs")
        found.append(Media.of(name, data))
    return tuple(found)


def _read(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise OutlastError("bad_media", f"{path} cannot be read: {error.strerror}") from None
