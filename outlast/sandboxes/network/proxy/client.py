"""The sandbox's end of a connection. The proxy must notice when the program there hangs up."""

import os
import select
import socket
import ssl
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from inspect import GEN_CLOSED, getgeneratorstate
from typing import NoReturn

import h11

from outlast.sandboxes.network.proxy.bridge import probe, reset_on_close
from outlast.sandboxes.network.proxy.streams import CHUNK_BYTES, Flow, Peer, Wait, race, wait_for

TLS_HANDSHAKE = b"\x16\x03"
_PEEK_BYTES = 2**14
_MAX_AHEAD_BYTES = 2**28
_SENT_ITS_LAST = getattr(select, "POLLRDHUP", select.POLLHUP)


class ClientGone(ConnectionError):
    pass


class ClientPeer(Peer):
    def __init__(self, connection: socket.socket, on_reset: Callable[[], None] = lambda: None) -> None:
        """`on_reset` passes a reset on, for a connection that is relayed from a container."""
        super().__init__(connection, h11.SERVER)
        self._on_reset = on_reset
        self._ahead = tempfile.SpooledTemporaryFile(CHUNK_BYTES, dir=".")  # noqa: SIM115
        """What `read_ahead` has taken from the socket. `read` continues at the file's position."""
        self._ahead_bytes = 0
        self._has_been_read = False
        self._is_probed = False
        self.ended_at: float | None = None
        """When the proxy saw that the client had sent its last byte."""

    def begin_again(self) -> None:
        super().begin_again()
        self._has_been_read = False

    @property
    def has_bytes_at_hand(self) -> bool:
        """Whether some of the client's bytes have left the socket, and wait to be read."""
        return bool(self._ahead_bytes or self.http.trailing_data[0])

    def read(self) -> Flow[bytes]:
        self._has_been_read = True
        if self._ahead_bytes:
            data = self._ahead.read(CHUNK_BYTES)
            self._ahead_bytes -= len(data)
            if not self._ahead_bytes:
                self._ahead.seek(0)
                self._ahead.truncate()
            return data
        if self.ended_at or not (data := (yield from super().read())):
            self._mark_end()
            return b""
        return data

    def peek(self) -> bytes | None:
        """The client's next bytes, left unread. None if it has sent nothing yet."""
        if self._ahead_bytes:
            data = self._ahead.read(_PEEK_BYTES)
            self._ahead.seek(-len(data), os.SEEK_CUR)
            return data
        with suppress(BlockingIOError):
            return self.socket.recv(_PEEK_BYTES, socket.MSG_PEEK)
        return None

    def read_ahead(self) -> Wait | None:
        """Buffer all that the client has sent, since a hang-up shows only after the data.

        Returns what to wait for next, or None if the client has finished or the buffer is full.
        """
        try:
            if not (self._has_been_read or self._ahead_bytes or self.is_tls):
                if (opening := self.peek()) is None:
                    return self.socket, select.POLLIN
                # A TLS hello stays in the socket, because the TLS library must read it from there.
                hang_up = self.socket, _SENT_ITS_LAST
                if opening.startswith(TLS_HANDSHAKE) and not wait_for(hang_up, timeout_s=0):
                    return hang_up
            while not self.ended_at:
                if self._ahead_bytes >= _MAX_AHEAD_BYTES:
                    return None
                if (data := self._read_now()) is None:
                    return self.socket, select.POLLIN
                if not data:
                    break
                self._keep(data)
        except (ConnectionError, ssl.SSLError):
            pass
        self._mark_end()
        return None

    def watch(self) -> Flow[NoReturn]:
        """Raises `ClientGone` when the client no longer waits for an answer."""
        while wait := self.read_ahead():
            yield wait
        while not self.has_closed():
            yield self.socket, 0
        raise ClientGone

    def has_closed(self) -> bool:
        """Whether the client is known to have stopped reading. Finishing its sending is not enough."""
        if self.ended_at and self.is_tls:
            return True
        if self.ended_at and not self._is_probed:
            self._is_probed = True
            probe(self.socket)
        return bool(wait_for((self.socket, 0), timeout_s=0))

    def reset(self) -> None:
        """End the connection with an error, so that the client cannot take a partial answer as whole."""
        reset_on_close(self.socket)
        self._on_reset()

    def close(self) -> None:
        self.socket.close()
        self._ahead.close()

    def _keep(self, data: bytes) -> None:
        position = self._ahead.tell()
        self._ahead.seek(0, os.SEEK_END)
        self._ahead_bytes += self._ahead.write(data)
        self._ahead.seek(position)

    def _mark_end(self) -> None:
        self.ended_at = self.ended_at or time.monotonic()


def tunnel(
    client: ClientPeer,
    server: Peer,
    before_write: Callable[[], object],
    mask: Callable[[bytes], bytes] = lambda data: data,
) -> None:
    """Copy both ways until both have ended, starting with the bytes that the HTTP parsers left over."""

    def upload() -> Flow[None]:
        data = client.http.trailing_data[0]
        while data := data or (yield from client.read()):
            before_write()
            yield from server.write(data)
            data = b""

    def download() -> Flow[None]:
        yield from client.write(mask(server.http.trailing_data[0]))
        while data := (yield from server.read()):
            yield from client.write(mask(data))

    up, down = upload(), download()
    race(up, down)
    if client.is_tls or server.is_tls:
        return  # Python cannot close one direction of TLS.
    if getgeneratorstate(up) == GEN_CLOSED:
        server.socket.shutdown(socket.SHUT_WR)
        race(down, client.watch())
    else:
        client.socket.shutdown(socket.SHUT_WR)
        race(up)
