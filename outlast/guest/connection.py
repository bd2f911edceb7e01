"""One worker's connection to the guest."""

from __future__ import annotations

import json
import socket
import threading
from contextlib import suppress

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from .wire import Item, Message


class Connection:
    def __init__(self, peer: socket.socket) -> None:
        self.busy = False
        self._peer = peer
        self._reader = peer.makefile("rb")
        self._sending = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def receive(self) -> tuple[Message, bytes]:
        head, data = wire.LENGTHS.unpack(self._read(wire.LENGTHS.size))
        return json.loads(self._read(head)), self._read(data)

    def items(self) -> Iterator[Item]:
        while True:
            message, data = self.receive()
            if message["type"] == "end":
                return
            yield from wire.unbatch(message, data)

    def send(self, frame: bytes) -> None:
        with self._sending:
            self._peer.sendall(frame)

    def is_open(self) -> bool:
        """False once the worker is gone, even if nothing has been read from it since."""
        try:
            return self._peer.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) != b""
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def hang_up(self) -> None:
        with suppress(OSError):
            self._peer.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed.set()
        self.hang_up()
        with self._sending:
            self._reader.close()
            self._peer.close()

    def _read(self, length: int) -> bytes:
        data = self._reader.read(length)
        if len(data) < length:
            raise ConnectionError("the worker hung up")
        return data

    def _keep_alive(self) -> None:
        with suppress(OSError):
            while not self._closed.wait(wire.KEEP_ALIVE_S):
                if self.busy:
                    self.send(wire.frame({"type": "alive"}))
