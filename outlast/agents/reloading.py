"""Loads an app again once its Python files have changed, so that a worker runs the code on disk."""

import importlib
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from outlast.agents.app import App

_NOT_THE_USERS = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))


class ReloadingApp:
    def __init__(self, load: Callable[[], App], reads: Path | None = None) -> None:
        """`reads` is a file other than its code that the app is made from."""
        self._load, self._reads = load, reads
        self._read_version = reads and _written(reads)
        self._foreign = set(sys.modules)
        self._files: dict[str, tuple[str, int | None]] = {}
        """Each of the app's modules: its file, and when that was written."""
        self._modules_seen = 0
        self._signal: Callable[[], float] = time.monotonic
        self._signal_seen = 0.0
        started = time.time()
        self.app = load()
        self._track_new_modules(started)

    def look_only_after(self, signal: Callable[[], float]) -> None:
        """Ignore edits until `signal` returns a new value."""
        self._signal, self._signal_seen = signal, signal()

    def is_stale(self) -> bool:
        if (signal := self._signal()) == self._signal_seen:
            return False
        self._track_new_modules(time.time())  # A tool may import more of them.
        if self._reads and _written(self._reads) != self._read_version:
            return True
        if any(_written(file) != written for file, written in self._files.values()):
            return True
        self._signal_seen = signal
        return False

    def reload(self) -> App:
        """Load the app again. If this raises, `is_stale` stays true."""
        started = time.time()
        self._track_new_modules(started)
        for name, (file, _) in self._files.items():
            self._files[name] = (file, -1)
            # Python trusts compiled code whose source has the same size and was written in the same second.
            if cached := getattr(sys.modules.pop(name, None), "__cached__", None):
                with suppress(OSError):
                    os.unlink(cached)
        importlib.invalidate_caches()
        self._modules_seen = 0
        read_version = self._reads and _written(self._reads)
        self.app, self._read_version = self._load(), read_version
        self._files, self._modules_seen = {}, 0
        self._track_new_modules(started)
        return self.app

    def _track_new_modules(self, read_at: float) -> None:
        if self._modules_seen == len(sys.modules):
            return
        modules = sys.modules.copy()
        self._modules_seen = len(modules)
        for name in modules.keys() - self._foreign - self._files.keys():
            file = getattr(modules[name], "__dict__", {}).get("__file__") or ""
            if file.endswith(".py") and _is_the_users(file):
                written = _written(file)
                # A file that was saved while the app loaded may have been read before the save.
                is_doubtful = written and read_at < written / 1e9 < time.time()
                self._files[name] = (file, -1 if is_doubtful else written)
            else:
                self._foreign.add(name)


def _is_the_users(file: str) -> bool:
    path = Path(file)
    return not any(map(path.is_relative_to, _NOT_THE_USERS)) and "site-packages" not in path.parts


def _written(file: str | Path) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None
