"""Stores only the new end of a file that grows, such as a log.

The last chunk of such a file is a list of pieces. Each piece is a whole shared object, so its key is the hash
of its bytes, and it can be compared with the new content without reading the store.
"""

from collections.abc import Callable, Sequence

from outlast.core.text import digest
from outlast.storage.snapshots.contracts import Piece
from outlast.storage.snapshots.objects import shared_key

MIN_BYTES = 32 * 2**10
"""A shorter file is stored whole: it usually fits in the checkpoint, which takes no further request."""
FAN_IN = 8


def leading_pieces(old: Sequence[Piece], content: bytes) -> list[Piece]:
    """As many of the old pieces as `content` starts with."""
    pieces, start = [], 0
    for piece in old:
        if piece != (shared_key(digest(content[start : start + piece.size])), 0, piece.size):
            break
        pieces.append(piece)
        start += piece.size
    return pieces


def extended(leading: Sequence[Piece], content: bytes, upload: Callable[[bytes], str]) -> list[Piece]:
    """The pieces of `content`, which starts with the `leading` ones. At most one piece is new.

    A piece is merged with all that follows it once it is at most 1/`FAN_IN` of their total. So a file has few
    pieces, and each byte is stored only a few times, however often the file grows.
    """
    if sum(piece.size for piece in leading) == len(content):
        return list(leading)
    pieces, start = [], 0
    for piece in leading:
        if piece.size * FAN_IN <= len(content) - start:
            break
        pieces.append(piece)
        start += piece.size
    return [*pieces, Piece(upload(content[start:]), 0, len(content) - start)]
