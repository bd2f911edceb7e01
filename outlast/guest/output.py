"""A command's output on its way to the model: masked, then shown live, kept in a file, and cut."""

from __future__ import annotations

import codecs
import json
import os
import re
import threading
from contextlib import suppress

from .linux import write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable, Iterator

MASK = b"[secret]"
SECRET_LINE_CHARACTERS = 16
SHOWN_BYTES = 16_000
KEPT_BYTES = 32 * 2**20
LIVE_BYTES = 64 * 2**10
LIVE_INTERVAL_S = 0.05


def as_text(data: bytes) -> str:
    return data.decode(errors="replace").replace("\0", "\ufffd")


def spellings(secret: str) -> list[str]:
    """The ways in which programs commonly print a value: quoted, escaped, in a URL, or line by line."""
    secret = secret.strip()
    if re.fullmatch(r"[\w.~-]*", secret, re.ASCII):
        return [secret]
    from urllib.parse import quote  # Slow to import, and most tokens need no quoting.

    lines = [line.strip() for line in secret.splitlines() if len(line.strip()) >= SECRET_LINE_CHARACTERS]
    quoted = [json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, safe="", errors="surrogateescape")]
    in_shell = [re.sub(r'(["$`\\])', r"\\\1", secret), secret.replace("'", "'\\''")]
    return sorted({secret, *lines, *quoted, *in_shell})


class Masker:
    """Masks a stream, holding back whatever may turn out to be the start of a secret."""

    def __init__(self, secrets: Iterable[str]) -> None:
        # Longest first, since one secret may contain another.
        self._secrets = sorted({os.fsencode(secret) for secret in secrets if secret}, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets)))
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        if not self._secrets:
            return data
        data = self._held + data
        undecided = self._undecided(data, 0)
        parts, position = [], 0
        for match in self._pattern.finditer(data):
            if match.start() >= undecided:
                break
            parts += [data[position : match.start()], MASK]
            position = match.end()
            if position > undecided:
                undecided = self._undecided(data, position)
        self._held = data[undecided:]
        return b"".join(parts) + data[position:undecided]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self._pattern.sub(MASK, held) if held else b""

    def mask(self, text: str) -> str:
        data = text.encode(errors="replace")
        return as_text(self._pattern.sub(MASK, data) if self._secrets else data)

    def _undecided(self, data: bytes, start: int) -> int:
        """Where the longest tail of `data` begins that more bytes could make into a secret."""
        earliest = len(data)
        for secret in self._secrets:
            at = data.find(secret[:1], max(start, len(data) - len(secret) + 1), earliest)
            while at >= 0 and not secret.startswith(data[at:]):
                at = data.find(secret[:1], at + 1, earliest)
            if at >= 0:
                earliest = at
        return earliest


class OutputStream:
    """The latest output of an operation, for any number of followers. A slow one misses some."""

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
    """Keeps the start and the end in memory and, once that is not everything, the rest in a file."""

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
