"""Moving bytes and HTTP events over blocking sockets, plain or TLS."""

import select
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import h11

CHUNK_BYTES = 2**18
_TLS_RECORD_BYTES = 2**14
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

Wait = tuple[socket.socket, int]
"""A socket, and the poll event to wait for."""


def wait_for(*waits: Wait) -> list[socket.socket]:
    """The sockets that are ready, once there is one."""
    poll = select.poll()
    for waited in {each for each, _ in waits}:
        poll.register(waited, sum({event for each, event in waits if each is waited}))
    ready = {descriptor for descriptor, _ in poll.poll()}
    return [each for each, _ in waits if each.fileno() in ready]


class Peer:
    """One end of an HTTP/1.1 connection."""

    def __init__(self, connection: socket.socket, our_role: Any) -> None:
        self.socket = connection
        self.http = h11.Connection(our_role, max_incomplete_event_size=CHUNK_BYTES)

    def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(self._read())
        return event

    def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            self.socket.sendall(data)

    def reuse(self) -> bool:
        """Get ready for the next request, if the connection can take one."""
        if reusable := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return reusable

    def has_hung_up(self) -> bool:
        """For an idle server, which has nothing to say but that."""
        with self._not_blocking():
            try:
                self.socket.recv(1)
            except OSError as error:
                return not isinstance(error, _WOULD_BLOCK)
        return True

    def _read(self) -> bytes:
        """TLS gives one record at a time. Taking all that have come makes a download much cheaper."""
        parts = [self.socket.recv(CHUNK_BYTES)]
        if len(parts[0]) == _TLS_RECORD_BYTES:
            with self._not_blocking(), suppress(*_WOULD_BLOCK):
                while parts[-1] and len(parts) < CHUNK_BYTES // _TLS_RECORD_BYTES:
                    parts.append(self.socket.recv(CHUNK_BYTES))
        return b"".join(parts)

    @contextmanager
    def _not_blocking(self) -> Iterator[None]:
        self.socket.setblocking(False)
        try:
            yield
        finally:
            self.socket.setblocking(True)


class _Flow:
    """One direction of a tunnel."""

    def __init__(
        self, source: socket.socket, sink: socket.socket, unsent: bytes, before_send: Callable[[], None]
    ) -> None:
        self._source, self._sink, self._before_send = source, sink, before_send
        self._unsent = memoryview(unsent)
        self.ended = False

    def advance(self) -> Wait | None:
        """Move some bytes, or say what that must wait for."""
        try:
            if self._unsent:
                self._before_send()
                self._unsent = self._unsent[self._sink.send(self._unsent) :]
            elif data := self._source.recv(CHUNK_BYTES):
                self._unsent = memoryview(data)
            elif isinstance(self._sink, ssl.SSLSocket):
                raise ConnectionAbortedError  # Python cannot close one direction of TLS.
            else:
                self._sink.shutdown(socket.SHUT_WR)
                self.ended = True
        except _WOULD_BLOCK:
            return (self._sink, select.POLLOUT) if self._unsent else (self._source, select.POLLIN)
        return None


def tunnel(
    client: socket.socket,
    server: socket.socket,
    before_write: Callable[[], None],
    *,
    from_client: bytes = b"",
    from_server: bytes = b"",
) -> None:
    """Copy both ways until both have ended. One thread does it, since TLS sockets cannot be shared."""
    client.setblocking(False)
    server.setblocking(False)
    flows = [
        _Flow(client, server, from_client, before_write),
        _Flow(server, client, from_server, lambda: None),
    ]
    while flows := [flow for flow in flows if not flow.ended]:
        waits = [wait for flow in flows if (wait := flow.advance())]
        if len(waits) == len(flows):
            wait_for(*waits)
