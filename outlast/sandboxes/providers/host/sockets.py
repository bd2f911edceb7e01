"""Unix sockets in directories whose paths are longer than the 108 bytes that an address may have."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

_TIMEOUT_S = 10


def listen_in(directory: Path, name: str) -> socket.socket:
    listener = _socket_in(directory, name, socket.socket.bind, None)
    listener.listen(128)
    return listener


def connect_in(directory: Path, name: str) -> socket.socket:
    return _socket_in(directory, name, socket.socket.connect, _TIMEOUT_S)


def _socket_in(
    directory: Path, name: str, attach: Callable[[socket.socket, str], None], timeout_s: float | None
) -> socket.socket:
    handle = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    made = socket.socket(socket.AF_UNIX)
    try:
        made.settimeout(timeout_s)
        attach(made, f"/proc/self/fd/{handle}/{name}")
    except OSError:
        made.close()
        raise
    finally:
        os.close(handle)
    return made
