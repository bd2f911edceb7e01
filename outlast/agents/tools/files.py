"""The workspace as a function tool sees it: the last checkpoint, under the call's own writes."""

import errno
import os
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Protocol

from outlast.agents.tools.threads import in_own_thread
from outlast.sandboxes.provider import WORKSPACE

if TYPE_CHECKING:
    from outlast.storage.snapshots import TreeEntry

_MAX_LINKS = 40


class Stored(Protocol):
    def entry(self, path: str) -> "TreeEntry | None": ...
    def entries(self) -> "Mapping[str, TreeEntry]": ...
    def read(self, path: str) -> bytes: ...


class Files:
    """Needs no sandbox. Writes are committed with the call's result, and dropped if the tool raises.

    The methods block, so an async tool uses `files.aio`. `Files()` is an empty workspace in memory.
    """

    def __init__(self, stored: Stored | None = None, mounts: Sequence[str] = ()) -> None:
        self._stored, self._mounts = stored, mounts
        self.written: dict[str, bytes | None] = {}
        """New contents by path. None removes."""

    @property
    def aio(self) -> "AsyncFiles":
        return AsyncFiles(self)

    def read_bytes(self, path: str) -> bytes:
        resolved = self._resolve(path)
        if (written := self.written.get(resolved)) is not None:
            return written
        entry = self._entry(resolved)
        if entry is None or entry.kind != "file" or not self._stored:
            raise FileNotFoundError(errno.ENOENT, "No such file in the workspace", path)
        return self._stored.read(resolved)

    def read_text(self, path: str) -> str:
        return self.read_bytes(path).decode("utf-8-sig")

    def write_bytes(self, path: str, data: bytes) -> None:
        resolved = self._resolve(path)
        if self._is_directory(resolved):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self.written[resolved] = bytes(data)

    def write_text(self, path: str, text: str) -> None:
        self.write_bytes(path, text.encode())

    def remove(self, path: str) -> None:
        """Remove a file or a symlink."""
        resolved = self._resolve(path, follow_last=False)
        if self._is_directory(resolved):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not self._is_file(resolved):
            raise FileNotFoundError(errno.ENOENT, "No such file in the workspace", path)
        self.written[resolved] = None

    def exists(self, path: str) -> bool:
        resolved = self._resolve(path)
        return self._is_file(resolved) or self._is_directory(resolved)

    def list(self, directory: str = ".") -> Sequence[str]:
        """The paths of all files below a directory."""
        resolved = self._resolve(directory)
        stored = self._stored.entries() if self._stored else {}
        present = {path: True for path, entry in stored.items() if entry.kind != "dir"}
        present |= {path: data is not None for path, data in self.written.items()}
        prefix = f"{resolved}/" if resolved else ""
        return sorted(path for path, there in present.items() if there and path.startswith(prefix))

    def _entry(self, path: str) -> "TreeEntry | None":
        if path in self.written or not self._stored:
            return None
        return self._stored.entry(path)

    def _is_file(self, path: str) -> bool:
        entry = self._entry(path)
        return self.written.get(path) is not None or (entry is not None and entry.kind != "dir")

    def _is_directory(self, path: str) -> bool:
        entry = self._entry(path) if path else None
        made = any(name.startswith(f"{path}/") and data is not None for name, data in self.written.items())
        return not path or made or (entry is not None and entry.kind == "dir")

    def _resolve(self, path: str, follow_last: bool = True) -> str:
        """The path relative to the workspace, with symlinks followed inside it."""
        resolved, links = PurePosixPath(WORKSPACE), 0
        remaining = [*reversed(PurePosixPath(path).parts)]
        while remaining:
            part = remaining.pop()
            resolved = resolved.parent if part == ".." else resolved / part
            if WORKSPACE not in map(str, resolved.parents):
                continue
            relative = str(resolved.relative_to(WORKSPACE))
            if relative in self._mounts:
                raise PermissionError(errno.EACCES, "A mount can only be reached from the sandbox", path)
            entry = self._entry(relative)
            if entry and entry.kind == "symlink" and (remaining or follow_last):
                if (links := links + 1) > _MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                resolved = resolved.parent
                remaining += reversed(PurePosixPath(entry.target).parts)
            elif remaining and self._is_file(relative):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)
        if not resolved.is_relative_to(WORKSPACE):
            raise PermissionError(errno.EACCES, "Outside the workspace", path)
        return "/".join(resolved.relative_to(WORKSPACE).parts)


class AsyncFiles:
    def __init__(self, files: Files) -> None:
        self._files = files

    async def read_bytes(self, path: str) -> bytes:
        return await in_own_thread(self._files.read_bytes, path)

    async def read_text(self, path: str) -> str:
        return await in_own_thread(self._files.read_text, path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        await in_own_thread(self._files.write_bytes, path, data)

    async def write_text(self, path: str, text: str) -> None:
        await in_own_thread(self._files.write_text, path, text)

    async def remove(self, path: str) -> None:
        await in_own_thread(self._files.remove, path)

    async def exists(self, path: str) -> bool:
        return await in_own_thread(self._files.exists, path)

    async def list(self, directory: str = ".") -> Sequence[str]:
        return await in_own_thread(self._files.list, directory)
