"""What tests download once, and keep in the user's cache directory."""

import tempfile
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path


def cached(name, make):
    """The cached file or directory `name`. If it is missing, `make(scratch)` makes it and returns its path.

    It is moved into place whole and under a lock, so neither a killed run nor a parallel one leaves a part.
    """
    path = user_cache_path("outlast") / "tests" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                make(Path(scratch)).rename(path)
    return path
