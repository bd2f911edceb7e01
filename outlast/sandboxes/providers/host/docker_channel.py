"""The standard streams of a `docker exec`, as a channel."""

import asyncio
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from outlast.sandboxes.provider import SandboxLost

_HEADER = struct.Struct(">B3xL")
_STDOUT = 1
_Result = TypeVar("_Result")


class ExecChannel:
    """Drives the SDK's own socket, since asyncio's streams cannot adopt one that already speaks TLS."""

    def __init__(self, hijacked: Any) -> None:
        self._hijacked = hijacked
        self._socket: socket.socket = getattr(hijacked, "_sock", hijacked)
        self._socket.setblocking(False)
        self._received = bytearray()
        self._sending = asyncio.Lock()
        self._waiting: set[Callable[[], None]] = set()

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            async with self._sending:
                while rest:
                    rest = rest[await self._when_ready(self._socket.send, rest, writing=True) :]
        except OSError as error:
            raise SandboxLost(f"the sandbox's container is gone: {error}") from None

    async def receive(self) -> bytes:
        with suppress(OSError):
            while not (output := self._take_output()):
                more = await self._when_ready(self._socket.recv, 2**20, writing=False)
                if not more:
                    break
                self._received += more
            return output
        return b""

    async def close(self) -> None:
        for wake in [*self._waiting]:
            wake()
        self._hijacked._response.close()
        self._hijacked.close()
        self._socket.close()

    def _take_output(self) -> bytes:
        """Standard output from the whole frames received so far."""
        output = bytearray()
        while len(self._received) >= _HEADER.size:
            stream, size = _HEADER.unpack_from(self._received)
            end = _HEADER.size + size
            if len(self._received) < end:
                break
            if stream == _STDOUT:
                output += self._received[_HEADER.size : end]
            del self._received[:end]
        return bytes(output)

    async def _when_ready(self, call: Callable[[Any], _Result], argument: Any, *, writing: bool) -> _Result:
        while True:
            try:
                return call(argument)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                await self._ready(writing)

    async def _ready(self, writing: bool) -> None:
        loop, fd, woken = asyncio.get_running_loop(), self._socket.fileno(), asyncio.Event()

        def wake() -> None:
            # Remove the callback only once: after `close`, the descriptor's number may belong to another
            # file.
            if not woken.is_set():
                woken.set()
                (loop.remove_writer if writing else loop.remove_reader)(fd)
                self._waiting.discard(wake)

        self._waiting.add(wake)
        (loop.add_writer if writing else loop.add_reader)(fd, wake)
        try:
            await woken.wait()
        finally:
            wake()
