"""Runs a person's command for `outlast shell`, on a terminal or on pipes. No checkpoint follows it."""

from __future__ import annotations

import fcntl
import os
import select
import struct
import subprocess
import termios
import threading
from contextlib import suppress

from . import linux, wire
from .child_processes import ChildProcess, ChildProcesses
from .connection import Connection
from .environment import UNATTENDED, Environment

TRAILING_READS = 64
"""How often the output is read after the command has ended. A background job may write for ever."""


def attach(
    connection: Connection, request: wire.Message, environment: Environment, children: ChildProcesses
) -> None:
    # The shell looks the command up, and gives the usual message and exit code if there is none.
    command = request["command"] or [environment.find("bash") or "sh"]
    script, variables = 'exec "$@"', environment.variables
    if request["term"]:
        keyboard, device = os.openpty()
        _resize(keyboard, request["size"])
        # A session's leader is controlled by the first terminal that it opens, so Ctrl-C and jobs work.
        script += f" <>{os.ttyname(device)} >&0 2>&0"
        variables = {name: value for name, value in variables.items() if UNATTENDED.get(name) != value}
        variables.update(TERM=request["term"], PS1="sandbox:$PWD$ ")
        stdin, stderr = subprocess.DEVNULL, subprocess.STDOUT
    else:
        stdin, keyboard = os.pipe()
        stderr = subprocess.PIPE
    argv = ["/bin/sh", "-c", script, "sh", *command]
    child = children.start(argv, environment.workspace, variables, stdin, stderr)
    if not request["term"]:
        os.close(stdin)
    reader = threading.Thread(target=_take_input, args=(connection, keyboard), daemon=True)
    reader.start()
    errors = child.process.stderr
    streams = {child.output.fileno(): "stdout", errors.fileno(): "stderr"} if errors else {keyboard: "stdout"}
    _send_output(connection, child, streams)
    code = child.process.returncode
    connection.send(wire.frame({"type": "done", "exit_code": 128 - code if code < 0 else code}))
    # The worker hangs up first. If its input met a closed connection, it would lose what it has not read.
    reader.join()


def _take_input(connection: Connection, keyboard: int) -> None:
    with suppress(OSError, ValueError):
        while True:
            message, data = connection.receive()
            with suppress(OSError):  # The command has ended, or has closed its input.
                if message["type"] == "end":
                    os.close(keyboard)
                elif message["type"] == "resize":
                    _resize(keyboard, message["size"])
                else:
                    linux.write_all(keyboard, data)


def _send_output(connection: Connection, child: ChildProcess, streams: dict[int, str]) -> None:
    reads_left = TRAILING_READS
    while reads_left:
        ready = set(select.select([child.ended, *streams], [], [])[0])
        if ready == {child.ended}:
            return
        reads_left -= child.ended in ready
        for fd in ready - {child.ended}:
            if data := os.read(fd, 2**16):
                connection.send(wire.frame({"type": streams[fd]}, data))
            else:
                del streams[fd]


def _resize(terminal: int, size: list[int]) -> None:
    columns, rows = size
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
