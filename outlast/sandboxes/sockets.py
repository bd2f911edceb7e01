"""Unix sockets in directories whose paths are longer than the 108 bytes that an address may have."""

import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    made = socket.socket(socket.AF_UNIX)
    try:
        made.settimeout(timeout_s)
        with _short_path(directory) as short:
            attach(made, f"{short}/{name}")
    except OSError:
        made.close()
        raise
    return made


@contextmanager
def _short_path(directory: Path) -> Iterator[str]:
    if sys.platform == "linux":
        handle = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{handle}"
        finally:
            os.close(handle)
    else:
        with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
            os.symlink(directory.absolute(), f"{temporary}/link")
            yield f"{temporary}/link"
