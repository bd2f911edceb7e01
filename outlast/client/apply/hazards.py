"""Finds what is unsafe to bring into a checkout, or what the person must at least be told about."""

import re
from collections.abc import Callable

from outlast.storage.snapshots.merge.versions import Version

IN_REPOSITORY = "It is part of a git repository, whose settings could run programs"
_PLACEHOLDER = re.compile(rb"\[secret(?::([^\s:/\]]+)(?:/[\w-]+)?:[\w-]+\]|#[0-9a-f]{4})")
_LONGEST_PLACEHOLDER = 512
_MARKERS = re.compile(rb"^<{7} .*\n(?:(?!<{7} ).*\n)*?>{7} ", re.MULTILINE)


def new_secrets(old: Version | None, new: Version | None) -> list[str]:
    """The secrets for which the new version has a placeholder. The store never has their values."""
    found = _placeholders(new)
    return sorted(found) if found and found - _placeholders(old) else []


def _placeholders(version: Version | None) -> set[str]:
    names, tail = set[str](), b""
    for chunk in version.chunks() if version else ():
        data = tail + chunk
        # A binary file has no room for the secret's name.
        names |= {name.decode(errors="replace") or "(unnamed)" for name in _PLACEHOLDER.findall(data)}
        tail = data[-_LONGEST_PLACEHOLDER:]
    return names


def has_new_markers(old: Version | None, new: Version | None) -> bool:
    found = len(_MARKERS.findall(text)) if b"<<<<<<< " in (text := _text(new)) else 0
    return found > 0 and found > len(_MARKERS.findall(_text(old)))


def runs_programs(drivers: list[str]) -> str:
    return f"It would make your git run {', '.join(drivers)}"


def stored_form(kind: str) -> str:
    return f"The task has it as git stores it, since its sandbox lacks your filter {kind}"


def is_repository(directory: str, has: Callable[[str], object]) -> bool:
    """Whether git would take the directory for a bare repository, and so obey the `config` in it."""
    prefix = directory and f"{directory}/"
    return bool(
        has(f"{prefix}HEAD") and any(has(prefix + name) for name in ("objects", "commondir", "config"))
    )


def _text(version: Version | None) -> bytes:
    return (version and version.text()) or b""
