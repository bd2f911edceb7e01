"""The stored workspace behind a tool's `ctx.files`."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import NoReturn, TypeVar

from outlast.core.errors import Outage
from outlast.storage.snapshots import Snapshot, Snapshots, TreeEntry

RETRY_S = 1

T = TypeVar("T")


class StoredWorkspace:
    """The workspace as the calls before this one leave it. Blocking.

    A call that runs in parallel waits here until the earlier calls are committed, so that no update to a
    shared file is lost. An outage of the store is waited out too, since the tool must not be started again.
    """

    def __init__(
        self, snapshots: Snapshots, task: str, base: Snapshot | Callable[[], Awaitable[Snapshot]]
    ) -> None:
        self._snapshots, self._task, self._base = snapshots, task, base
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self.closed = False

    def entry(self, path: str) -> TreeEntry | None:
        return self._patiently(lambda base: self._snapshots.entry(base, path))

    def entries(self) -> Mapping[str, TreeEntry]:
        return self._patiently(self._snapshots.entries)

    def read(self, path: str) -> bytes:
        return self._patiently(lambda base: b"".join(self._snapshots.read(base, path)))

    def write(self, files: Mapping[str, bytes | None]) -> Snapshot:
        return self._patiently(lambda base: self._snapshots.write_files(self._task, base, files))

    def _patiently(self, action: Callable[[Snapshot], T]) -> T:
        if threading.get_ident() == self._loop_thread:
            raise RuntimeError("`ctx.files` blocks; in an async function, use `await ctx.files.aio.…`")
        while not self.closed:
            try:
                if isinstance(self._base, Snapshot):
                    return action(self._base)
                with suppress(TimeoutError):
                    turn = asyncio.wait_for(self._base(), RETRY_S)
                    self._base = asyncio.run_coroutine_threadsafe(turn, self._loop).result()
            except Outage:
                time.sleep(RETRY_S)
        raise RuntimeError("The call has ended")


class TooEarly(BaseException):
    """A call that was started in parallel must run in order.

    A callback's `except Exception` cannot catch this.
    """


class NotYet:
    """The workspace that the callbacks of a parallel call get.

    If one reads a file, the call runs in order.
    """

    def entry(self, path: str) -> NoReturn:
        raise TooEarly

    def entries(self) -> NoReturn:
        raise TooEarly

    def read(self, path: str) -> NoReturn:
        raise TooEarly
