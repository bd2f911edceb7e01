"""A record's bytes: JSON in zstd, behind a skippable frame with the format version and our hash."""

import hashlib
import struct
from contextlib import suppress
from typing import TypeVar

import zstandard
from pydantic import ValidationError

from outlast.core.error_kinds import CORRUPT_OBJECT, NEWER_FORMAT
from outlast.core.errors import OutlastError
from outlast.storage.checkpoints.records import Record

FORMAT = 2

_HEADER = struct.Struct("<III32s")
_SKIPPABLE_FRAME = (0x184D2A50, _HEADER.size - 8)

R = TypeVar("R", bound=Record)


def encode(record: Record) -> bytes:
    body = zstandard.compress(record.model_dump_json(exclude_none=True).encode(), level=1)
    return _header(FORMAT, body) + body


def decode(kind: type[R], key: str, data: bytes) -> R:
    header, body = data[: _HEADER.size], data[_HEADER.size :]
    version = _HEADER.unpack(header.ljust(_HEADER.size))[2]
    if header != _header(version, body):
        raise OutlastError(CORRUPT_OBJECT, f"The stored object {key} does not match its hash")
    if version <= FORMAT:
        with suppress(ValidationError):  # The hash is right, so a newer release has added a field or a value.
            return kind.model_validate_json(zstandard.decompress(body))
    raise OutlastError(NEWER_FORMAT, f"{key} was written by a newer release; upgrade Outlast to read it")


def _header(version: int, body: bytes) -> bytes:
    digest = hashlib.sha256(version.to_bytes(4, "little"))
    digest.update(body)
    return _HEADER.pack(*_SKIPPABLE_FRAME, version, digest.digest())
