"""A small layer is stored inside its checkpoint, and not as an object, which saves its step a write.

Until it is given to a checkpoint, such a layer is `unplaced`: its key holds its bytes, like a `data:` URL.
So a snapshot can be kept in any record, or dropped, and never names something that is not there.

    data:<base64>/<sha256>               unplaced
    tasks/<task>/steps/<n>/<sha256>      embedded, in the field `layers` of that checkpoint
"""

import base64
import json
import re

import zstandard

MAX_EMBEDDED_BYTES = 32 * 2**10
"""The limit on a compressed layer. It is low, since whoever reads the conversation also fetches these."""

_UNPLACED = "data:"
_EMBEDDED = re.compile(r"(tasks/[^/]+/steps/\d+)/[0-9a-f]{64}")


def unplaced_key(stored: bytes, sha256: str) -> str:
    return f"{_UNPLACED}{base64.urlsafe_b64encode(stored).decode()}/{sha256}"


def is_unplaced(key: str) -> bool:
    return key.startswith(_UNPLACED)


def text_of(key: str) -> str:
    """An unplaced layer as a checkpoint holds it."""
    return key.removeprefix(_UNPLACED).rpartition("/")[0]


def decode_text(text: str) -> bytes:
    return base64.urlsafe_b64decode(text)


def object_key(key: str) -> str:
    """The stored object in which a layer or a piece lies."""
    return found[1] if (found := _EMBEDDED.fullmatch(key)) else key


def extract(checkpoint: bytes, sha256: str) -> bytes:
    """A layer from a checkpoint's bytes. If it is not there, the result fails the check of its hash."""
    try:
        record = zstandard.ZstdDecompressor().stream_reader(checkpoint, read_across_frames=True).read()
        return decode_text(json.loads(record)["layers"][sha256])
    except (zstandard.ZstdError, ValueError, KeyError):
        return b""
