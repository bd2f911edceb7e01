"""Limits a local sandbox's memory and disk space by watching it, which needs no root, cgroups or quotas.

Processes are found and signalled through the sandbox's own /proc, which shows no others.

Docker has no disk limit on most file systems. So this file's source also runs as the first process of each
container, and must work alone on Python 3.8.
"""

from __future__ import annotations

import os
import stat
import sys
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .plan import Jail

GUEST = "1"
RESERVE_BYTES = 2**30
"""The space to leave free on the machine's disk, or a twentieth of the disk if that is less."""
SLACK_BYTES = 16 * 2**20
"""What a sandbox that is over its limit may still write, so that it can clean up."""
RUNAWAY_BYTES = 4 * 2**30
FASTEST_BYTES_A_SECOND = 4 * 2**30
SHORTEST_ROUND_S, LONGEST_ROUND_S = 0.02, 0.5
WRITTEN = (b"wchar:", b"write_bytes:")  # The first misses writes through a mapping, the second a tmpfs.


class ResourceLimits:
    def __init__(self, proc: str, jail: Jail) -> None:
        self._processes = Processes(proc)
        self._memory_bytes = jail["memory_bytes"]
        self._disk = DiskLimit(self._processes, jail["writable"], jail["disk_bytes"], jail["disk_mark"])

    def safe_wait_s(self) -> float:
        return self._disk.safe_wait_s()

    def hold(self) -> bool:
        """Enforce the limits once. Returns False if the sandbox must end."""
        if self._processes.has_commands():  # Most of the time, a sandbox only waits for the model.
            hold_memory(self._processes, self._memory_bytes)
        return self._disk.hold()


class Processes:
    def __init__(self, proc: str) -> None:
        self._proc = proc

    def read(self, file: str, fields: tuple[bytes, ...]) -> dict[str, list[int]]:
        """For each process, the numbers in these lines of one of its files."""
        found = {}
        for pid in self._ids():
            with suppress(OSError), open(f"{self._proc}/{pid}/{file}", "rb") as lines:
                found[pid] = [int(line.split()[1]) for line in lines if line.startswith(fields)]
        return found

    def has_commands(self) -> bool:
        return self._ids() != [GUEST]

    def open_files(self) -> Iterator[os.stat_result]:
        for pid in set(self._ids()) - {GUEST}:
            yield from (status for _, status in _listing(f"{self._proc}/{pid}/fd", follow_symlinks=True))

    def kill(self, pid: str) -> None:
        from . import linux  # Imported here, since a container has only this one file.

        with suppress(OSError):
            process = os.open(f"{self._proc}/{pid}", os.O_RDONLY)
            linux.send_signal(process, linux.SIGKILL)
            os.close(process)

    def _ids(self) -> list[str]:
        with suppress(OSError):
            return list(filter(str.isdigit, os.listdir(self._proc)))
        return []


class ContainerProcesses(Processes):
    """A container's processes, as its first one sees them, without those that are Outlast's own."""

    def kill(self, pid: str) -> None:
        with suppress(OSError):
            os.kill(int(pid), 9)

    def _ids(self) -> list[str]:
        return [pid for pid in super()._ids() if not self._is_ours(pid)]

    def _is_ours(self, pid: str) -> bool:
        """Whether the process is the guest, or was started from outside and so has no parent here."""
        with suppress(OSError), open(f"{self._proc}/{pid}/status", "rb") as status:
            return any(line in (b"Name:\toutlast-guest\n", b"PPid:\t0\n") for line in status)
        return False


def hold_memory(processes: Processes, limit: int) -> None:
    """Kill the sandbox's largest process while all together hold too much, as a cgroup would."""

    def sizes(file: str, *fields: bytes) -> dict[str, int]:
        return {pid: sum(kilobytes) * 1024 for pid, kilobytes in processes.read(file, fields).items()}

    resident = sizes("status", b"RssAnon:", b"RssShmem:")
    if sum(resident.values()) <= limit:
        return
    # Slower to read, but pages that forked processes share are counted once.
    held = resident | sizes("smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:")
    excess = sum(held.values()) - limit
    for pid in sorted(held.keys() - {GUEST}, key=held.__getitem__, reverse=True):
        if excess <= 0:
            return
        processes.kill(pid)
        excess -= held[pid]


