"""The patterns of `.gitignore` and `.gitattributes`, rewritten for a folder that leaves its repository."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

_IGNORE_LINE = re.compile(r"(!?)([^#].*?)(/? *)")
_ATTRIBUTES_LINE = re.compile(r"(\s*)([^#\s]\S*)(\s.*)")


def ignores_for(folder: Sequence[str], text: str) -> str:
    """Rewrite an ignore file for a subfolder, so that it ignores the same paths when placed there."""
    return _rewritten(_IGNORE_LINE, folder, text)


def attributes_for(folder: Sequence[str], text: str) -> str:
    return _rewritten(_ATTRIBUTES_LINE, folder, text)


def _rewritten(line_format: re.Pattern[str], folder: Sequence[str], text: str) -> str:
    lines = filter(None, map(line_format.fullmatch, text.removeprefix("\ufeff").splitlines()))
    return "".join(f"{line[1]}{pattern}{line[3]}\n" for line in lines for pattern in _below(line[2], folder))


def _below(pattern: str, folder: Sequence[str]) -> list[str]:
    if "/" not in pattern or not folder:
        return [pattern]
    rests = {tuple(pattern.removeprefix("/").split("/"))}
    for name in folder:
        rests = {rest for parts in rests for rest in _after(parts, name)}
    return sorted("/" + "/".join(rest) for rest in rests if rest)


def _after(parts: tuple[str, ...], name: str) -> Iterator[tuple[str, ...]]:
    """What may be left of a pattern once it has matched the directory `name`."""
    if parts[:1] == ("**",):
        yield parts
        yield from _after(parts[1:], name)
    elif parts and fnmatchcase(name, parts[0]):
        yield parts[1:]
