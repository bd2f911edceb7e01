"""Runs commands: their variables, their time limit, and what they leave running."""

from __future__ import annotations

import os
import select
import signal
import threading
import time
from contextlib import suppress

from .children import Child, Children
from .output import Capture, Masker, OutputStream, spellings
from .wire import SETUP_TIMEOUT_S, Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from .wire import Message

TERMINATE_GRACE_S = 0.5
TRAILING_OUTPUT_S = 0.1
KEPT_OUTPUTS = 8
KEPT_OUTPUTS_BYTES = 64 * 2**20

DEFAULTS = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
UNATTENDED = {
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "MANPAGER": "cat",
    "EDITOR": "true",
    "VISUAL": "true",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
    "PIP_NO_INPUT": "1",
    "PYTHONUNBUFFERED": "1",
}
CA_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
)
SYSTEM_CA_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


class ShellRunner:
    def __init__(self, root: str, state_dir: str) -> None:
        self.children = Children()
        self._root = root
        self._state_dir = state_dir
        self._variables: dict[str, str] = {}
        self._secrets: set[str] = set()
        self._outputs: list[tuple[str, int]] = []

    def configure(self, environment: Message) -> None:
        variables = {**DEFAULTS, **os.environ, **UNATTENDED}
        if variables.get("HOME", "/") == "/" or not os.access(variables["HOME"], os.W_OK):
            variables["HOME"] = os.path.join(self._state_dir, "home")
            os.makedirs(variables["HOME"], exist_ok=True)
        if environment["ca_certificates"]:
            variables.update(dict.fromkeys(CA_VARIABLES, self._trust(environment["ca_certificates"])))
        self._variables = {**variables, "PWD": self._root, **environment["variables"]}
        self.take_secrets(environment["secrets"])
        with suppress(OSError):
            self._furnish(self._variables["HOME"])

    def take_secrets(self, secrets: dict[str, str]) -> None:
        self._variables.update(secrets)
        # Earlier secrets stay masked, since files and processes may still hold them.
        self._secrets.update(spelling for secret in secrets.values() for spelling in spellings(secret))

    def _furnish(self, home: str) -> None:
        """What models take for granted: that `python` is a command, and that git can commit."""
        if not self._find("python") and (python3 := self._find("python3")):
            programs = os.path.join(self._state_dir, "bin")
            os.makedirs(programs, exist_ok=True)
            self._variables["PATH"] += f":{programs}"
            with suppress(FileExistsError):
                os.symlink(python3, os.path.join(programs, "python"))
        if not f"{home}/".startswith(f"{self._root}/"):
            with open(os.path.join(home, ".gitconfig"), "x") as config:
                config.write("[user]\nname = Agent\nemail = agent@sandbox.invalid\n")

    def masker(self) -> Masker:
        return Masker(self._secrets)

    def set_up(self, command: str) -> None:
        try:
            outcome = self.run("setup", {"script": command, "timeout_s": SETUP_TIMEOUT_S}, OutputStream())
        except (OSError, ValueError) as error:
            outcome = {"ok": False, "text": self.masker().mask(str(error))}
        if not outcome["ok"]:
            shown, said = self.masker().mask(command)[:200], outcome["text"][-1500:]
            raise Refusal("setup_failed", f"Mend the sandbox's setup command `{shown}`, which failed: {said}")

    def run(self, name: str, operation: Message, live: OutputStream) -> Message:
        stem = os.path.join(self._state_dir, name)
        capture, masker = Capture(stem + ".log"), self.masker()

        def record(masked: bytes) -> None:
            capture.add(masked)
            live.add(masked)

        script = stem + ".sh"
        try:
            child = self._start(script, operation["script"])
            in_time = _supervise(child, operation["timeout_s"], lambda data: record(masker.feed(data)))
        finally:
            with suppress(OSError):
                os.unlink(script)
        record(masker.flush())
        text = capture.finish()
        self._prune(stem + ".log")

        code: int | None = None
        if in_time:
            code = child.process.returncode
            code = 128 - code if code < 0 else code
            mark = f"[exit code {code}]" if code or not text else ""
        else:
            mark = f"[timed out after {operation['timeout_s']:g} s; the command and its children were ended]"
        if mark and text and not text.endswith("\n"):
            text += "\n"
        return {"text": text + mark, "ok": code == 0, "exit_code": code}

    def _start(self, script: str, source: str) -> Child:
        # An earlier command may have removed either.
        os.makedirs(self._state_dir, mode=0o700, exist_ok=True)
        os.makedirs(self._root, exist_ok=True)
        if not os.access(self._root, os.X_OK):
            os.chmod(self._root, 0o755)
        with open(script, "wb") as file:
            file.write(source.encode(errors="replace"))
        return self.children.start([self._find("bash") or "/bin/sh", script], self._root, self._variables)

    def _find(self, program: str) -> str | None:
        directories = f"{self._variables['PATH']}:{DEFAULTS['PATH']}".split(":")
        paths = (os.path.join(self._root, directory, program) for directory in directories)
        return next((path for path in paths if os.access(path, os.X_OK)), None)

    def _trust(self, certificates: str) -> str:
        system = b""
        for path in (os.environ.get("SSL_CERT_FILE", ""), *SYSTEM_CA_FILES):
            with suppress(OSError), open(path, "rb") as file:
                system = file.read()
                break
        bundle = os.path.join(self._state_dir, "ca-certificates.pem")
        with open(bundle, "wb") as sink:
            sink.write(system + b"\n" + certificates.encode())
        return bundle

    def _prune(self, newest: str) -> None:
        with suppress(OSError):
            self._outputs = [kept for kept in self._outputs if kept[0] != newest]
            self._outputs.append((newest, os.path.getsize(newest)))
        while (
            len(self._outputs) > KEPT_OUTPUTS or sum(size for _, size in self._outputs) > KEPT_OUTPUTS_BYTES
        ):
            with suppress(OSError):
                os.unlink(self._outputs.pop(0)[0])


def _supervise(child: Child, timeout_s: float, sink: Callable[[bytes], None]) -> bool:
    """Pass the child's output on until it ends, and tell whether it did so in time."""
    output = child.output.fileno()
    poll = select.poll()
    poll.register(output, select.POLLIN)
    poll.register(child.ended, select.POLLIN)
    waiting = {output, child.ended}

    def pump(until: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while until in waiting:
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

    in_time = pump(child.ended, timeout_s)
    if not in_time:
        groups = child.groups()
        _signal(groups, signal.SIGTERM)
        pump(child.ended, TERMINATE_GRACE_S)
        _signal(groups | child.groups(), signal.SIGKILL)
        pump(child.ended, 5)
    if pump(output, TRAILING_OUTPUT_S):
        child.output.close()
    else:
        with suppress(RuntimeError):  # No thread is to be had when a command has used up the processes.
            threading.Thread(target=_discard_output, args=(child,), daemon=True).start()
    os.close(child.ended)
    return in_time


def _signal(groups: set[int], number: signal.Signals) -> None:
    for group in groups:
        with suppress(OSError):
            os.killpg(group, number)


def _discard_output(child: Child) -> None:
    """A background job keeps the pipe. It would block if nobody read, and die if it were closed."""
    with child.output:
        while child.output.read(2**16):
            pass
