"""What the guest needs of the kernel beyond `os`. Each call copes with a Python built without ctypes."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack, contextmanager, suppress
from errno import EDQUOT, EFBIG, ENOSPC

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

try:
    import ctypes

    libc: ctypes.CDLL | None = ctypes.CDLL(None, use_errno=True)
except (ImportError, OSError):
    libc = None

PR_SET_CHILD_SUBREAPER = 36
DISK_FULL = (ENOSPC, EDQUOT, EFBIG)


def errno() -> int:
    return ctypes.get_errno()


def write_all(fd: int, data: bytes) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def command_line() -> list[str]:
    with suppress(OSError), open("/proc/self/cmdline", "rb") as cmdline:
        return os.fsdecode(cmdline.read()).split("\0")[:-1]
    return []


def rename_process(name: str) -> None:
    """Keep the guest out of the way of an agent's `pkill python` and `pkill -f python`."""
    with suppress(OSError), open("/proc/self/comm", "w") as comm:
        comm.write(name)
    if libc is not None:
        with suppress(OSError, ValueError), open("/proc/self/cmdline", "rb") as cmdline:
            length = len(cmdline.read())
            argv = ctypes.c_void_p.in_dll(libc, "program_invocation_name")
            ctypes.memmove(argv, name.encode().ljust(length, b"\0"), length)


def adopt_orphans() -> bool:
    """Become the parent of every process whose own parent ends."""
    adopted = (
        hasattr(libc, "prctl") and libc is not None and not libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    )
    return adopted or os.getpid() == 1


@contextmanager
def children_go_first() -> Iterator[None]:
    """When memory runs out, the kernel ends a process started in this block before it ends the guest.

    A child inherits the guest's OOM score, so the score is raised before the child starts. Setting it on the
    child afterwards would miss the processes that the child had already forked.
    """
    with ExitStack() as undo:
        with suppress(OSError):
            score = undo.enter_context(open("/proc/self/oom_score_adj", "r+b", 0))
            own = score.read()
            score.write(b"1000")
            undo.callback(score.write, own)
        yield


def mount_points() -> list[str]:
    try:
        with open("/proc/self/mountinfo", "rb") as mounts:
            return [_unescape(line.split()[4]) for line in mounts]
    except OSError:
        return []


def is_mount_point(path: str) -> bool:
    """Unlike `os.path.ismount`, this sees a bind mount."""
    return path in mount_points()


def _unescape(path: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), path))


def watch_quota() -> int:
    try:
        with open("/proc/sys/fs/inotify/max_user_watches") as quota:
            return int(quota.read())
    except OSError:
        return 0


def process_ids() -> list[int]:
    """The ids in /proc. The list is empty if /proc belongs to another PID namespace."""
    with suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):
            return [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return []


def shared_mappings() -> set[str]:
    """Files that some process has mapped so that it can change them without a system call."""
    paths = set()
    for pid in process_ids():
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            for path in re.findall(rb"(?m)^\S+ ...s \S+ \S+ \S+ +(/.*)", maps.read()):
                paths.add(os.fsdecode(path.replace(b"\\012", b"\n")))
    return paths
