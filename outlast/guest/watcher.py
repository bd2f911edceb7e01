"""Learns from inotify which paths may have changed, and when a scan must look further."""

from __future__ import annotations

import errno
import os
import struct

from . import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable

MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x8, 0x40, 0x80, 0x100, 0x200
DELETE_SELF, MOVE_SELF, UNMOUNT, OVERFLOW, IGNORED = 0x400, 0x800, 0x2000, 0x4000, 0x8000
ONLY_DIR, DONT_FOLLOW, MASK_ADD, IS_DIR = 0x1000000, 0x2000000, 0x20000000, 0x40000000
WRITTEN = MODIFY | ATTRIB | CLOSE_WRITE
RENAMED = MOVED_FROM | MOVED_TO | CREATE | DELETE
EVENT = struct.Struct("iIII")
UNWATCHABLE = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENAMETOOLONG)
QUOTA_SHARE = 0.75
"""All of a user's programs share one quota of watches. Above this share, only directories get a watch."""


class DirtyPaths:
    """What may differ from the index."""

    def __init__(self, everything: bool = False) -> None:
        self.everything = everything
        self.paths: set[str] = set()
        # These directories were created, removed or moved, so everything in them may differ.
        self.subtrees: set[str] = set()
        # These files are read whatever `stat` says, since a write through a mapping may not show there.
        self.contents: set[str] = set()
        # Whether a file may have been written through a hard link that the scan will not find. Inotify
        # reports a write only under the name that was used.
        self.hidden_links = False


class Watcher:
    def __init__(self, root: str) -> None:
        self._root = root
        self._paths: dict[int, str] = {}
        self._watches: dict[str, int] = {}
        self._fd = -1
        self._may_start = linux.libc is not None and hasattr(linux.libc, "inotify_init1")
        self._allowance = linux.watch_quota() * QUOTA_SHARE

    def start(self) -> bool:
        """Start watching if that is due. Returns True if it was, since earlier changes are then unknown."""
        starts, self._may_start = self._may_start, False
        if starts and linux.libc:
            self._fd = linux.libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        return starts

    def watch(self, directory: str) -> None:
        if self._fd >= 0:
            self._add(directory, WRITTEN | RENAMED | DELETE_SELF | MOVE_SELF | ONLY_DIR)

    def watch_file(self, path: str) -> bool:
        """Watch a file. Returns whether a change through any of its hard links will now be reported."""
        return self._fd >= 0 and len(self._paths) < self._allowance and self._add(path, WRITTEN | MASK_ADD)

    def forget(self, paths: Iterable[str]) -> None:
        """Ignore events of these paths until they are watched again, since some may have left the tree."""
        for path in paths:
            watch = self._watches.pop(path, -1)
            if self._paths.get(watch) == path:
                del self._paths[watch]

    def drain(self, dirty: DirtyPaths) -> None:
        if self._fd < 0:
            dirty.everything = True
            return
        # Any new name may be a hard link. These sets track whether such a name is written and then removed.
        new: set[str] = set()
        written: set[str] = set()
        moving: set[int] = set()
        for watch, mask, cookie, name in self._events():
            watched = self._paths.pop(watch, None) if mask & IGNORED else self._paths.get(watch)
            if mask & (OVERFLOW | UNMOUNT) or (watched == "" and mask & (DELETE_SELF | MOVE_SELF)):
                dirty.everything = True
            if watched is None:
                continue
            path = f"{watched}/{name}" if watched and name else watched or name
            dirty.paths.update((path, watched))
            if mask & (DELETE_SELF | MOVE_SELF) or (mask & IS_DIR and mask & RENAMED):
                dirty.subtrees.add(path)
                dirty.hidden_links = True  # Nothing that happens in a new directory is reported.
            if mask & CLOSE_WRITE:
                dirty.contents.add(path)
            if mask & WRITTEN and path in new:
                written.add(path)
            elif mask & (DELETE | MOVED_TO) and path in written:
                dirty.hidden_links = True
            elif mask & MOVED_FROM and path in written:
                written.remove(path)
                moving.add(cookie)
            if mask & (CREATE | MOVED_TO):
                new.add(path)
            if mask & MOVED_TO and cookie in moving:
                moving.remove(cookie)
                written.add(path)
        if moving:
            dirty.hidden_links = True

    def _add(self, path: str, mask: int) -> bool:
        assert linux.libc
        watch: int = linux.libc.inotify_add_watch(
            self._fd, os.fsencode(f"{self._root}/{path}"), mask | DONT_FOLLOW
        )
        if watch >= 0:
            self._paths[watch], self._watches[path] = path, watch
        elif linux.errno() not in UNWATCHABLE:
            self._give_up()
        return watch >= 0

    def _give_up(self) -> None:
        """Free all watches, since the quota is used up. The watcher may start once more, for directories
        only.
        """
        os.close(self._fd)
        self._fd, self._paths, self._watches = -1, {}, {}
        self._may_start, self._allowance = self._allowance > 0, 0

    def _events(self) -> list[tuple[int, int, int, str]]:
        events: list[tuple[int, int, int, str]] = []
        for _ in range(64):
            try:
                data = os.read(self._fd, 2**16)
            except BlockingIOError:
                return events
            offset = 0
            while offset < len(data):
                watch, mask, cookie, length = EVENT.unpack_from(data, offset)
                offset += EVENT.size + length
                events.append(
                    (watch, mask, cookie, os.fsdecode(data[offset - length : offset].rstrip(b"\0")))
                )
        return [*events, (-1, OVERFLOW, 0, "")]  # Events come faster than they can be read.
