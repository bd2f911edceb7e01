"""What the tools that change files have in common."""

from __future__ import annotations

import os
import stat
from collections import Counter
from contextlib import suppress

from .linux import write_all
from .secrets import MASK, Secrets, as_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

EDIT_BYTES = 64 * 2**20
COMPARED_LINES = 20_000
COMPARED_CHARACTERS = 300
SHOWN_LINES = 20

ABOUT_MASKS = "`[secret]` is only how a secret is shown to you"


class Mistake(ValueError):
    """Something that the model asked for and that cannot be done."""

    def __init__(self, problem: str, help: str = "") -> None:
        super().__init__(f"{problem}.\n{help}".rstrip("\n"))


def explain(error: OSError | ValueError, path: str, directory: str) -> str:
    """Describe an error for the model. `path` is as the model gave it, relative to `directory`."""
    if isinstance(error, Mistake):
        return str(error)
    hint = _in_a_project(path, directory) if isinstance(error, FileNotFoundError) else ""
    return f"{getattr(error, 'strerror', None) or error}.{hint}"


def _in_a_project(path: str, directory: str) -> str:
    """A hint if a subdirectory has the file. Models often give a path from the top of their repository."""
    with suppress(OSError):
        for name in sorted(os.listdir(directory)):
            if os.path.isfile(f"{directory}/{name}/{path}"):
                return f" Paths start at {directory}. Do you mean {name}/{path}?"
    return ""


def open_file(path: str, mode: str) -> IO[bytes]:
    """Open a regular file. Anything else could block or never end."""
    if os.path.exists(path):
        found = os.stat(path).st_mode
        if not stat.S_ISREG(found):
            raise Mistake("it is a directory" if stat.S_ISDIR(found) else "it is not a regular file")
    return open(path, mode, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK, 0o666))


def read_whole(path: str) -> bytes:
    with open_file(path, "rb") as file:
        data = file.read(EDIT_BYTES + 1)
    if len(data) > EDIT_BYTES:
        raise Mistake(f"it is over {EDIT_BYTES // 2**20} MiB; use the shell to change it")
    return data


def read_for_edit(path: str, adding: str) -> bytes:
    data = read_whole(path)
    if b"\0" in data:
        raise Mistake("it is binary or UTF-16; use the shell to change it")
    check_encoding(data, adding)
    return data


def is_utf8(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data


def check_encoding(data: bytes, adding: str) -> None:
    if not adding.isascii() and not is_utf8(data):
        raise Mistake("it is not UTF-8, so only ASCII can be put in; use the shell to change it")


def overwrite(path: str, data: bytes) -> None:
    """Write in place, so that the mode, the owner and hard links stay. On a full disk, nothing changes."""
    existed = os.path.lexists(path)
    try:
        file = open_file(path, "r+b" if os.path.exists(path) else "wb")
    except PermissionError:  # Some bucket mounts can only replace a file whole.
        file = open_file(path, "wb")
    with file:
        fd = file.fileno()
        before, size = os.fstat(fd), os.lseek(fd, 0, os.SEEK_END)
        try:
            write_all(fd, data[size:])  # Write the part that needs new room first.
        except OSError:
            with suppress(OSError):
                os.ftruncate(fd, size)
                os.utime(fd, ns=(before.st_atime_ns, before.st_mtime_ns))
                if not existed:
                    os.unlink(path)
            raise
        if size:
            os.lseek(fd, 0, os.SEEK_SET)
            write_all(fd, data[:size])
            os.ftruncate(fd, len(data))


def check_masks(old: bytes, new: bytes, secrets: Secrets) -> None:
    """Refuse to write a secret's mask where its value is meant."""
    if secrets and new.count(MASK) > old.count(MASK):
        raise Mistake(
            f"not written, since {ABOUT_MASKS} and the file would lose the real value",
            "Edit only the text around it, or write the secret's variable from the shell.",
        )


def nearest_match(data: bytes, wanted: str, secrets: Secrets) -> str:
    """Shows the lines of a file that are most like `wanted`, if any are."""
    if secrets and MASK.decode() in wanted:
        return f"{ABOUT_MASKS}, so leave it out of the text to match."
    lines = secrets.masker().mask(as_text(data)).lstrip("\ufeff").replace("\r\n", "\n").split("\n")
    sought = wanted.strip("\r\n").split("\n")
    start = _most_alike(list(map(_squeezed, lines)), list(map(_squeezed, sought)))
    if start is None:
        return ""
    shown = enumerate(lines[start : start + min(len(sought), SHOWN_LINES)], start + 1)
    listing = "\n".join(f"{number}\t{line[:COMPARED_CHARACTERS]}" for number, line in shown)
    return f"The nearest match is at line {start + 1}:\n{listing}"


def _most_alike(lines: list[str], sought: list[str]) -> int | None:
    """The index of the line where `sought` fits best.

    That is where most lines are equal. If none are, it is where the longest sought line has its closest
    match.
    """
    places = {line: place for place, line in enumerate(sought) if line}
    votes = Counter(number - places[line] for number, line in enumerate(lines) if line in places)
    if votes:
        return max(votes.most_common(1)[0][0], 0)
    from difflib import get_close_matches

    longest = max(sought, key=len)
    starts = [line[:COMPARED_CHARACTERS] for line in lines[:COMPARED_LINES]]
    alike = [number for number, line in enumerate(lines) if longest and longest in line] or [
        starts.index(line) for line in get_close_matches(longest[:COMPARED_CHARACTERS], starts, n=1)
    ]
    return max(alike[0] - sought.index(longest), 0) if alike else None


def _squeezed(line: str) -> str:
    return "".join(line.split())
