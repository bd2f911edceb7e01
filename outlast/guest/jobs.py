"""Background jobs outlive their command's shell. Later commands can read their output and wait for them."""

from __future__ import annotations

import os
import select
import threading
from contextlib import suppress

from .environment import quote
from .linux import write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

    from .secrets import Masker

LOG_BYTES = 32 * 2**20
KEPT_EXIT_CODES = 256

# Bash reads this script before each command. The builtin `wait` knows only the jobs of its own shell.
STARTUP = """\
wait() {
  local pid code
  [[ $* =~ ^[0-9\\ ]+$ ]] || { builtin wait "$@"; return; }
  for pid; do
    builtin wait "$pid" 2>/dev/null && code=0 || code=$?
    [[ $code == 127 ]] || continue
    while kill -0 "$pid" 2>/dev/null; do sleep 0.05; done
    read -r code 2>/dev/null < %s/"$pid" || { code=127; echo "wait: no exit code is known for $pid" >&2; }
  done
  return "$code"
}
"""


class Jobs:
    def __init__(self, state_dir: str) -> None:
        self._directory = os.path.join(state_dir, "jobs")
        self._logs: set[_Log] = set()
        self._exit_codes: list[str] = []

    def with_wait(self, variables: dict[str, str]) -> dict[str, str]:
        """Add the variables that give `STARTUP`'s `wait` to a command's shell, but not to its children."""
        own = variables.get("BASH_ENV")
        handover = (
            f'BASH_ENV={quote(own)}\n[[ ! -r $BASH_ENV ]] || . "$BASH_ENV"' if own else "unset BASH_ENV"
        )
        startup = os.path.join(self._directory, "startup.sh")
        try:
            if not os.path.exists(startup):
                os.makedirs(self._directory, exist_ok=True)
                with open(startup + ".new", "w") as file:
                    file.write(f"{STARTUP % quote(self._directory)}{handover}\n")
                os.rename(startup + ".new", startup)
        except OSError:  # The disk is full.
            return variables
        return {**variables, "BASH_ENV": startup}

    def follow(self, output: IO[bytes], name: str, masker: Masker) -> str:
        """Copy what jobs print from now on into a file, and return its path."""
        log = _Log(output, os.path.join(self._directory, f"{name}.log"), masker)
        self._logs.add(log)

        def copy() -> None:
            log.copy_to_the_end()
            self._logs.discard(log)

        with suppress(RuntimeError):  # No thread can start if a command has used up the processes.
            threading.Thread(target=copy, daemon=True).start()
        return log.path

    def record_exit(self, pid: int, code: int) -> None:
        for log in list(self._logs):  # The log must have all of the job's output by the time `wait` returns.
            log.copy()
        self._exit_codes.append(os.path.join(self._directory, str(pid)))
        with suppress(OSError), open(self._exit_codes[-1], "w") as file:
            file.write(f"{code}\n")
        if len(self._exit_codes) > KEPT_EXIT_CODES:
            with suppress(OSError):
                os.unlink(self._exit_codes.pop(0))


class _Log:
    """Copies a job's output to a file.

    It goes on reading when the disk is full, since a job would block on a full pipe and die on a closed one.
    """

    def __init__(self, output: IO[bytes], path: str, masker: Masker) -> None:
        self.path = path
        self._output = output
        self._masker = masker
        self._lock = threading.Lock()
        os.set_blocking(output.fileno(), False)
        self._append(b"")

    def copy_to_the_end(self) -> None:
        poll = select.poll()
        poll.register(self._output, select.POLLIN)
        while self.copy():
            poll.poll()
        with self._lock:
            self._output.close()

    def copy(self) -> bool:
        """Copy what is in the pipe. Returns False once no job has the pipe open."""
        with self._lock:
            data = b"" if self._output.closed else self._output.read(2**20)
            if data is not None:
                self._append(self._masker.feed(data) if data else self._masker.flush())
            return data != b""

    def _append(self, data: bytes) -> None:
        with suppress(OSError), open(self.path, "ab", buffering=0) as file:
            if file.tell() > LOG_BYTES:
                file.truncate(0)
                data = b"[earlier output was dropped]\n" + data
            write_all(file.fileno(), data)
