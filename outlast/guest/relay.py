"""Runs a harness from one model request to the next. Between operations, the harness waits for a reply."""

from __future__ import annotations

import binascii
import os
import select
import signal
import tempfile
import threading
import time
from contextlib import suppress

from .environment import resolve
from .gateway import Gateway, WaitingRequest
from .harness_session import HarnessSession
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
        """Give the model's reply to the waiting request. If no request waits, start the harness instead.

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
            program.session.wait_for_request()
            # A resumed program only repeats the request that is saved. If that were saved too, the session
            # would record each resume, and Claude Code refuses to resume one turn a third time.
            if handed_over or not operation["reply"]:
                program.session.save()
            return {"ok": True, "text": "", "relayed": {**relayed, "headers": request.headers}}, request.body
        code = program.exit_code()
        if code == 0:
            program.session.save()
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
        """Start the harness. Returns None, or a failed outcome if its program or its session is missing."""
        environment, gateway = self._environment, self._gateway
        home = environment.variables["HOME"]

        def filled(text: str) -> str:
            return text.replace(GATEWAY_URL, gateway.url).replace(HOME_PATH, home)

        paths = (resolve(each, "", environment.variables) for each in wanted["paths"])
        found = (environment.find(each, or_installed=True) for each in paths)
        if not (path := next(filter(None, found), None)):
            return {"ok": False, "text": "", "relayed": {"missing": "program"}}
        session = HarnessSession(home, environment.state_dir, wanted["session_mark"])
        if not wanted["resumes"]:
            session.forget()
        if not session.restore(os.path.join(home, wanted["session"])) and wanted["resumes"]:
            return {"ok": False, "text": "", "relayed": {"missing": "session"}}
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
        """Wait for the harness's next request. None if it ends, times out or is interrupted first."""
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
        """End the program. What it has added to its session since its last request is dropped."""
        program, self._program = self._program, None
        if program:
            program.kill(with_commands)
        if self._reported:
            self._gateway.waiting.append(self._reported)
        self._reported = None
        self._gateway.refuse_waiting()


class _Program:
    def __init__(self, child: ChildProcess, session: HarnessSession) -> None:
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


def _is_readable(fd: int, within_s: float = 0) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(within_s * 1000))
