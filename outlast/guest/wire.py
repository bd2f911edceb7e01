"""The frames that worker and guest exchange: two lengths, a JSON object with a `type`, and raw bytes.

    hello                              -> hello
    load -> (send, changes..., end)... -> done       (once for each tree; not at all if it is loaded)
    run  -> output..., changes...      -> done
    interrupt                          -> done
    attach -> stdout..., stderr...     -> done       (the last request; input, resize and end go in)

A harness's request to its model follows the output, in the bytes of `request` frames.
Any request may end in `refused` instead, and `alive` is sent while the guest works on one.

A `changes` frame lists items of one tree: first the workspace's, then the overlays' (the home and the
temporary directories). A list is a change, `[path, kind, mode, mtime_ns, size, target, link_group]`.
A file of up to `CHUNK_BYTES` takes its content from the frame's bytes. A longer one is followed by an item
for each chunk: its length, if it is in the frame's bytes, or else its SHA-256.
"""

from __future__ import annotations

import json
import struct

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from typing import Any, Iterable, Iterator

    Message = dict[str, Any]
    Item = tuple[Any, bytes]

VERSION = 4
"""The version of everything that a worker expects of a sandbox, including its proxy.

A release that changes any of that raises the number. Its workers then replace other releases' sandboxes.
"""
CHUNK_BYTES = 4 * 2**20
BATCH_BYTES = 2**20
KEEP_ALIVE_S = 2
SETUP_TIMEOUT_S = 1800
MAX_REQUEST_BYTES = 64 * 2**20
"""The limit on a harness's request to its model."""
LENGTHS = struct.Struct(">II")

DISK_LIMIT_MARK = "over-disk-limit"
"""A provider makes this file in the guest's state directory before it ends processes for filling the disk."""

GATEWAY_URL, HOME_PATH = "${OUTLAST_GATEWAY}", "${OUTLAST_SANDBOX_HOME}"
"""The guest replaces these in a harness's command, since the worker does not know the real values."""

WORKSPACE = "workspace"
HOME = "home"
PREPARED_CACHE = ".prepared"
"""The directory of the home to which an environment moves what `prepare` installed in `~/.cache`."""
TEMPORARY = ("tmp", "var/tmp")


class Refusal(Exception):
    """The answer to a request that cannot be met."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def frame(message: Message, *data: bytes) -> bytes:
    head = json.dumps(message, separators=(",", ":"), check_circular=False).encode()
    return b"".join((LENGTHS.pack(len(head), sum(map(len, data))), head, *data))


def batches(items: Iterable[Item], tree: str = WORKSPACE) -> Iterator[bytes]:
    """Pack items, each with its bytes, into `changes` frames."""
    listed, parts, weight = [], [], 0
    for item, data in items:
        listed.append(item)
        parts.append(data)
        if isinstance(item, list):
            weight += len(data) + len(item[0]) + len(item[5]) + 100
        else:
            # A hash is short but slow to compute, so it counts for more than its size.
            weight += len(data) or BATCH_BYTES // 64
        if weight >= BATCH_BYTES:
            yield frame({"type": "changes", "tree": tree, "items": listed}, *parts)
            listed, parts, weight = [], [], 0
    if listed:
        yield frame({"type": "changes", "tree": tree, "items": listed}, *parts)


def unbatch(message: Message, data: bytes) -> Iterator[Item]:
    offset = 0
    for item in message["items"]:
        if isinstance(item, list):
            length = item[4] if item[1] == "file" and item[4] <= CHUNK_BYTES else 0
        else:
            length = 0 if isinstance(item, str) else item
        if not 0 <= length <= len(data) - offset:
            raise ValueError("an item's content is not in its frame")
        yield item, data[offset : offset + length]
        offset += length


def in_chunks(parts: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, cut at the multiples of `CHUNK_BYTES`."""
    pending = b""
    for part in parts:
        pending += part
        while len(pending) >= CHUNK_BYTES:
            yield pending[:CHUNK_BYTES]
            pending = pending[CHUNK_BYTES:]
    if pending:
        yield pending


def check_limits(tree: str, files: int, size: int, max_files: int, max_bytes: int) -> None:
    if files > max_files:
        excess = f"more than {max_files:,} files"
    elif size > max_bytes:
        excess = f"more than {max_bytes:,} bytes"
    else:
        return
    name = f"/{tree}" if tree in TEMPORARY else f"The {tree}"
    raise Refusal(
        "workspace_limit", f"{name} holds {excess}. Keep bulky data in ~/.cache, or raise the limit."
    )
