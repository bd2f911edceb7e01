"""Finds the guest's descendants, and pauses them while a checkpoint is read.

The guest adopts orphans, so whatever a command starts stays its descendant. No other process is signalled.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from . import linux

STOP_TIMEOUT_S = 5
"""A process stops only once its system call returns, which on a broken mount may be never."""
PAUSE_TIMEOUT_S = 30
STILL = "TtZX"  # Stopped, stopped by a debugger, or dead.


class Process:
    def __init__(self, pid: int) -> None:
        fields = _stat(f"/proc/{pid}")
        self.pid = pid
        self.state = fields[0]
        self.parent, self.group, self.session, self.threads, self.started = (
            int(fields[number]) for number in (1, 2, 3, 17, 19)
        )

    def is_alive(self) -> bool:
        return self.state not in "ZX" or self.threads > 1

    def send(self, number: signal.Signals) -> bool:
        """Send a signal. Returns False if the process has ended, even if another one now has its id."""
        with suppress(OSError):
            if Process(self.pid).started == self.started:
                os.kill(self.pid, number)
                return True
        return False

    def is_still(self) -> bool:
        threads = f"/proc/{self.pid}/task"
        try:
            return all(_stat(f"{threads}/{thread}")[0] in STILL for thread in os.listdir(threads))
        except OSError:
            return not os.path.exists(threads)

    def was_told_to_stop(self) -> bool:
        """Whether the process is stopped, or has a SIGSTOP pending."""
        with suppress(OSError), open(f"/proc/{self.pid}/status", "rb") as status:
            pending = [int(line.split()[1], 16) for line in status if line.startswith(b"ShdPnd:")]
            return any(mask >> (signal.SIGSTOP - 1) & 1 for mask in pending) or Process(self.pid).state == "T"
        return False


def descendants() -> list[Process]:
    """The guest's descendants, with parents before their children."""
    children: dict[int, list[Process]] = {}
    for pid in linux.process_ids():
        with suppress(OSError):
            process = Process(pid)
            children.setdefault(process.parent, []).append(process)
    found = children.pop(os.getpid(), [])
    for process in found:
        found += children.pop(process.pid, [])
    return found


class Pause:
    """Stops parents before their children and resumes them last, so that no parent sees a child stopped."""

    def __init__(self) -> None:
        self._stopped: list[Process] = []

    def begin(self) -> None:
        seen = {os.getpid()}
        deadline = time.monotonic() + PAUSE_TIMEOUT_S
        while time.monotonic() < deadline:
            generation = [each for each in descendants() if each.parent in seen and each.pid not in seen]
            if not generation:
                return
            seen.update(process.pid for process in generation)
            _wait_until_still([process for process in generation if self._stop(process)])

    def end(self) -> None:
        while self._stopped:
            self._stopped.pop().send(signal.SIGCONT)

    def _stop(self, process: Process) -> bool:
        if process.was_told_to_stop():  # A command stopped this process, so the guest must not resume it.
            return True
        self._stopped.append(process)
        return process.send(signal.SIGSTOP)


def _wait_until_still(processes: list[Process]) -> None:
    deadline = time.monotonic() + STOP_TIMEOUT_S
    for process in processes:
        while not process.is_still() and time.monotonic() < deadline:
            time.sleep(0.0005)


def _stat(directory: str) -> list[str]:
    """The fields of `stat` after the process's name, which may itself hold spaces and brackets."""
    with open(f"{directory}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].decode().split()
    if not fields:
        raise ProcessLookupError(directory)
    return fields
