"""Reading, writing, editing and viewing one file."""

from __future__ import annotations

import binascii
import os
import re
from bisect import bisect_left
from codecs import BOM_UTF8
from contextlib import suppress

from .environment import Environment, resolve
from .output import SHOWN_BYTES
from .patch import apply_patch
from .secrets import TEXT_PROBE_BYTES, Masker, Secrets, as_text, is_text
from .text_files import (
    EDIT_BYTES,
    Mistake,
    check_encoding,
    check_masks,
    explain,
    is_utf8,
    nearest_match,
    open_file,
    overwrite,
    read_for_edit,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Iterator

    from .wire import Message

READ_LINES = 2000
READ_BYTES = 3 * SHOWN_BYTES
LINE_BYTES = 8000
SEARCHED_BYTES = 2**30
IMAGE_BYTES = 5 * 2**20
IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


def perform(operation: Message, environment: Environment, secrets: Secrets) -> Message:
    masker = secrets.masker()
    if operation["op"] == "apply_patch":
        ok, text = apply_patch(operation["patch"], environment.workspace, environment.variables, secrets)
        return {"ok": ok, "text": masker.mask(text)}
    path = resolve(operation["path"], environment.workspace, environment.variables)
    name = masker.mask(operation["path"])[:500]
    try:
        if operation["op"] == "read":
            text = _read(path, operation["offset"], operation["column"], operation["limit"], masker)
            return {"ok": True, "text": text}
        if operation["op"] == "write":
            size, kept = _write(path, operation["content"], secrets)
            return {"ok": True, "text": f"Wrote {size:,} bytes to {name}{kept}."}
        if operation["op"] == "edit":
            count = _edit(path, operation["old"], operation["new"], operation["replace_all"], secrets)
            return {"ok": True, "text": f"Replaced {count} {'place' if count == 1 else 'places'} in {name}."}
        image = _image(path)
        return {"ok": True, "text": f"{name} ({image['media_type']})", "image": image}
    except (OSError, ValueError) as error:
        cause = explain(error, operation["path"], environment.workspace)
        return {"ok": False, "text": masker.mask(f"Error: {name}: {cause}")}


def _read(path: str, offset: int, column: int, limit: int | None, masker: Masker) -> str:
    if min(offset, column) < 1 or (limit is not None and limit < 1):
        raise Mistake("offset, column and limit must be 1 or more")
    shown: list[str] = []
    number = size = 0
    with open_file(path, "rb") as file:
        start = file.read(TEXT_PROBE_BYTES)
        if not is_text(start):
            raise Mistake(
                f"it is a binary file of {os.path.getsize(path):,} bytes; use the shell to inspect it"
            )
        file.seek(len(BOM_UTF8) if start.startswith(BOM_UTF8) else 0)
        for number, (window, length) in enumerate(_lines(file, masker, column - 1), 1):
            if number < offset:
                continue
            text = f"{number}\t{_show(window, length, number, column)}"
            size += len(text.encode()) + 1
            if len(shown) == (limit or READ_LINES) or size > READ_BYTES:
                shown.append(f"[… more follows: read on with offset {number}]")
                break
            shown.append(text)
    if number and not shown:
        raise Mistake(f"it ends at line {number}")
    return "\n".join(shown) or "[empty file]"


def _lines(file: IO[bytes], masker: Masker, skip: int) -> Iterator[tuple[bytes, int]]:
    """Yield a window on each masked line, and the line's whole length.

    The window starts after `skip` bytes. It has up to `LINE_BYTES + 1` bytes, which shows if more follows.
    """
    window, length = b"", 0
    for block in masker.stream(iter(lambda: file.read(2**16), b"")):
        if file.tell() > SEARCHED_BYTES:
            raise Mistake("these lines reach past the first GiB; use the shell to read them")
        for newlines, part in enumerate(block.split(b"\n")):
            if newlines:
                yield window, length
                window, length = b"", 0
            window += part[max(skip - length, 0) :][: LINE_BYTES + 1 - len(window)]
            length += len(part)
    if length:
        yield window, length


def _show(window: bytes, length: int, number: int, column: int) -> str:
    if len(window) <= LINE_BYTES:
        return as_text(window.rstrip(b"\r"))
    end = LINE_BYTES
    while end > LINE_BYTES - 3 and window[end] & 0xC0 == 0x80:  # Do not cut a character in two.
        end -= 1
    way_on = f"read on with offset {number} and column {column + end}"
    return f"{as_text(window[:end])} [… line cut: it has {length:,} bytes; {way_on}]"


def _write(path: str, content: str, secrets: Secrets) -> tuple[int, str]:
    """Write a file, and keep its BOM and CRLF line endings, since `read` shows the model neither."""
    if os.path.basename(path) in ("", ".", ".."):
        raise Mistake("it names a directory; give a file's path")
    data, old, kept = content.encode(errors="replace"), b"", []
    with suppress(OSError), open_file(path, "rb") as existing:
        old = existing.read(EDIT_BYTES)
    if is_text(old):  # `read` shows U+FFFD for a byte that is not UTF-8, and the model would write that back.
        check_encoding(old, content)
    check_masks(old, data, secrets)
    if 0 < old.count(b"\n") == old.count(b"\r\n") and b"\r" not in data:
        data = data.replace(b"\n", b"\r\n")
        kept.append("CRLF line endings")
    if old.startswith(BOM_UTF8) and data and not data.startswith(BOM_UTF8):
        data = BOM_UTF8 + data
        kept.append("BOM")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    overwrite(path, data)
    return len(data), f", keeping its {' and '.join(kept)}" if kept else ""


def _edit(path: str, old: str, new: str, replace_all: bool, secrets: Secrets) -> int:
    if not old:
        raise Mistake("the text to replace is empty")
    if old == new:
        raise Mistake("the new text is the same as the old, so nothing would change")
    data = read_for_edit(path, adding=new)
    edited, count = _replace(data, old.encode(), new.encode(), replace_all)
    if not count:
        problem = "the text to replace is not there; it must match exactly, white space included"
        raise Mistake(problem, nearest_match(data, old, secrets))
    check_masks(data, edited, secrets)
    overwrite(path, edited)
    return count


def _replace(data: bytes, old: bytes, new: bytes, replace_all: bool) -> tuple[bytes, int]:
    """Return the edited data and the number of replacements.

    Unless `old` has a carriage return, its newlines match both LF and CRLF, and `new` gets the line ending of
    the place where it is put.
    """
    literal = b"\r" in old or b"\r\n" not in data
    searched = data if literal else data.replace(b"\r\n", b"\n")
    at = searched.find(old)
    if at < 0:
        return data, 0
    # In Shift-JIS, GBK and Big5, a character's second byte can be any ASCII from "0" up.
    if old >= b"0" and not is_utf8(data) and re.search(rb"[\x80-\xff]" + re.escape(old), searched):
        raise Mistake("it is not UTF-8, and the text may begin inside a character; use the shell")
    if not replace_all and searched.find(old, at + 1) >= 0:
        raise Mistake("the text to replace occurs more than once; add lines around it, or set replace_all")
    count = searched.count(old)
    if len(data) + count * (len(new) - len(old)) > 2 * EDIT_BYTES:
        raise Mistake(f"the result would be over {2 * EDIT_BYTES // 2**20} MiB")
    if literal:
        return data.replace(old, new), count

    # These are the offsets in `searched` of the newlines that lost a carriage return.
    shortened = [match.start() - n for n, match in enumerate(re.finditer(b"\r\n", data))]
    with_crlf = new.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
    parts, position, newline = [], 0, -1
    while at >= 0:
        start, end = (offset + bisect_left(shortened, offset) for offset in (at, at + len(old)))
        if newline < start:
            newline = data.find(b"\n", start) % (len(data) + 1)
            ending = newline if newline < len(data) else data.rfind(b"\n")
        parts += [data[position:start], with_crlf if data[ending - 1 : ending] == b"\r" else new]
        position, at = end, searched.find(old, at + len(old))
    return b"".join(parts) + data[position:], count


def _image(path: str) -> Message:
    with open_file(path, "rb") as file:
        data = file.read(IMAGE_BYTES + 1)
    if len(data) > IMAGE_BYTES:
        raise Mistake(f"it is over {IMAGE_BYTES // 2**20} MiB; view a smaller copy")
    for media_type, signature in IMAGE_SIGNATURES.items():
        if re.match(signature, data):
            return {"media_type": media_type, "base64": binascii.b2a_base64(data, newline=False).decode()}
    raise Mistake("it is not a PNG, JPEG, GIF or WebP image")
