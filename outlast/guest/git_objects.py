"""Keeps secrets out of git's objects. Those are named by their content, so no placeholder can stand in."""

from __future__ import annotations

import re
import zlib
from contextlib import suppress
from functools import partial

from .wire import CHUNK_BYTES, Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable, Iterator

    from .secrets import Secrets
    from .tree import Tree

LOOSE_OBJECT = re.compile(r"(^|/)objects/[0-9a-f]{2}/[0-9a-f]{38,62}$")


def refuse_secrets(tree: Tree, paths: Iterable[str], secrets: Secrets) -> None:
    """A value that the user attached may be committed, since the store has it already."""
    attached = tree.attached_secrets()
    for path in filter(LOOSE_OBJECT.search, paths):
        if secrets.any_in(_inflated(f"{tree.root}/{path}"), but=attached):
            raise Refusal(
                "bad_snapshot",
                "A secret's value was staged or committed in git. Keep the file that has it out of git.",
            )


def _inflated(location: str) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    with suppress(OSError, zlib.error), open(location, "rb") as file:
        for data in iter(partial(file.read, CHUNK_BYTES), b""):
            while data and not inflater.eof:
                yield inflater.decompress(data, CHUNK_BYTES)
                data = inflater.unconsumed_tail
        yield inflater.flush()