class DiskLimit:
    """Kills the processes that write the sandbox past its limit, or the machine's disk full.

    Adding up the files is slow. It is done only when the disk has lost as much free space as the sandbox
    had room left, since until then the sandbox cannot be over its limit.
    """

    def __init__(self, processes: Processes, directories: list[str], limit: int, mark: str) -> None:
        """The file `mark` is made before a process is killed, to tell the guest why."""
        self._processes = processes
        self._directories = directories
        self._limit = limit
        self._mark = mark
        self._disk = os.open(directories[0], os.O_PATH)
        self._free = self._free_space()
        self._used = self._used_at_most = 0
        self._allowed = max(min(limit, self._free), SLACK_BYTES)
        self._written: dict[str, int] = {}
        self._rest_until = 0.0

    def safe_wait_s(self) -> float:
        """How long the fastest writer would need to use up the room."""
        return max((self._allowed - self._used_at_most) / FASTEST_BYTES_A_SECOND, SHORTEST_ROUND_S)

    def hold(self) -> bool:
        """Enforce the limit once. Returns False if killing writers has not helped."""
        free = self._free_space()
        self._used_at_most += max(self._free - free, 0)
        self._free, began = free, time.monotonic()
        if self._used_at_most <= self._allowed or began < self._rest_until:
            return True
        used = self._measure()
        written = {pid: max(counts) for pid, counts in self._processes.read("io", WRITTEN).items() if counts}
        room = min(self._limit - used, self._free_space())
        if room > 0:
            self._allowed, self._used, self._written = used + room, used, written
        elif used > self._allowed:
            self._kill_writers(written, growth=used - self._used)
            self._allowed, self._used, self._written = used + SLACK_BYTES, used, written
        else:  # The sandbox is within its slack. Do not renew the slack, or small writes would never add up.
            self._allowed = min(self._allowed, used + SLACK_BYTES)
        self._used_at_most = used
        self._rest_until = began + 2 * (time.monotonic() - began)
        return used < self._limit + max(self._limit, RUNAWAY_BYTES)

    def _free_space(self) -> int:
        """The disk's free bytes beyond the reserve. The result may be negative."""
        disk = os.statvfs(self._disk)
        return disk.f_bavail * disk.f_frsize - min(RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 20)

    def _measure(self) -> int:
        device = os.stat(self._disk).st_dev
        # Open files count too, since one that was deleted still takes its space.
        files = [status for status in self._processes.open_files() if not status.st_nlink]
        blocks = {status.st_ino: status.st_blocks for status in files if status.st_dev == device}
        directories = list(self._directories)
        while directories:
            for path, status in _listing(directories.pop(), follow_symlinks=False):
                if status.st_dev == device and status.st_ino not in blocks:
                    blocks[status.st_ino] = status.st_blocks or 1
                    if stat.S_ISDIR(status.st_mode):
                        directories.append(path)
        return sum(blocks.values()) * 512

    def _kill_writers(self, written: dict[str, int], growth: int) -> None:
        """Kill the processes that wrote much of the growth. Others, such as a server with a log, stay."""
        share = max(growth, SLACK_BYTES) / (2 * len(written) or 1)
        writers = [
            pid for pid in written.keys() - {GUEST} if written[pid] - self._written.get(pid, 0) > share
        ]
        if writers:
            with suppress(OSError):  # Only create a new file, since the sandbox could put a symlink there.
                os.close(os.open(self._mark, os.O_CREAT | os.O_EXCL, 0o644))
        for pid in sorted(writers, key=int):
            self._processes.kill(pid)


def _listing(directory: str, follow_symlinks: bool) -> Iterator[tuple[str, os.stat_result]]:
    """Leaves out whatever vanishes meanwhile, or cannot be read."""
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(OSError):
                yield entry.path, entry.stat(follow_symlinks=follow_symlinks)


def _keep_container(limit: str, mark: str, *directories: str) -> None:
    """Reaps orphans and holds the disk limit. The container ends when this returns."""
    import signal

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # The first process of a container gets only the signals that it handles, and Python handles this one.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    disk = DiskLimit(ContainerProcesses("/proc"), list(directories), int(limit), mark)
    while disk.hold():
        time.sleep(min(disk.safe_wait_s(), LONGEST_ROUND_S))


if __name__ == "__main__":
    _keep_container(*sys.argv[1:])
