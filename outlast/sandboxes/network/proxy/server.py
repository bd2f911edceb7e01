"""Takes the sandbox's connections, and the worker's gates."""

import json
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NoReturn

from outlast.sandboxes.network import protocol
from outlast.sandboxes.network.hosts import Host
from outlast.sandboxes.network.policy import HostRefused, Policy
from outlast.sandboxes.network.proxy.connection import Connection, ProxyContext
from outlast.sandboxes.network.proxy.gates import Gates

MAX_CONNECTIONS = 1024
_MAX_REFUSALS_BYTES = 4096

Accept = Callable[[socket.socket], None]
Listen = Callable[[tuple[str, int], Accept], None]
"""Starts to listen at an address inside the sandbox, and passes on each connection."""


class ProxyServer:
    def __init__(self, directory: Path, listen: Listen) -> None:
        self._directory, self._listen = directory, listen
        self._gates = Gates()
        self._shared = ProxyContext(self._gates, lru_cache(256)(self._server_context), self._record_refusal)
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self._forwarded: set[Host] = set()
        self._refusing = threading.Lock()

    def accept(self, client: socket.socket, target: Host | None = None) -> None:
        def serve() -> None:
            try:
                Connection(client, self._shared).serve(target)
            finally:
                self._slots.release()

        if self._slots.acquire(blocking=False):
            in_background(serve)
        else:
            client.close()

    def serve_workers(self, control: socket.socket) -> NoReturn:
        accept_forever(control, lambda worker: in_background(partial(self._serve_gate, worker)))

    def _serve_gate(self, worker: socket.socket) -> None:
        def tell_worker() -> None:
            with suppress(OSError):  # The worker that joins the gate next is told again.
                worker.sendall(protocol.WRITE_WAITS)

        with suppress(OSError), worker, worker.makefile("rb") as lines:
            if not (first := lines.readline()):
                return
            opening = json.loads(first)
            policy = Policy.from_json(opening["policy"])
            self._forward_loopback(policy)
            gate = self._gates.open(opening["step"], opening["command"], policy)
            worker.sendall(protocol.HOLDING if gate else protocol.OCCUPIED)
            if not gate:
                return
            self._gates.on_held_write(gate, tell_worker)
            for line in lines:
                if line == protocol.WITHDRAW:
                    self._gates.withdraw(gate)
                else:
                    self._gates.confirm(gate, may_write=line == protocol.ALLOW_WRITES)

    def _forward_loopback(self, policy: Policy) -> None:
        """Programs skip the proxy for their own loopback, so a listed port there is opened in the sandbox."""
        listed = {Host(host.name, port) for host in policy.hosts if host.is_loopback for port in host.ports}
        for host in listed - self._forwarded:
            self._forwarded.add(host)
            with suppress(OSError):  # The sandbox has a server of its own on that port.
                address = str(host.address or "127.0.0.1"), host.ports[0]
                self._listen(address, partial(self.accept, target=host))

    def _server_context(self, host: Host) -> ssl.SSLContext:
        # Imported here, so that a proxy that only refuses or tunnels stays small.
        from outlast.sandboxes.network.authority import server_context

        return server_context(self._directory, host)

    def _record_refusal(self, refusal: HostRefused) -> None:
        with self._refusing, suppress(OSError), open(self._directory / protocol.REFUSALS, "a+") as file:
            file.seek(0)
            recorded = file.read()
            if len(recorded) < _MAX_REFUSALS_BYTES and str(refusal) not in recorded.splitlines():
                print(refusal, file=file)


def in_background(work: Callable[[], object]) -> None:
    threading.Thread(target=work, daemon=True).start()


def accept_forever(listener: socket.socket, accept: Accept) -> NoReturn:
    listener.setblocking(True)
    while True:
        with suppress(ConnectionError):
            accept(listener.accept()[0])
