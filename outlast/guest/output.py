"""A command's output on its way to the model: shown live, kept in a file, and cut."""

from __future__ import annotations

import codecs
import os
import threading
from contextlib import suppress

from .linux import write_all
from .secrets import as_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

SHOWN_BYTES = 16_000
KEPT_BYTES = 32 * 2**20
LIVE_BYTES = 64 * 2**10
LIVE_INTERVAL_S = 0.05


class OutputStream:
    """The latest output of an operation, for any number of readers. A slow reader misses some of it."""

    def __init__(self) -> None:
        self._latest = b""
        self._total = 0
        self._changed = threading.Condition()
        self._finished = threading.Event()

    def add(self, data: bytes) -> None:
        with self._changed:
            self._latest = (self._latest + data)[-LIVE_BYTES:]
            self._total += len(data)
            self._changed.notify_all()

    def finish(self) -> None:
        with self._changed:
            self._finished.set()
            self._changed.notify_all()

    def follow(self) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        seen, finished = 0, False
        while not finished:
            with self._changed:
                while self._total == seen and not self._finished.is_set():
                    self._changed.wait()
                finished, latest = self._finished.is_set(), self._latest
                fresh, seen = self._total - seen, self._total
            gap = "\n[…]\n" if fresh > len(latest) else ""
            text = decoder.decode(latest[max(0, len(latest) - fresh) :], finished)
            if text:
                yield gap + text.replace("\0", "\ufffd")
            self._finished.wait(LIVE_INTERVAL_S)


class Capture:
    """Keeps the start and the end of the output in memory. Output too long to show also goes to a file."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd: int | None = None
        self._head = self._tail = b""
        self._total = self._kept = 0

    def add(self, data: bytes) -> None:
        if self._total + len(data) > SHOWN_BYTES:
            self._keep(self._head + data if self._total <= SHOWN_BYTES else data, self._total > SHOWN_BYTES)
        self._head += data[: SHOWN_BYTES - len(self._head)]
        self._tail = (self._tail + data)[-SHOWN_BYTES:]
        self._total += len(data)

    def finish(self) -> str:
        head, tail = as_text(self._head).encode(), as_text(self._tail).encode()
        if self._total <= SHOWN_BYTES:
            if len(head) <= SHOWN_BYTES:
                return head.decode()
            self._keep(self._head, False)  # Binary output grows when it is made into text.
        if self._fd is not None:
            os.close(self._fd)
        if self._kept == self._total:
            rest = f"All of it is in {self._path}"
        elif self._kept:
            rest = f"The first {self._kept:,} (the limit is {KEPT_BYTES // 2**20} MiB) are in {self._path}"
        else:
            rest = "There was no room to keep the rest"
        half = SHOWN_BYTES // 2
        start, end = head[:half].decode(errors="ignore"), tail[-half:].decode(errors="ignore")
        return f"{start}\n[… output cut: {self._total:,} bytes in all. {rest} …]\n{end}"

    def _keep(self, data: bytes, continued: bool) -> None:
        if continued and self._kept < self._total:
            return
        data = data[: KEPT_BYTES - self._kept]
        with suppress(OSError):
            if self._fd is None:
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            write_all(self._fd, data)
            self._kept += len(data)
