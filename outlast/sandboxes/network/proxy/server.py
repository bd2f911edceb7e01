"""Takes the sandbox's connections, and the worker's permits."""

import json
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NoReturn, Protocol

from outlast.sandboxes.network import protocol
from outlast.sandboxes.network.hosts import Host
from outlast.sandboxes.network.policy import HostRefused, Policy
from outlast.sandboxes.network.proxy import resolver
from outlast.sandboxes.network.proxy.client import ClientPeer
from outlast.sandboxes.network.proxy.connection import Connection, ProxyContext
from outlast.sandboxes.network.proxy.permits import Permits
from outlast.sandboxes.network.proxy.stand_ins import StandIns

MAX_CONNECTIONS = 1024
_MAX_REPORT_BYTES = 4096

Accept = Callable[[ClientPeer], None]


class SandboxNetwork(Protocol):
    """The proxy's way into a sandbox's network namespace."""

    def listen(self, address: tuple[str, int], accept: Accept) -> None:
        """Pass on each connection to that address. Raises OSError if the address is taken."""

    def catch_up(self) -> None:
        """Return when the server has been given all the packets that have come for `observe`."""


class ProxyServer:
    def __init__(self, directory: Path, network: SandboxNetwork) -> None:
        self._directory, self._network = directory, network
        self._permits = Permits()
        self._stand_ins = StandIns(self._listen_as, self._record_refusal)
        self._shared = ProxyContext(
            self._permits, lru_cache(256)(self._server_context), self._record_refusal, self._record_delay
        )
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self._recording = threading.Lock()

    def accept(self, client: ClientPeer, target: Host | None = None) -> None:
        def serve() -> None:
            try:
                Connection(client, self._shared).serve(target)
            finally:
                self._slots.release()

        if self._slots.acquire(blocking=False):
            in_background(serve)
        else:
            client.reset()
            client.close()

    def answer(self, query: bytes) -> bytes:
        """The reply to a DNS query."""
        return resolver.answer(query, self._stand_ins.resolve)

    def observe(self, packet: bytes) -> None:
        """Take the kernel's answer to an attempt to connect in the sandbox."""
        self._stand_ins.observe(packet)

    def serve_workers(self, control: socket.socket) -> NoReturn:
        accept_forever(control, lambda worker: in_background(partial(self._serve_permit, worker)))

    def _serve_permit(self, worker: socket.socket) -> None:
        def tell_worker() -> None:
            with suppress(OSError):  # The worker that joins the permit next is told again.
                worker.sendall(protocol.WRITE_WAITS)

        with suppress(OSError), worker, worker.makefile("rb") as lines:
            if not (first := lines.readline()):
                self._catch_up()
                return
            opening = json.loads(first)
            policy = Policy.from_json(opening["policy"])
            self._stand_ins.follow(policy)
            permit = self._permits.open(opening["step"], opening["command"], policy)
            worker.sendall(protocol.HOLDING if permit else protocol.OCCUPIED)
            if not permit:
                return
            self._permits.on_held_write(permit, tell_worker)
            for line in lines:
                if line == protocol.WITHDRAW:
                    self._permits.withdraw(permit)
                else:
                    self._permits.confirm(permit, may_write=line == protocol.ALLOW_WRITES)

    def _catch_up(self) -> None:
        self._network.catch_up()
        self._stand_ins.report_closed_ports()
        self._permits.catch_up()

    def _listen_as(self, address: tuple[str, int], target: Host) -> None:
        self._network.listen(address, partial(self.accept, target=target))

    def _server_context(self, host: Host) -> ssl.SSLContext:
        # Imported here, so that a proxy that only refuses or tunnels stays small.
        from outlast.sandboxes.network.authority import server_context

        return server_context(self._directory, host)

    def _record_refusal(self, refusal: HostRefused) -> None:
        self._record(protocol.REFUSALS, str(refusal))

    def _record_delay(self, delay: protocol.Delay) -> None:
        self._record(protocol.DELAYS, json.dumps(delay._replace(seconds=round(delay.seconds, 1))))

    def _record(self, name: str, line: str) -> None:
        with self._recording, suppress(OSError), open(self._directory / name, "a+") as file:
            file.seek(0)
            recorded = file.read()
            if len(recorded) < _MAX_REPORT_BYTES and line not in recorded.splitlines():
                print(line, file=file)


def in_background(work: Callable[[], object]) -> None:
    threading.Thread(target=work, daemon=True).start()


def accept_forever(listener: socket.socket, accept: Callable[[socket.socket], None]) -> NoReturn:
    listener.setblocking(True)
    while True:
        with suppress(ConnectionError):
            accept(listener.accept()[0])
