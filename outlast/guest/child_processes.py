"""Starts, ends and reaps processes. The guest may be PID 1, so it must also reap orphans."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress

from . import linux
from .processes import Pause, Process, descendants

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator


class ChildProcess:
    def __init__(self, argv: list[str], cwd: str, env: dict[str, str], stdin: int, stderr: int) -> None:
        # In a session of its own, the child has no terminal to prompt on, and can be ended as a group.
        with linux.children_go_first():
            self.process = subprocess.Popen(
                argv,
                cwd=cwd,
                env=env,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
                bufsize=0,
            )
        assert self.process.stdout
        self.output = self.process.stdout
        self.ended, self._ending = os.pipe()  # `ended` becomes readable when the process has ended.

    def reap(self) -> None:
        self.process.wait()
        os.close(self._ending)

    def groups(self) -> set[int]:
        """The child's process group, and any that its descendants made with `setsid` or job control."""
        leader = self.process.pid
        groups = {leader: leader}
        for process in descendants():
            if process.session == leader or process.parent in groups:
                groups[process.pid] = process.group
        return set(groups.values())


class ChildProcesses:
    def __init__(self, on_orphan_exit: Callable[[int, int], None]) -> None:
        """`on_orphan_exit` is called with an orphan's id and exit code, before the orphan is reaped."""
        self._on_orphan_exit = on_orphan_exit
        self._adopts_orphans = linux.adopt_orphans()
        self._running: dict[int, ChildProcess] = {}
        self._lock = threading.Lock()
        self._started = threading.Event()
        # An ignored signal would stay ignored in commands; an ignored SIGCHLD would lose their exit codes.
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=self._reap, daemon=True).start()

    def start(
        self,
        argv: list[str],
        cwd: str,
        env: dict[str, str],
        stdin: int = subprocess.DEVNULL,
        stderr: int = subprocess.STDOUT,
    ) -> ChildProcess:
        with self._lock:
            child = ChildProcess(argv, cwd, env, stdin, stderr)
            self._running[child.process.pid] = child
        self._started.set()
        return child

    def may_be_alive(self) -> bool:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return not self._adopts_orphans
        return True

    def alive(self) -> list[Process]:
        """The guest's living descendants. If the guest has no child, this costs one system call."""
        return [process for process in descendants() if process.is_alive()] if self.may_be_alive() else []

    @contextmanager
    def paused(self) -> Iterator[None]:
        pause = Pause()
        try:
            # The lock stops the reaper, so a process that forks and exits meanwhile stays visible as a
            # zombie.
            with self._lock:
                pause.begin()
            yield
        finally:
            pause.end()

    def _reap(self) -> None:
        while True:
            self._started.clear()
            try:
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            except ChildProcessError:
                self._started.wait(5)
                continue
            assert ended
            with self._lock, suppress(ChildProcessError):
                if ended.si_pid in self._running:
                    self._running.pop(ended.si_pid).reap()
                else:
                    by_signal = ended.si_code != os.CLD_EXITED
                    self._on_orphan_exit(ended.si_pid, ended.si_status + 128 * by_signal)
                    os.waitpid(ended.si_pid, os.WNOHANG)
