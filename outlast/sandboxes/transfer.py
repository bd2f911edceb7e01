"""Turns changes into the guest's items and back, on a thread that may block."""

import asyncio
import contextvars
import re
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar, get_args

from outlast.core.errors import OutlastError
from outlast.guest import wire
from outlast.sandboxes.frames import Frame, garbage
from outlast.sandboxes.operations import Environment
from outlast.sandboxes.provider import SandboxLost
from outlast.storage.snapshots.changes import CHUNK_BYTES, Change, Kind

T = TypeVar("T")
Item = tuple[Any, bytes]

MAX_PATH_BYTES = 4096
_KINDS = get_args(Kind)
_FIELD_TYPES = [str, str, int, int, int, str, str]
_NO_NAMES = frozenset(("", ".", ".."))
_DIGEST = re.compile("[0-9a-f]{64}")


class Bridge:
    """Runs blocking work that calls back into the event loop, one call at a time.

    The work has a thread of its own. In a shared pool, transfers that wait for their channels could take
    every thread that those channels need.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._abandoned = False
        self._waiting: Future[Any] | None = None

    async def run(self, work: Callable[[], T]) -> T:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()

        def main() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(main,), name="outlast-transfer", daemon=True).start()
        try:
            return await asyncio.wrap_future(result)
        finally:
            with self._lock:
                self._abandoned = True
                if self._waiting:
                    self._waiting.cancel()

    def wait(self, call: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self._abandoned:
                call.close()
                raise SandboxLost("The transfer was abandoned.")
            self._waiting = waiting = asyncio.run_coroutine_threadsafe(call, self._loop)
        return waiting.result()


def encode(tree: str, changes: Iterable[Change], environment: Environment) -> Iterator[Item]:
    files = total = 0
    max_files, max_bytes = environment.max_files, environment.max_bytes
    for change in changes:
        path, kind, mode, mtime_ns, size, target, link_group, content = change
        size = size if kind == "file" else 0
        files, total = files + (kind != "gone"), total + size
        try:
            wire.check_limits(tree, files, total, max_files, max_bytes)
        except wire.Refusal as refusal:
            raise OutlastError(refusal.kind, str(refusal)) from None
        if not _is_path(path):
            raise OutlastError("restore_failed", f"{path[:200]!r} is not a path in the workspace.")
        item = [path, kind, mode, mtime_ns, size, target, link_group]
        if size <= CHUNK_BYTES:
            match content:
                case (bytes() as whole,) if len(whole) == size:  # This is the usual form of a small file.
                    yield item, whole
                case _:
                    yield item, b"".join(_content(change)) if kind == "file" else b""
            continue
        yield item, b""
        for chunk in wire.in_chunks(_content(change)):
            yield len(chunk), chunk


def _content(change: Change) -> Iterator[bytes]:
    size = 0
    for part in change.content:
        if isinstance(part, str):
            raise TypeError("A sandbox needs a chunk's bytes, not its hash.")
        size += len(part)
        if size > change.size:
            break
        yield part
    if size != change.size:
        raise OutlastError("restore_failed", f"The content of {change.path!r} does not have its stated size.")


def decode(frames: Iterable[Frame]) -> Iterator[Change]:
    items = (item for frame in frames for item in _items(frame))
    for item, data in items:
        if not _is_change(item):
            raise garbage("a change is malformed")
        if item[4] <= CHUNK_BYTES:
            yield Change._make([*item, (data,) if data else ()])
            continue
        chunks = _Chunks(item[4], items)
        yield Change._make([*item, chunks])
        for _ in chunks:  # Skip whatever the caller did not read.
            pass


class _Chunks(Iterator[bytes | str]):
    def __init__(self, size: int, items: Iterator[Item]) -> None:
        self._left = size
        self._items = items

    def __next__(self) -> bytes | str:
        if not self._left:
            raise StopIteration
        length = min(self._left, CHUNK_BYTES)
        item, data = next(self._items, (None, b""))
        if isinstance(item, str) and _DIGEST.fullmatch(item):
            self._left -= length
            return item
        if item != length:
            raise garbage("a file's chunks do not add up to its size")
        self._left -= length
        return data


def _items(frame: Frame) -> list[Item]:
    try:
        items = list(wire.unbatch(frame.message, frame.data))
    except (LookupError, TypeError, ValueError):
        items = []
    if not items:
        raise garbage("a batch of changes is malformed")
    return items


def _is_change(item: object) -> bool:
    if not isinstance(item, list) or list(map(type, item)) != _FIELD_TYPES:
        return False
    path, kind, mode, mtime_ns, size, target, group = item
    return (
        _is_path(path)
        and kind in _KINDS
        and 0 <= mode <= 0o7777
        and abs(mtime_ns) < 2**94
        and (0 <= size < 2**63 if kind == "file" else size == 0 and not group)
        and (_is_name(target) if kind == "symlink" else not target)
        and (not group or (len(group) <= 256 and _is_name(group)))
    )


def _is_path(path: str) -> bool:
    return _is_name(path) and _NO_NAMES.isdisjoint(path.split("/"))


def _is_name(text: str) -> bool:
    """Whether the text is the canonical spelling of bytes that a file system would accept."""
    if text.isascii():
        return 0 < len(text) <= MAX_PATH_BYTES and "\0" not in text
    try:
        raw = text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return False
    return (
        0 < len(raw) <= MAX_PATH_BYTES and b"\0" not in raw and raw.decode(errors="surrogateescape") == text
    )
