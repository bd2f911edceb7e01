"""A store in a local directory: one file an object."""

import errno
import os
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from outlast.core.errors import Outage, OutlastError
from outlast.storage.stores.base import StoredObject
from outlast.storage.stores.keys import check_folder, check_key

UNFINISHED = "\\unfinished"
"""The folder of writes in progress. No key has a backslash, so none can name it."""

LASTING = {
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.ENAMETOOLONG,
    errno.ENOTSUP,
}


class DirectoryStore:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.url = str(self.root)

    def get(self, key: str) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError, IsADirectoryError):
            return (self.root / check_key(key)).read_bytes()
        return None

    def exists(self, key: str) -> bool:
        with self._errors(), suppress(FileNotFoundError):
            return stat.S_ISREG((self.root / check_key(key)).stat().st_mode)
        return False

    def put(self, key: str, data: bytes) -> None:
        self._write(key, data, os.replace)

    def create(self, key: str, data: bytes) -> bool:
        # Unlike a rename, a link fails if the name is taken.
        return self._write(key, data, os.link)

    def list(self, prefix: str, *, after: str = "", limit: int | None = None) -> Iterator[StoredObject]:
        with self._errors():
            yield from islice(self._walk(check_folder(prefix), after), limit)

    def folders(self, prefix: str) -> Iterator[str]:
        with self._errors():
            for name in self._names(check_folder(prefix)):
                # As in a bucket, a folder exists only while it holds an object.
                if name.endswith("/") and any(self._walk(prefix + name, "")):
                    yield name[:-1]

    def delete(self, keys: Iterable[str]) -> None:
        with self._errors():
            for key in keys:
                path = self.root / check_key(key)
                path.unlink(missing_ok=True)
                with suppress(OSError):
                    while (path := path.parent) != self.root:
                        path.rmdir()

    def _write(self, key: str, data: bytes, publish: Callable[[str, Path], None]) -> bool:
        path = self.root / check_key(key)
        with self._errors():
            _make_folder(self.root / UNFINISHED)
            descriptor, draft = tempfile.mkstemp(dir=self.root / UNFINISHED)
            try:
                with open(descriptor, "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(descriptor)
                return _publish(draft, path, publish)
            finally:
                Path(draft).unlink(missing_ok=True)

    def _names(self, prefix: str) -> Iterable[str]:
        """What a folder holds, with `/` after each folder, which makes this the order of whole keys."""
        with suppress(FileNotFoundError), os.scandir(self.root / prefix) as found:
            return sorted(item.name + "/" * item.is_dir() for item in found if item.name != UNFINISHED)
        return ()

    def _walk(self, prefix: str, after: str) -> Iterator[StoredObject]:
        for name in self._names(prefix):
            key = prefix + name
            if key.endswith("/"):
                if key > after or after.startswith(key):
                    yield from self._walk(key, after)
            elif key > after:
                with suppress(FileNotFoundError):
                    found = (self.root / key).stat()
                    yield StoredObject(key, found.st_size, datetime.fromtimestamp(found.st_mtime, UTC))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"The store {self.url} cannot be used ({error.strerror})"
            if error.errno in LASTING:
                raise OutlastError(
                    "store_refused", f"{cause}: set OUTLAST_STORE to a directory that you can write to."
                ) from error
            raise Outage("store_outage", f"{cause}.") from error


def _publish(draft: str, path: Path, publish: Callable[[str, Path], None]) -> bool:
    while True:
        try:
            _make_folder(path.parent)
            publish(draft, path)
            created = True
        except FileExistsError:
            created = False
        except FileNotFoundError:
            if os.path.exists(draft) and not any(p.is_symlink() and not p.exists() for p in path.parents):
                continue  # A delete pruned the folder while it was empty.
            raise
        # Also for the loser, who goes on to rely on the winner's object.
        with suppress(FileNotFoundError):
            _sync(path.parent)
        return created


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        with suppress(FileExistsError):
            path.mkdir(mode=0o700)
        _sync(path.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
