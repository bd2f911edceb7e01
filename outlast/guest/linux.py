"""What the guest needs of the kernel beyond `os`. Each call copes with a Python built without ctypes."""

from __future__ import annotations

import os
from contextlib import ExitStack, contextmanager, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

try:
    import ctypes

    libc: ctypes.CDLL | None = ctypes.CDLL(None, use_errno=True)
except (ImportError, OSError):
    libc = None

PR_SET_CHILD_SUBREAPER = 36


def errno() -> int:
    return ctypes.get_errno()


def write_all(fd: int, data: bytes) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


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

    The child inherits the score. Given to it afterwards, the score would miss what it had forked by then.
    """
    with ExitStack() as undo:
        with suppress(OSError):
            score = undo.enter_context(open("/proc/self/oom_score_adj", "r+b", 0))
            own = score.read()
            score.write(b"1000")
            undo.callback(score.write, own)
        yield


def is_mount_point(path: str) -> bool:
    """Unlike `os.path.ismount`, this sees a bind mount."""
    try:
        with open("/proc/self/mountinfo", "rb") as mounts:
            return any(line.split()[4] == os.fsencode(path) for line in mounts)
    except OSError:
        return False


def watch_quota() -> int:
    try:
        with open("/proc/sys/fs/inotify/max_user_watches") as quota:
            return int(quota.read())
    except OSError:
        return 0


def process_ids() -> list[int]:
    try:
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]
    except OSError:
        return []


def process_families() -> dict[int, tuple[int, int, int]]:
    """Each process's parent, group and session."""
    families = {}
    for pid in process_ids():
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            parent, group, session = map(int, file.read().rpartition(b")")[2].split()[1:4])
            families[pid] = (parent, group, session)
    return families


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, (parent, _, _) in process_families().items():
        children.setdefault(parent, []).append(pid)
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def shared_mappings(root: str) -> set[str]:
    """Files below `root` that some process has mapped so that it can change them without a system call."""
    prefix = os.fsencode(root) + b"/"
    paths = set()
    for pid in process_ids():
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as file:
            maps = file.read()
            for line in maps.split(b"\n") if prefix in maps else ():
                fields = line.split(None, 5)
                if len(fields) == 6 and fields[1].endswith(b"s") and fields[5].startswith(prefix):
                    paths.add(os.fsdecode(fields[5][len(prefix) :].replace(b"\\012", b"\n")))
    return paths
