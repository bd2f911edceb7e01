"""Carries many connections over one byte stream, between a container and the proxy outside it.

The inside runs this file as a script, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import socket
import struct
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress

_HEADER = struct.Struct(">BII")
"""A frame's kind, the number of its connection, and the size of its body."""
LISTEN, LISTENING, OPEN, DATA, TAKEN, STOP = range(6)
_CHUNK_BYTES = 2**18
_WINDOW = 8
"""Chunks of one connection that may be under way, so that one that is held or slow blocks no other."""


class _Stream:
    def __init__(self) -> None:
        self.received: asyncio.Queue[bytes] = asyncio.Queue(_WINDOW + 1)
        self.window = asyncio.Semaphore(_WINDOW)
        self.is_unwanted = False


class _End:
    def __init__(
        self, receive: Callable[[], Awaitable[bytes]], send: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self._receive, self._send = receive, send
        self._loop = asyncio.get_running_loop()
        self._streams: dict[int, _Stream] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Until the other end is gone."""
        buffer = bytearray()
        while data := await self._receive():
            buffer += data
            while len(buffer) >= _HEADER.size:
                kind, number, size = _HEADER.unpack_from(buffer)
                end = _HEADER.size + size
                if len(buffer) < end:
                    break
                self._handle(kind, number, bytes(buffer[_HEADER.size : end]))
                del buffer[:end]

    def _handle(self, kind: int, number: int, body: bytes) -> None:
        if not (stream := self._streams.get(number)):
            return
        if kind == DATA:
            stream.received.put_nowait(body)
        else:
            stream.is_unwanted |= kind == STOP
            stream.window.release()

    async def _tell(self, kind: int, number: int, body: bytes = b"") -> None:
        await self._send(_HEADER.pack(kind, number, len(body)) + body)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _carry(self, number: int, connection: socket.socket) -> None:
        stream = self._streams[number] = _Stream()
        connection.setblocking(False)

        async def send() -> None:
            with suppress(OSError):
                while not stream.is_unwanted and (
                    data := await self._loop.sock_recv(connection, _CHUNK_BYTES)
                ):
                    await stream.window.acquire()
                    await self._tell(DATA, number, data)
            await self._tell(DATA, number)

        async def deliver() -> None:
            while data := await stream.received.get():
                try:
                    await self._loop.sock_sendall(connection, data)
                except OSError:
                    await self._tell(STOP, number)
                else:
                    await self._tell(TAKEN, number)
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

        async def both() -> None:
            with connection:
                await asyncio.gather(send(), deliver())
            del self._streams[number]

        self._start(both())


class Outside(_End):
    def __init__(
        self, receive: Callable[[], Awaitable[bytes]], send: Callable[[bytes], Awaitable[None]]
    ) -> None:
        super().__init__(receive, send)
        self._listeners: list[tuple[asyncio.Event, Callable[[socket.socket], None]]] = []

    async def listen(self, address: tuple[str, int], accept: Callable[[socket.socket], None]) -> None:
        answered = asyncio.Event()
        self._listeners.append((answered, accept))
        await self._tell(LISTEN, len(self._listeners) - 1, json.dumps(address).encode())
        await answered.wait()

    def _handle(self, kind: int, number: int, body: bytes) -> None:
        if kind == LISTENING:
            self._listeners[number][0].set()
        elif kind == OPEN:
            ours, theirs = socket.socketpair()
            self._carry(number, ours)
            self._listeners[int(body)][1](theirs)
        else:
            super()._handle(kind, number, body)


class Inside(_End):
    _numbers = itertools.count()

    def _handle(self, kind: int, number: int, body: bytes) -> None:
        if kind == LISTEN:
            self._start(self._listen(number, *json.loads(body)))
        else:
            super()._handle(kind, number, body)

    async def _listen(self, index: int, host: str, port: int) -> None:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=1024)
        except OSError:
            return  # The sandbox has a server of its own on that port.
        finally:
            await self._tell(LISTENING, index)
        listener.setblocking(False)
        while True:
            connection, _ = await self._loop.sock_accept(listener)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            number = next(self._numbers)
            # This frame is written before the connection's task first runs, so it precedes the data.
            self._carry(number, connection)
            await self._tell(OPEN, number, b"%d" % index)


async def _serve_standard_streams() -> None:
    stdin = asyncio.StreamReader(limit=_CHUNK_BYTES)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdin), sys.stdin)

    async def send(data: bytes) -> None:
        """It may block, but briefly: the outside reads every frame at once."""
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    await Inside(lambda: stdin.read(2**20), send).run()


if __name__ == "__main__":
    asyncio.run(_serve_standard_streams())
