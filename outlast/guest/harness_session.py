"""Keeps a harness's session in the home, as it was at the harness's last request.

The harness writes to a directory that no checkpoint holds. At each request, what it has added to a log is
copied into the home as a new small file. So a step sends and stores only its own lines, in the same write as
its checkpoint, and a harness that is stopped later starts again from that request.
"""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress

SAVED = ".outlast/session"
"""A path in the home. It has a directory for each file of the session, which holds that file's pieces."""
WAIT_S = 2
"""How long a harness may take to write a request to its session. Some requests are never written."""


class HarnessSession:
    def __init__(self, home: str, state_dir: str, request_mark: str) -> None:
        self._saved, self._live = os.path.join(home, SAVED), os.path.join(state_dir, "session")
        self._request_mark = request_mark.encode()
        self._copied: dict[str, tuple[int, int]] = {}
        """For each file, the number of bytes that are saved, and its modification time at that save."""
        self._at_last_request = self._copied
        """The same for what the harness had written by its last request, saved or not."""

    def forget(self) -> None:
        shutil.rmtree(self._saved, ignore_errors=True)

    def restore(self, place: str) -> bool:
        """Make the saved session appear at `place`. False if there is none."""
        shutil.rmtree(self._live, ignore_errors=True)
        os.makedirs(self._live)
        for directory, _, pieces in os.walk(self._saved):
            if pieces:
                path = os.path.join(self._live, os.path.relpath(directory, self._saved))
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path, "wb") as file:
                    file.writelines(_read(os.path.join(directory, piece), 0) for piece in sorted(pieces))
        self._copied = self._at_last_request = self._files()
        os.makedirs(os.path.dirname(place), exist_ok=True)
        shutil.rmtree(place, ignore_errors=True)
        with suppress(FileNotFoundError):
            os.unlink(place)
        os.symlink(self._live, place)
        return bool(self._copied)

    def wait_for_request(self) -> None:
        """Let a harness that writes its session late catch up with the request that it has sent."""
        deadline = time.monotonic() + WAIT_S
        while self._request_mark and not self._has_new_request() and time.monotonic() < deadline:
            time.sleep(0.002)
        self._at_last_request = self._files()

    def save(self) -> None:
        files = self._files()
        for name in self._copied.keys() - files.keys():
            shutil.rmtree(os.path.join(self._saved, name), ignore_errors=True)
        self._copied = {name: self._save(name, *facts) for name, facts in files.items()}

    def _has_new_request(self) -> bool:
        for name in self._files():
            added = _read(os.path.join(self._live, name), self._at_last_request.get(name, (0, 0))[0])
            if self._request_mark in added and added.endswith(b"\n"):
                return True
        return False

    def _save(self, name: str, size: int, mtime_ns: int) -> tuple[int, int]:
        directory, copied = os.path.join(self._saved, name), self._copied.get(name)
        is_log, is_there = name.endswith(".jsonl"), os.path.isdir(directory)
        if is_there and copied == (size, mtime_ns):
            return size, mtime_ns
        start = copied[0] if copied and is_log and is_there and size >= copied[0] else 0
        if not start:
            shutil.rmtree(directory, ignore_errors=True)
            os.makedirs(directory)
        added = _read(os.path.join(self._live, name), start)
        added = added[: added.rfind(b"\n") + 1] if is_log else added
        if added or not start:
            # A piece is named by its number, not its offset, since a rotated secret can change a piece's
            # size.
            with open(os.path.join(directory, f"{len(os.listdir(directory)):08d}"), "wb") as piece:
                piece.write(added)
        return start + len(added), mtime_ns

    def _files(self) -> dict[str, tuple[int, int]]:
        files = {}
        for directory, _, names in os.walk(self._live):
            for path in (os.path.join(directory, name) for name in names):
                with suppress(OSError):
                    if os.path.isfile(path):
                        status = os.stat(path)
                        files[os.path.relpath(path, self._live)] = status.st_size, status.st_mtime_ns
        return files


def _read(path: str, start: int) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(start)
        return file.read()
    return b""
