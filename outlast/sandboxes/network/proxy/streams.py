"""Moving bytes and HTTP events over sockets, plain or TLS, in both directions at once.

Each direction is a flow: a generator that yields what it waits for. One thread runs all the flows of a
connection, since threads cannot share a TLS socket.
"""

import select
import socket
import ssl
from collections.abc import Generator
from contextlib import suppress
from typing import Any, TypeVar

import h11

CHUNK_BYTES = 2**18
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_TLS_RECORD_BYTES = 2**14

T = TypeVar("T")
Wait = tuple[socket.socket, int]
"""A socket, and the poll events to wait for. An error on the socket ends the wait too."""
Flow = Generator[Wait | None, None, T]
"""A flow yields None to give the other flows a turn."""


def wait_for(*waits: Wait, timeout_s: float | None = None) -> list[socket.socket]:
    """The sockets that are ready, once there is one or the time is up."""
    events: dict[int, int] = {}
    for each, wanted in waits:
        events[each.fileno()] = events.get(each.fileno(), 0) | wanted
    poll = select.poll()
    for descriptor, wanted in events.items():
        poll.register(descriptor, wanted)
    ready = dict(poll.poll(None if timeout_s is None else max(0, timeout_s) * 1000))
    return [each for each, _ in waits if each.fileno() in ready]


def race(*flows: Flow[T], patience_s: float | None = None) -> T:
    """Run the flows until one of them ends, and return its result. The others can be run further later."""
    while True:
        try:
            waits = [next(flow) for flow in flows]
        except StopIteration as ended:
            result: T = ended.value
            return result
        if None not in waits and not wait_for(*filter(None, waits), timeout_s=patience_s):
            raise TimeoutError("it does not answer")


class Peer:
    """One end of a connection. It carries HTTP/1.1 events, or bytes once it is a tunnel."""

    def __init__(self, connection: socket.socket, our_role: Any = h11.CLIENT) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.http = h11.Connection(our_role, max_incomplete_event_size=CHUNK_BYTES)
        self.has_spoken = False
        """Whether any byte of its present HTTP message has come."""

    @property
    def is_tls(self) -> bool:
        return isinstance(self.socket, ssl.SSLSocket)

    def begin_again(self) -> None:
        """Reset the HTTP state when the connection becomes a tunnel to one server, as after `CONNECT`."""
        early = self.http.trailing_data[0]
        self.http = h11.Connection(self.http.our_role, max_incomplete_event_size=CHUNK_BYTES)
        if early:
            self.http.receive_data(early)

    def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> Flow[None]:
        """Shake hands as a client of `server_name`, or as the server if no name is given."""
        self.socket = secured = context.wrap_socket(
            self.socket,
            server_side=server_name is None,
            server_hostname=server_name,
            do_handshake_on_connect=False,
        )
        while True:
            try:
                return secured.do_handshake()
            except ssl.SSLWantReadError:
                yield secured, select.POLLIN
            except ssl.SSLWantWriteError:
                yield secured, select.POLLOUT

    def read(self) -> Flow[bytes]:
        """Some bytes, or none when the other end has sent its last."""
        yield None
        while (data := self._read_now()) is None:
            yield self.socket, select.POLLIN
        return data

    def write(self, data: bytes) -> Flow[None]:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except WOULD_BLOCK:
                yield self.socket, select.POLLOUT

    def receive(self) -> Flow[object]:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            data = yield from self.read()
            self.has_spoken |= bool(data)
            self.http.receive_data(data)
        return event

    def send(self, event: h11.Event) -> Flow[None]:
        return self.write(self.http.send(event) or b"")

    def reuse(self) -> bool:
        """Get ready for the next request, if the connection can take one."""
        if reusable := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
            self.has_spoken = False
        return reusable

    def has_hung_up(self) -> bool:
        """Whether an idle server has closed the connection. It has no other reason to send anything."""
        try:
            return self._read_now() is not None
        except OSError:
            return True

    def _read_now(self) -> bytes | None:
        """The bytes that have arrived, or None if there are none yet.

        TLS gives one record at a time. Joining all that have arrived makes a download much cheaper.
        """
        parts: list[bytes] = []
        with suppress(*WOULD_BLOCK):
            parts.append(self.socket.recv(CHUNK_BYTES))
            while len(parts[-1]) == _TLS_RECORD_BYTES and len(parts) < CHUNK_BYTES // _TLS_RECORD_BYTES:
                parts.append(self.socket.recv(CHUNK_BYTES))
        return b"".join(parts) if parts else None
