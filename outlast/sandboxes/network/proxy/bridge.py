"""Carries many connections over one byte stream, between a container and the proxy outside it.

The container runs this file as a script, so it may use only the standard library of Python 3.8.
"""

from __future__ import annotations

import array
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
OPEN, DATA, TAKEN, STOP, RESET = range(5)
"""The kinds of frame that belong to one connection."""
LISTEN, CATCH_UP, DONE, QUERY, ANSWER, PACKET = range(5, 11)
"""`Outside` sends the first two and gets `DONE`. `Inside` sends a DNS `QUERY` or an observed `PACKET`."""
HAND_OVER_SOCKET = "outlast-interception"
_PACKET_BYTES = 4096
_PROBE_S = 0.02
_CHUNK_BYTES = 2**18
_WINDOW = 8
"""How many chunks of one connection may be in transit. The limit keeps a slow one from blocking others."""


def reset_on_close(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def probe(connection: socket.socket) -> None:
    """Provoke an error if the client has closed the connection, but not if it has only finished sending.

    TCP tells the two apart only when something is sent. So this sends an urgent byte, which a reader skips.
    """
    if connection.family != socket.AF_UNIX:
        with suppress(OSError):
            connection.send(b"\0", socket.MSG_OOB)


class _Stream:
    def __init__(self) -> None:
        self.events: asyncio.Queue[bytes | int] = asyncio.Queue(_WINDOW + 3)
        """The other end's chunks, of which the last is empty.

        The queue also gets `DONE` when this end has sent everything, and `RESET` when either end resets.
        """
        self.window = asyncio.Semaphore(_WINDOW)
        self.is_unwanted = False
        self.is_reset = False

    def reset(self) -> None:
        self.is_reset = True


class _End:
    def __init__(
        self, receive: Callable[[], Awaitable[bytes]], send: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self._receive, self._send = receive, send
        self._loop = asyncio.get_running_loop()
        self._streams: dict[int, _Stream] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Handle frames until the other end is gone."""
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
        if kind in (DATA, RESET):
            stream.events.put_nowait(body if kind == DATA else RESET)
        else:
            stream.is_unwanted |= kind == STOP
            stream.window.release()

    async def _tell(self, kind: int, number: int, body: bytes = b"") -> None:
        await self._send(_HEADER.pack(kind, number, len(body)) + body)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _carry(self, number: int, connection: socket.socket) -> _Stream:
        stream = self._streams[number] = _Stream()
        connection.setblocking(False)

        async def carry() -> None:
            sending = self._loop.create_task(self._send_from(connection, number, stream))
            with connection:
                await self._deliver_to(connection, number, stream)
                sending.cancel()
                await asyncio.wait([sending])
            del self._streams[number]

        self._start(carry())
        return stream

    async def _send_from(self, connection: socket.socket, number: int, stream: _Stream) -> None:
        with suppress(OSError):
            while not stream.is_unwanted and (data := await self._loop.sock_recv(connection, _CHUNK_BYTES)):
                await stream.window.acquire()
                await self._tell(DATA, number, data)
        if not stream.is_reset:
            await self._tell(DATA, number)
        if stream.is_reset or await self._is_gone(connection):
            await self._tell(RESET, number)
            stream.events.put_nowait(RESET)
        else:
            stream.events.put_nowait(DONE)

    async def _deliver_to(self, connection: socket.socket, number: int, stream: _Stream) -> None:
        directions = 2
        while directions and (event := await stream.events.get()) != RESET:
            try:
                if isinstance(event, int):
                    directions -= 1
                elif event:
                    await self._loop.sock_sendall(connection, event)
                    await self._tell(TAKEN, number)
                else:
                    directions -= 1
                    connection.shutdown(socket.SHUT_WR)
            except OSError:
                await self._tell(STOP, number)
        if directions:
            reset_on_close(connection)

    async def _is_gone(self, connection: socket.socket) -> bool:
        """Whether the client has closed a connection on which it has already sent its last byte."""
        return False


class Outside(_End):
    def __init__(
        self,
        receive: Callable[[], Awaitable[bytes]],
        send: Callable[[bytes], Awaitable[None]],
        answer: Callable[[bytes], bytes],
        observe: Callable[[bytes], None],
    ) -> None:
        """`answer` replies to a DNS query, and runs in a thread. `observe` takes a packet."""
        super().__init__(receive, send)
        self._answer, self._observe = answer, observe
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[bytes]] = {}
        self._listeners: dict[int, Callable[[socket.socket, Callable[[], None]], None]] = {}

    async def listen(
        self, address: tuple[str, int], accept: Callable[[socket.socket, Callable[[], None]], None]
    ) -> None:
        """`accept` gets each connection, and a function to call before closing one that has failed."""
        number = next(self._numbers)
        self._listeners[number] = accept
        if error := await self._ask(LISTEN, number, json.dumps(address).encode()):
            del self._listeners[number]
            raise OSError(error.decode())

    async def catch_up(self) -> None:
        await self._ask(CATCH_UP, next(self._numbers))

    async def _ask(self, kind: int, number: int, body: bytes = b"") -> bytes:
        self._asked[number] = self._loop.create_future()
        done = self._asked[number]
        await self._tell(kind, number, body)
        return await done

    async def _reply(self, number: int, query: bytes) -> None:
        await self._tell(ANSWER, number, await self._loop.run_in_executor(None, self._answer, query))

    def _handle(self, kind: int, number: int, body: bytes) -> None:
        if kind == DONE:
            self._asked.pop(number).set_result(body)
        elif kind == QUERY:
            self._start(self._reply(number, body))
        elif kind == PACKET:
            self._observe(body)
        elif kind == OPEN:
            ours, theirs = socket.socketpair()
            self._listeners[int(body)](theirs, self._carry(number, ours).reset)
        else:
            super()._handle(kind, number, body)


class Inside(_End):
    def __init__(self, receive: Callable[[], Awaitable[bytes]], sockets: list[socket.socket]) -> None:
        """`sockets` are those that `interception.py` makes."""
        super().__init__(receive, _write)
        self._numbers = itertools.count()
        self._askers: dict[int, tuple[str, int]] = {}
        self._answers, self._queries = sockets[0], sockets[-1]
        for each, take in zip(sockets, (self._take_packets, self._take_query)):  # noqa: B905 (Python 3.8)
            each.setblocking(False)
            self._loop.add_reader(each, take)

    def _handle(self, kind: int, number: int, body: bytes) -> None:
        if kind == LISTEN:
            self._start(self._listen(number, *json.loads(body)))
        elif kind == CATCH_UP:
            self._start(self._catch_up(number))
        elif kind == ANSWER:
            with suppress(OSError):
                self._queries.sendto(body, self._askers.pop(number))
        else:
            super()._handle(kind, number, body)

    def _take_packets(self) -> None:
        with suppress(BlockingIOError):
            while True:
                self._start(self._tell(PACKET, 0, self._answers.recv(_PACKET_BYTES)))

    def _take_query(self) -> None:
        number = next(self._numbers)
        with suppress(OSError):
            query, self._askers[number] = self._queries.recvfrom(_PACKET_BYTES)
            self._start(self._tell(QUERY, number, query))

    async def _catch_up(self, number: int) -> None:
        self._take_packets()
        # Yield a few times, so that tasks which are about to pass on a packet or a hang-up go first.
        for _ in range(4):
            await asyncio.sleep(0)
        await self._tell(DONE, number)

    async def _is_gone(self, connection: socket.socket) -> bool:
        probe(connection)
        await asyncio.sleep(_PROBE_S)
        try:
            connection.getpeername()
        except OSError:
            return True
        return False

    async def _listen(self, index: int, host: str, port: int) -> None:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            await self._tell(DONE, index, str(error).encode())
            return
        await self._tell(DONE, index)
        listener.setblocking(False)
        while True:
            connection, _ = await self._loop.sock_accept(listener)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            number = next(self._numbers)
            # This frame is written before the connection's task first runs, so it precedes the data.
            self._carry(number, connection)
            await self._tell(OPEN, number, b"%d" % index)


async def _write(data: bytes) -> None:
    """This may block, but only briefly, since the other end reads every frame at once."""
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _take_over_sockets() -> list[socket.socket]:
    """Receive the sockets from a helper container, which alone has the rights to make them.

    No command has run in the sandbox yet, so none can connect in the helper's place.
    """
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("\0" + HAND_OVER_SOCKET)
        listener.listen()
        with listener.accept()[0] as helper:
            [(_, _, descriptors)] = helper.recvmsg(1, socket.CMSG_SPACE(64))[1]
    return [socket.socket(fileno=each) for each in array.array("i", descriptors)]


async def _serve_standard_streams() -> None:
    stdin = asyncio.StreamReader(limit=_CHUNK_BYTES)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdin), sys.stdin)

    await Inside(lambda: stdin.read(2**20), _take_over_sockets()).run()


if __name__ == "__main__":
    asyncio.run(_serve_standard_streams())
