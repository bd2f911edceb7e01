"""Paths in a workspace and in a bucket. The workspace's root is the empty path."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from outlast.core.errors import OutlastError
from outlast.core.text import preview

MAX_NAME_BYTES = 255
MAX_PATH_LENGTH = 4095
MAX_LISTED = 8


def shown(path: object) -> str:
    """Any name, quoted and shortened so that it is safe in one line of a message."""
    return preview(repr(str(path) or "."), 300)


def quoted(path: str) -> str:
    """The path, in quotes if it could be mistaken for a comment, a new line or markup."""
    if re.fullmatch(r"[\w.+@=,~/-]+", path):
        return path
    text = json.dumps(path, ensure_ascii=not path.isprintable())
    return text.replace("<", "\\u003c").replace("`", "\\u0060")


def listed(paths: Sequence[str]) -> str:
    """The first few paths, for one line of a message."""
    more = len(paths) - MAX_LISTED
    return ", ".join(map(quoted, paths[:MAX_LISTED])) + (f" and {more:,} more" if more > 0 else "")


def normalize(path: str) -> str:
    """`path` without `.` and spare slashes. Refuses one that could lead out of the workspace."""
    if len(path) > MAX_PATH_LENGTH:
        raise invalid(f"{shown(path)} is longer than {MAX_PATH_LENGTH:,} characters.")
    names = [name for name in path.split("/") if name not in ("", ".")]
    if not path or path.startswith("/") or ".." in names:
        raise invalid(f"{shown(path)} is not inside the workspace. Give a relative path without '..'.")
    if "\0" in path or any(len(name.encode(errors="replace")) > MAX_NAME_BYTES for name in names):
        raise invalid(f"{shown(path)} has a name that is too long or holds a NUL.")
    return "/".join(names)


def is_plain(path: str) -> bool:
    """Whether `path` is normal already, and below the root."""
    try:
        return normalize(path) == path
    except OutlastError:
        return False


def join(parent: str, child: str) -> str:
    return f"{parent}/{child}" if parent and child else parent or child


def within(path: str, directory: str) -> bool:
    """Whether `path` is `directory` or lies below it."""
    return not directory or path == directory or path.startswith(f"{directory}/")


def parents(path: str) -> Iterator[str]:
    """The directories above `path`, from the top down, without the root."""
    return (path[: slash.start()] for slash in re.finditer("/", path))


def matches(root: Path, pattern: str) -> list[str]:
    """What a path or a glob pattern names inside a local directory."""
    if pattern.startswith("/") or ".." in pattern.split("/"):
        return []
    if os.path.lexists(root / pattern):
        return [pattern]
    return glob.glob(pattern, root_dir=root, recursive=True, include_hidden=True)


def split_s3(url: str) -> tuple[str, str]:
    """The bucket and the key or prefix, taken literally as the AWS command line takes them."""
    match = re.fullmatch(r"s3://([A-Za-z0-9][A-Za-z0-9._-]*)(?:/(.*))?", url)
    if not match:
        raise invalid("An S3 address has the form s3://bucket/prefix, with no keys in it.")
    return match[1], match[2] or ""


def split_s3_folder(url: str) -> tuple[str, str]:
    """The bucket and a prefix that is empty or ends in `/`."""
    bucket, key = split_s3(url)
    folder = key.removesuffix("/")
    if key and not is_plain(folder):
        raise invalid(f"{shown(url)} has an empty, '.' or '..' part. Spell the prefix out.")
    return bucket, folder and f"{folder}/"


def clash(path: str, cause: str) -> OutlastError:
    return OutlastError("manifest_clash", f"{shown(path)} {cause}. Give one of them another path.")


def invalid(message: str) -> OutlastError:
    return OutlastError("bad_manifest", message)


def missing(message: str) -> OutlastError:
    return OutlastError("missing_source", message)
