"""Which app each task of this home belongs to, and which apps are being served on its task queue.

An app is named by its file's absolute path, by its module's name, or by `GENERAL`.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from outlast.core.settings import Settings

GENERAL = ""


def name_of(source: str | None) -> str:
    return os.path.abspath(source) if source and source.endswith(".py") else source or GENERAL


def shown(app: str) -> str:
    return app or "the general agent"


class Apps:
    def __init__(self, settings: "Settings") -> None:
        self._home, self._queue = settings.home, settings.task_queue
        self._served = f"served/{_digest(self._queue)}"

    def remember(self, task: str, app: str) -> None:
        self._file("tasks", task).write_bytes(os.fsencode(app))

    def of(self, task: str) -> str | None:
        file = self._file("tasks", task)
        return os.fsdecode(file.read_bytes()) if file.exists() else None

    @contextmanager
    def serving(self, app: str) -> Iterator[None]:
        """The kernel drops the lock when its holder dies, so a killed worker is not counted."""
        file = self._file(self._served, app)
        file.write_bytes(os.fsencode(app))
        with file.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            yield

    def served(self) -> list[str]:
        files = self._home.glob(f"apps/{self._served}/*")
        return [os.fsdecode(file.read_bytes()) for file in files if _is_held(file)]

    def has_worker(self) -> bool:
        from outlast.temporal.identity import has_worker

        return has_worker(self._home, self._queue)

    def _file(self, kind: str, key: str) -> Path:
        directory = self._home / "apps" / kind
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return directory / _digest(key)


def _digest(key: str) -> str:
    return hashlib.sha256(os.fsencode(key)).hexdigest()[:32]


def _is_held(file: Path) -> bool:
    with file.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
