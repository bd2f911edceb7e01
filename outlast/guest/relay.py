"""Runs a harness from one model request to the next. Between two operations, it waits for its reply."""

from __future__ import annotations

import binascii
import os
import select
import shutil
import signal
import tempfile
import threading
import time
from contextlib import suppress

from .environment import resolve
from .gateway import Gateway, WaitingRequest
from .secrets import as_text
from .wire import GATEWAY_URL, HOME_PATH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .child_processes import ChildProcess, ChildProcesses
    from .environment import Environment
    from .secrets import Secrets
    from .shell import Interrupt
    from .wire import Message

LAST_WORDS_BYTES = 2000
SESSION_WAIT_S = 2
"""How long a harness may take to write a request to its session. Some requests are never written."""


class Relay:
    def __init__(self, environment: Environment, secrets: Secrets, children: ChildProcesses) -> None:
        self._environment, self._secrets, self._children = environment, secrets, children
        self._gateway = Gateway()
        self._program: _Program | None = None
        self._reported: WaitingRequest | None = None

    @property
    def pid(self) -> int | None:
        return self._program.child.process.pid if self._program else None

    def run(self, operation: Message, interrupt: Interrupt) -> tuple[Message, bytes]:
        """Hand the reply over. If no request waits for one, start the program instead.

        Returns the outcome, and the next request's body if there is one.
        """
        handed_over = bool(operation["reply"]) and self._hand_over(operation["reply"])
        if not handed_over:
            self._stop()
            if failure := self._start(operation["program"]):
                return failure, b""
        program = self._program
        assert program
        request = self._next_request(program, operation["timeout_s"], interrupt)
        relayed: Message = {"handed_over": handed_over}
        if request:
            self._reported = request
            program.session.mark()
            return {"ok": True, "text": "", "relayed": {**relayed, "headers": request.headers}}, request.body
        code = program.exit_code()
        if code == 0:
            program.session.mark(wait=False)
        self._stop(with_commands=code is None)
        interrupted = code is None and interrupt.is_requested
        timed_out = f"It made no model request for {operation['timeout_s']:g} s, and was stopped."
        text = timed_out if code is None else self._secrets.masker().mask(program.last_words())
        outcome = {"ok": code == 0, "text": text, "interrupted": interrupted}
        return {**outcome, "relayed": {**relayed, "exit_code": code}}, b""

    def _hand_over(self, reply: Message) -> bool:
        request, self._reported = self._reported, None
        if not (request and self._program and self._program.exit_code() is None):
            return False
        if request.is_abandoned() and not reply["may_be_abandoned"]:
            request.answer(503, "text/plain", "")
            return False
        self._gateway.results = reply["results"]
        request.answer(reply["status"], reply["content_type"], reply["body"])
        return True

    def _start(self, wanted: Message) -> Message | None:
        """Returns the outcome if the program cannot be started."""
        environment, gateway = self._environment, self._gateway
        home = environment.variables["HOME"]

        def filled(text: str) -> str:
            return text.replace(GATEWAY_URL, gateway.url).replace(HOME_PATH, home)

        paths = (resolve(each, "", environment.variables) for each in wanted["paths"])
        if not (path := next(filter(None, map(environment.find, paths)), None)):
            return {"ok": False, "text": "", "relayed": {"missing": "program"}}
        session = _Session(os.path.join(home, wanted["session"]), wanted["session_mark"])
        if not wanted["resumes"]:
            shutil.rmtree(session.directory, ignore_errors=True)
        elif not session.sizes():
            return {"ok": False, "text": "", "relayed": {"missing": "session"}}
        os.makedirs(session.directory, exist_ok=True)
        session.mark(wait=False)
        for name, content in wanted["files"].items():
            os.makedirs(os.path.dirname(filled(name)), exist_ok=True)
            with open(filled(name), "wb") as file:
                file.write(binascii.a2b_base64(content))

        gateway.model_path, gateway.tools, gateway.results = wanted["model_path"], wanted["tools"], []
        variables = {**environment.variables, **{k: filled(v) for k, v in wanted["variables"].items()}}
        for name in ("no_proxy", "NO_PROXY"):
            variables[name] = ",".join(filter(None, [variables.get(name), "127.0.0.1"]))
        with tempfile.TemporaryFile(dir=environment.state_dir) as stdin:
            stdin.write(filled(wanted["input"]).encode(errors="replace"))
            stdin.seek(0)
            command = [path, *map(filled, wanted["arguments"])]
            child = self._children.start(command, environment.workspace, variables, stdin.fileno())
        self._program = _Program(child, session)
        return None

    def _next_request(
        self, program: _Program, timeout_s: float, interrupt: Interrupt
    ) -> WaitingRequest | None:
        """None if the program ends first, or is to be stopped."""
        gateway, deadline = self._gateway, time.monotonic() + timeout_s
        poll = select.poll()
        for fd in (gateway.arrived, program.child.ended, interrupt.fileno()):
            poll.register(fd, select.POLLIN)
        while program.exit_code() is None:
            while gateway.waiting:
                if not (request := gateway.waiting.popleft()).is_abandoned():
                    return request
                request.answer(503, "text/plain", "")
            ready = dict(poll.poll(max(deadline - time.monotonic(), 0) * 1000))
            if gateway.arrived in ready:
                os.read(gateway.arrived, 4096)
            elif program.child.ended not in ready:
                break
        return None

    def _stop(self, with_commands: bool = False) -> None:
        """End the program, and take its session back to its last request. The worker has nothing later."""
        program, self._program = self._program, None
        if program:
            program.kill(with_commands)
            program.session.rewind()
        if self._reported:
            self._gateway.waiting.append(self._reported)
        self._reported = None
        self._gateway.refuse_waiting()


