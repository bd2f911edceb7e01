"""Where a task's objects are kept."""

import re

from outlast.core.errors import OutlastError
from outlast.core.text import digest

TASKS = "tasks/"
_COUNTDOWN = 9_999_999_999


def task_prefix(task: str) -> str:
    """The task's folder. Any id is safe: the hash tells ids apart, and the rest is for people to read."""
    return f"{TASKS}{readable_name(task) or 'task'}-{digest(task, 16)}/"


def readable_name(task: str) -> str:
    """How the task's folder starts. That of a prefix of the id is a prefix of it."""
    return re.sub(r"[^a-z0-9_-]+", "-", task.lower())[:40].strip("-")


def countdown_name(number: int) -> str:
    """The last part of a numbered key. Names count down, so that one short listing finds the newest."""
    return f"{_COUNTDOWN - number:010d}"


def number_in(key: str) -> int:
    """The number of a key that ends with a `countdown_name`."""
    return _COUNTDOWN - int(key.rpartition("/")[2])


def check_key(key: str) -> str:
    """Refuses a key that some store would read as another one, or as a place outside itself."""
    parts = key.split("/")
    if (
        not key.isprintable()
        or "\\" in key
        or any(p in ("", ".", "..") or len(p.encode()) > 255 for p in parts)
    ):
        raise OutlastError("bad_key", f"{key[:200]!r} is no key: join plain names with single slashes.")
    return key


def check_folder(prefix: str) -> str:
    """Refuses a prefix that is neither empty nor a key followed by `/`."""
    if prefix and check_key(prefix.removesuffix("/")) == prefix:
        raise OutlastError("bad_key", f"{prefix[:200]!r} is no folder: end it with a slash.")
    return prefix
