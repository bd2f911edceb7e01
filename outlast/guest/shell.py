"""Runs commands: their output, their time limit, and what they leave running."""

from __future__ import annotations

import os
import select
import signal
import socket
import time
from contextlib import suppress

from . import linux
from .child_processes import ChildProcess, ChildProcesses
from .environment import Environment, resolve
from .jobs import Jobs
from .output import Capture, OutputStream
from .screen import Screen
from .secrets import MASK, Secrets
from .wire import DISK_LIMIT_MARK, SETUP_TIMEOUT_S, Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from .wire import Message

TERMINATE_GRACE_S = 0.5
TRAILING_OUTPUT_S = 0.1
KILLED_OUTPUT_S = 2
"""A killed child holds the output open until it has exited, and must not be taken for a background job."""
KEPT_OUTPUTS = 8
KEPT_OUTPUTS_BYTES = 64 * 2**20

MASK_IN_SCRIPT = (
    "Not run: `[secret]` is only how output shows a secret, so this command could overwrite the real value. "
    "Use the secret's variable. If you mean that very text, write it in two parts, as in '[sec''ret]'."
)
OVER_DISK_LIMIT = (
    "[the sandbox went over its disk limit, so the processes that were writing were ended; "
    "remove what you do not need]"
)


class Interrupt:
    """A person's request to stop a step's operation. `select.poll` can wait for it."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.is_requested = False
        self._reader, self._writer = socket.socketpair()

    def request(self) -> None:
        self.is_requested = True
        self._writer.close()

    def fileno(self) -> int:
        return self._reader.fileno()


class ShellRunner:
    def __init__(self, environment: Environment, secrets: Secrets) -> None:
        self._environment = environment
        self._secrets = secrets
        self._jobs = Jobs(environment.state_dir)
        self._outputs: list[tuple[str, int]] = []
        self.children = ChildProcesses(self._jobs.record_exit)

    def set_up(self, command: str) -> None:
        masker = self._secrets.masker()
        try:
            outcome = self._run(
                "setup", command, self._environment.workspace, SETUP_TIMEOUT_S, OutputStream(), Interrupt(0)
            )
        except (OSError, ValueError) as error:
            outcome = {"ok": False, "text": masker.mask(str(error))}
        if not outcome["ok"]:
            shown, said = masker.mask(command)[:200], outcome["text"][-1500:]
            raise Refusal("setup_failed", f"Fix the sandbox's setup command `{shown}`, which failed: {said}")

    def run(self, name: str, operation: Message, live: OutputStream, interrupt: Interrupt) -> Message:
        if self._secrets and MASK.decode() in operation["script"]:
            return {"ok": False, "text": MASK_IN_SCRIPT}
        directory = self._environment.workspace
        if operation["workdir"]:
            directory = os.path.abspath(resolve(operation["workdir"], directory, self._environment.variables))
            if not os.path.isdir(directory):
                raise ValueError(f"workdir: {directory} is not a directory.")
        variables = self._environment.with_machine_first() if operation["machine_first"] else None
        script, timeout_s = operation["script"], operation["timeout_s"]
        return self._run(name, script, directory, timeout_s, live, interrupt, variables)

    def _run(
        self,
        name: str,
        script: str,
        directory: str,
        timeout_s: float,
        live: OutputStream,
        interrupt: Interrupt,
        variables: dict[str, str] | None = None,
    ) -> Message:
        stem = os.path.join(self._environment.state_dir, name)
        capture, screen = Capture(stem + ".log"), Screen()
        # Output is masked twice, since dropping colour codes can join the parts of a secret.
        raw, shown = self._secrets.masker(), self._secrets.masker()

        def record(masked: bytes) -> None:
            live.add(masked)
            capture.add(shown.feed(screen.feed(masked)))

        try:
            child = self._start(stem + ".sh", script, directory, variables or self._environment.variables)
            in_time, output_ended = _supervise(
                child, timeout_s, interrupt, lambda data: record(raw.feed(data))
            )
        finally:
            with suppress(OSError):
                os.unlink(stem + ".sh")
        record(raw.flush())
        capture.add(shown.feed(screen.flush()) + shown.flush())
        text = capture.finish()
        self._prune(stem + ".log")

        code: int | None = None
        if in_time:
            code = child.process.returncode
            code = 128 - code if code < 0 else code
            notes = [f"[exit code {code}]"] if code or not text else []
        elif interrupt.is_requested:
            notes = ["[a person interrupted the command; it and its children were ended]"]
        else:
            notes = [f"[timed out after {timeout_s:g} s; the command and its children were ended]"]
        if output_ended:
            child.output.close()
        else:
            notes.append(self._follow_jobs(name, child))
        with suppress(OSError):
            os.unlink(os.path.join(self._environment.state_dir, DISK_LIMIT_MARK))
            notes.append(OVER_DISK_LIMIT)
        if notes and text and not text.endswith("\n"):
            text += "\n"
        interrupted = interrupt.is_requested and not in_time
        return {
            "text": text + "\n".join(notes),
            "ok": code == 0,
            "exit_code": code,
            "interrupted": interrupted,
        }

    def _start(
        self, script_file: str, script: str, directory: str, variables: dict[str, str]
    ) -> ChildProcess:
        environment = self._environment
        # An earlier command may have removed the workspace, or made it inaccessible.
        os.makedirs(environment.workspace, exist_ok=True)
        if not os.access(environment.workspace, os.X_OK):
            os.chmod(environment.workspace, 0o755)
        # A script in a file may have any length, and a `pkill -f` in it does not match its own shell.
        arguments = [script_file]
        try:
            os.makedirs(environment.state_dir, mode=0o700, exist_ok=True)
            with open(script_file, "wb") as file:
                file.write(script.encode(errors="replace"))
        except OSError as error:
            if error.errno not in linux.DISK_FULL:
                raise
            arguments = ["-c", script]  # Run the script anyway, since it may be the `rm` that makes room.
        variables = self._jobs.with_wait({**variables, "PWD": directory})
        return self.children.start([environment.find("bash") or "/bin/sh", *arguments], directory, variables)

    def _follow_jobs(self, name: str, child: ChildProcess) -> str:
        log = self._jobs.follow(child.output, name, self._secrets.masker())
        orphans = [process for process in self.children.alive() if process.parent == os.getpid()]
        pids = " ".join([str(each.pid) for each in orphans if each.session == child.process.pid][:10])
        how_to_wait = f"; `wait {pids}` waits for it" if pids else ""
        return f"[a background job goes on; its further output goes to {log}{how_to_wait}]"

    def _prune(self, newest: str) -> None:
        with suppress(OSError):
            self._outputs = [kept for kept in self._outputs if kept[0] != newest]
            self._outputs.append((newest, os.path.getsize(newest)))
        while (
            len(self._outputs) > KEPT_OUTPUTS or sum(size for _, size in self._outputs) > KEPT_OUTPUTS_BYTES
        ):
            with suppress(OSError):
                os.unlink(self._outputs.pop(0)[0])


def _supervise(
    child: ChildProcess, timeout_s: float, interrupt: Interrupt, sink: Callable[[bytes], None]
) -> tuple[bool, bool]:
    """Pass the child's output to `sink` until the child exits, times out or is interrupted.

    Returns whether the child exited by itself, and whether its output has ended.
    """
    output = child.output.fileno()
    poll = select.poll()
    poll.register(output, select.POLLIN)
    poll.register(child.ended, select.POLLIN)
    poll.register(interrupt, select.POLLIN)
    waiting = {output, child.ended, interrupt.fileno()}

    def pump(until: int, seconds: float, or_until: int | None = None) -> bool:
        deadline = time.monotonic() + seconds
        while until in waiting and (or_until is None or or_until in waiting):
            left = deadline - time.monotonic()
            for fd, _ in poll.poll(min(max(left, 0), 3600) * 1000):
                data = os.read(fd, 2**20)
                if data:
                    sink(data)
                else:
                    poll.unregister(fd)
                    waiting.remove(fd)
            if left <= 0:
                break
        return until not in waiting

    in_time = pump(child.ended, timeout_s, or_until=interrupt.fileno())
    if not in_time:
        groups = child.groups()
        _signal(groups, signal.SIGTERM)
        pump(child.ended, TERMINATE_GRACE_S)
        _signal(groups | child.groups(), signal.SIGKILL)
        pump(child.ended, 5)
    output_ended = pump(output, TRAILING_OUTPUT_S if in_time else KILLED_OUTPUT_S)
    os.close(child.ended)
    return in_time, output_ended


def _signal(groups: set[int], number: signal.Signals) -> None:
    for group in groups:
        with suppress(OSError):
            os.killpg(group, number)