class _Program:
    def __init__(self, child: ChildProcess, session: _Session) -> None:
        self.child, self.session = child, session
        self._output = b""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def exit_code(self) -> int | None:
        if not _is_readable(self.child.ended):
            return None
        code = self.child.process.returncode
        return 128 - code if code < 0 else code

    def last_words(self) -> str:
        self._reader.join(0.2)  # A background job may keep the pipe open.
        return as_text(self._output).strip()

    def kill(self, with_commands: bool) -> None:
        if self.exit_code() is None:
            for group in self.child.groups() if with_commands else [self.child.process.pid]:
                with suppress(OSError):
                    os.killpg(group, signal.SIGKILL)
            _is_readable(self.child.ended, within_s=5)
        os.close(self.child.ended)

    def _read(self) -> None:
        with self.child.output as output:
            while data := output.read(2**16):
                self._output = (self._output + data)[-LAST_WORDS_BYTES:]


class _Session:
    """The logs from which a harness resumes: files of JSON lines, which it only appends to."""

    def __init__(self, directory: str, request_mark: str) -> None:
        self.directory = directory
        self._request_mark = request_mark.encode()
        self._marked: dict[str, int] = {}

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for directory, _, names in os.walk(self.directory):
            for path in (os.path.join(directory, name) for name in names if name.endswith(".jsonl")):
                with suppress(OSError):
                    sizes[path] = os.path.getsize(path)
        return sizes

    def mark(self, wait: bool = True) -> None:
        """Note how far the logs go. With `wait`, first let a harness that writes them late catch up."""
        deadline, sizes = time.monotonic() + SESSION_WAIT_S, self.sizes()
        while wait and self._request_mark and time.monotonic() < deadline:
            if any(self._has_request(path, size) for path, size in sizes.items()):
                break
            time.sleep(0.002)
            sizes = self.sizes()
        self._marked = sizes

    def rewind(self) -> None:
        for path, size in self.sizes().items():
            with suppress(OSError):
                if path not in self._marked:
                    os.unlink(path)
                elif size > self._marked[path]:
                    os.truncate(path, self._marked[path])

    def _has_request(self, path: str, size: int) -> bool:
        start = self._marked.get(path, 0)
        with suppress(OSError), open(path, "rb") as file:
            file.seek(start)
            added = file.read(max(size - start, 0))
            return self._request_mark in added and added.endswith(b"\n")
        return False


def _is_readable(fd: int, within_s: float = 0) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(within_s * 1000))
