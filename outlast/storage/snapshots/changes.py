"""The stream in which files travel: from a sandbox or a disk into a snapshot, and back."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

CHUNK_BYTES = 4 * 2**20
"""Files longer than this are cut at its multiples."""

Kind = Literal["file", "dir", "symlink", "fifo", "gone"]


class Change(NamedTuple):
    """The new state of one path.

    In a stream a directory comes before what is in it. `gone`, or anything but `dir` in the place of a
    directory, removes the whole tree below.
    """

    path: str
    """Relative to the workspace, with `/`. Bytes that are not UTF-8 are surrogate escapes."""
    kind: Kind
    mode: int = 0
    mtime_ns: int = 0
    size: int = 0
    target: str = ""
    """Where a symlink points."""
    link_group: str = ""
    """Files that share a non-empty group are hard links to each other. Each still carries its content."""
    content: Iterable[bytes | str] = ()
    """A file's chunks, which must be read before the next change.

    On the way into a snapshot, a chunk of a file longer than `CHUNK_BYTES` may be given as its SHA-256 in
    hex, if the base snapshot has that chunk in such a file.
    """
