"""The guest's entry point. It runs as the daemon, as a relay to the daemon, or as `apply_patch`."""

from __future__ import annotations

import fcntl
import gc
import os
import socket
import sys
import threading
import time
from contextlib import suppress

from . import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

START_TIMEOUT_S = 20
# This path is relative to the state directory, whose own path may be too long for a socket's address.
SOCKET = "guest.sock"


def main(role: str, *arguments: str) -> None:
    if role == "apply_patch":
        from .patch import run_as_command

        raise SystemExit(run_as_command(arguments))
    # `command`, followed by a role, starts this program again. It must be read before the process is renamed.
    command = [sys.executable, *linux.command_line()[1 : -1 - len(arguments)]]
    linux.rename_process("outlast-guest" if role == "serve" else "outlast-relay")
    _start(role, command, *arguments)


def _start(
    role: str,
    command: list[str],
    workspace: str,
    state_dir: str,
    listen_fd: str = "",
    abandoned_after_s: str = "",
    inventory_fd: str = "",
) -> None:
    workspace, state_dir = os.path.realpath(workspace), os.path.realpath(state_dir)
    os.makedirs(state_dir, mode=0o700, exist_ok=True)
    os.chdir(state_dir)

    def serve(listener: socket.socket) -> None:
        from .daemon import Daemon
        from .environment import Environment

        listener.set_inheritable(False)
        os.chdir("/")
        os.umask(0o022)
        # By default, the garbage collector would go through a large index again and again.
        gc.set_threshold(100_000)
        daemon = Daemon(
            Environment(workspace, state_dir, command), int(inventory_fd) if inventory_fd else None
        )
        daemon.serve(listener, float(abandoned_after_s) if abandoned_after_s else None)
        os.write(2, b"no worker came back to it\n")
        os._exit(0)

    if role == "relay":
        _relay(_reach_daemon(serve))
    elif listen_fd:
        serve(socket.socket(fileno=int(listen_fd)))
    else:
        # If a relay has already started a daemon, wait. Exiting could end the container.
        while (listener := _listen()) is None:
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            time.sleep(1)
        serve(listener)


def _listen() -> socket.socket | None:
    """Listen as the only daemon, or return None if there is one. The lock is held until the process ends."""
    lock = os.open("guest.lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    with suppress(FileNotFoundError):
        os.unlink(SOCKET)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(SOCKET)
    listener.listen(64)
    return listener


def _reach_daemon(serve: Callable[[socket.socket], None]) -> socket.socket:
    deadline = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline:
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(SOCKET) == 0:
            return connection
        connection.close()
        _start_daemon(serve)
    raise SystemExit("The guest did not start.")


def _start_daemon(serve: Callable[[socket.socket], None]) -> None:
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return
    try:
        listener = _listen()
        if listener is None:
            time.sleep(0.02)
            return
        os.setsid()
        if os.fork() == 0:
            null = os.open(os.devnull, os.O_RDWR)
            for stream in range(3):
                os.dup2(null, stream)
            linux.rename_process("outlast-guest")
            serve(listener)
    except OSError as error:
        os.write(2, f"The guest cannot start: {error}\n".encode())
        time.sleep(1)
    finally:
        os._exit(0)


def _relay(connection: socket.socket) -> None:
    def copy(source: int, sink: int) -> None:
        with suppress(OSError):
            while data := os.read(source, 2**20):
                linux.write_all(sink, data)
        os._exit(0)

    threading.Thread(target=copy, args=(0, connection.fileno()), daemon=True).start()
    copy(connection.fileno(), 1)
