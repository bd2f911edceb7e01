"""The difference between two trees, as patches that `git apply` takes."""

import base64
import difflib
import hashlib
import io
import string
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from outlast.storage.snapshots.changes import CHUNK_BYTES
from outlast.storage.snapshots.contracts import Entry, FileDiff
from outlast.storage.snapshots.tree import Tree

MAX_FILE_BYTES = CHUNK_BYTES
MAX_TOTAL_BYTES = 64 * 2**20
"""Once the patches come to this, the rest have only headers."""
MAX_LINE_PAIRS = 25_000_000
"""Matching lines takes quadratic time. Past this, the part that differs is replaced as a whole."""
CONTEXT = 3


class Side(NamedTuple):
    mode: str
    data: bytes | None
    """None if too large to show."""


def diff_trees(before: Tree, after: Tree, skip: Callable[[str], bool] | None) -> Iterator[FileDiff]:
    room = MAX_TOTAL_BYTES
    for path in sorted(after.stack.differences(before.stack)):
        old, new = _tracked(before.get(path)), _tracked(after.get(path))
        if old == new or (skip and skip(path)):
            continue
        if old and new and after.same_content(old, new):
            if _mode(old) == _mode(new):
                continue
            a, b = Side(_mode(old), b""), Side(_mode(new), b"")
            patch, binary, truncated = _patch(path, a, b), False, False
        else:
            truncated = room <= 0 or any(entry.size > MAX_FILE_BYTES for entry in (old, new) if entry)
            sides = [
                Side(_mode(entry), None if truncated else _content(entry, after)) if entry else None
                for entry in (old, new)
            ]
            binary = any(_is_binary(side.data) for side in sides if side)
            if old and new and old.kind != new.kind:
                patch = _patch(path, sides[0], None) + _patch(path, None, sides[1])
            else:
                patch = _patch(path, *sides)
        room -= len(patch)
        yield FileDiff(
            path=_raw(path).decode(errors="backslashreplace"),
            change="modified" if old and new else "added" if new else "removed",
            binary=binary,
            patch=patch,
            truncated=truncated,
        )


def _tracked(entry: Entry | None) -> Entry | None:
    return entry if entry and entry.kind in ("file", "symlink") else None


def _mode(entry: Entry) -> str:
    return "120000" if entry.kind == "symlink" else "100755" if entry.mode & 0o100 else "100644"


def _content(entry: Entry, tree: Tree) -> bytes:
    return _raw(entry.target) if entry.kind == "symlink" else tree.content(entry)


def _is_binary(data: bytes | None) -> bool:
    """Whether it cannot stand in a patch as text."""
    return data is None or b"\0" in data or data.decode(errors="ignore").encode() != data


def _patch(path: str, old: Side | None, new: Side | None) -> str:
    a, b = _quote("a/" + path), _quote("b/" + path)
    head = f"diff --git {a} {b}\n"
    if old and new:
        head += f"old mode {old.mode}\nnew mode {new.mode}\n" if old.mode != new.mode else ""
    elif new:
        head, a = f"{head}new file mode {new.mode}\n", "/dev/null"
    elif old:
        head, b = f"{head}deleted file mode {old.mode}\n", "/dev/null"
    before, after = old.data if old else b"", new.data if new else b""
    if before is None or after is None:
        return f"{head}Binary files {a} and {b} differ\n"
    if old and new and before == after:
        return head
    mode = f" {old.mode}" if old and new and old.mode == new.mode else ""
    head += f"index {_blob_id(before) if old else '0' * 40}..{_blob_id(after) if new else '0' * 40}{mode}\n"
    if before == after:
        return head
    if _is_binary(before) or _is_binary(after):
        return f"{head}GIT binary patch\n{_literal(after)}{_literal(before)}"
    end = "\t" if " " in path else ""
    hunks = b"".join(_hunks(io.BytesIO(before).readlines(), io.BytesIO(after).readlines())).decode()
    return f"{head}--- {a}{end if old else ''}\n+++ {b}{end if new else ''}\n{hunks}"


class _BoundedMatcher(difflib.SequenceMatcher[bytes]):
    """Matches only between the common start and end, and only if that is affordable."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, [], [])
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        old, new = self._old, self._new
        shorter = min(len(old), len(new))
        start = next((i for i in range(shorter) if old[i] != new[i]), shorter)
        end = next((i for i in range(shorter - start) if old[-1 - i] != new[-1 - i]), shorter - start)
        a, b = old[start : len(old) - end], new[start : len(new) - end]
        middle = (
            difflib.SequenceMatcher(None, a, b).get_matching_blocks()
            if len(a) * len(b) <= MAX_LINE_PAIRS
            else []
        )
        blocks = [(0, 0, start), *((start + i, start + j, size) for i, j, size in middle)]
        blocks.append((len(old) - end, len(new) - end, end))
        return [
            *(difflib.Match(*block) for block in blocks if block[2]),
            difflib.Match(len(old), len(new), 0),
        ]


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    for group in _BoundedMatcher(old, new).get_grouped_opcodes(CONTEXT):
        yield f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@\n".encode()
        for tag, i, i_end, j, j_end in group:
            if tag == "equal":
                yield from _marked(b" ", old[i:i_end])
            else:
                yield from _marked(b"-", old[i:i_end])
                yield from _marked(b"+", new[j:j_end])


def _span(start: int, end: int) -> str:
    return f"{end}" if end - start == 1 else f"{start + (end > start)},{end - start}"


def _marked(mark: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield mark + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")


def _literal(data: bytes) -> str:
    packed = zlib.compress(data)
    rows = (packed[start : start + 52] for start in range(0, len(packed), 52))
    lengths = string.ascii_uppercase + string.ascii_lowercase
    body = "".join(f"{lengths[len(row) - 1]}{base64.b85encode(row, pad=True).decode()}\n" for row in rows)
    return f"literal {len(data)}\n{body}\n"


def _blob_id(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


def _quote(name: str) -> str:
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in _raw(name)
    )
    return name if escaped == name else f'"{escaped}"'


def _raw(name: str) -> bytes:
    return name.encode(errors="surrogateescape")
