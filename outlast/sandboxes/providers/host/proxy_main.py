"""A proxy's process. It runs in the sandbox's directory.

Its arguments are `local CONTROL_FD NETWORK_FD LISTENER_FD ANSWERS_FD [QUERIES_FD]`,
or `docker CONTROL_FD CONTAINER PYTHON`.
"""

import os
import resource
import select
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

from outlast.sandboxes.network.protocol import RESOLVER_ADDRESS
from outlast.sandboxes.network.proxy.client import ClientPeer
from outlast.sandboxes.network.proxy.server import (
    MAX_CONNECTIONS,
    Accept,
    ProxyServer,
    accept_forever,
    in_background,
)
from outlast.sandboxes.network.proxy.streams import wait_for
from outlast.sandboxes.providers.host import firewall, linux

_PACKET_BYTES = 4096


class LocalNetwork:
    """A local sandbox's network. The sockets belong to its namespace, so nothing has to relay."""

    def __init__(self, namespace: int, answers: socket.socket) -> None:
        self._namespace, self._answers = namespace, answers
        self._observing = threading.Lock()
        self.server = ProxyServer(Path(), self)

    def serve(self, control: socket.socket, listener: socket.socket, queries: socket.socket | None) -> None:
        if queries:
            self._confine_servers()
        _pass_on(listener, self.server.accept)
        in_background(self._observe_forever)
        if queries:
            in_background(partial(self._answer_forever, queries))
        self.server.serve_workers(control)

    def listen(self, address: tuple[str, int], accept: Accept) -> None:
        [listener] = linux.sockets_inside(self._namespace, lambda: [linux.listen(address)])
        _pass_on(socket.socket(fileno=listener), accept)

    def catch_up(self) -> None:
        with self._observing, suppress(BlockingIOError):
            while True:
                self.server.observe(self._answers.recv(_PACKET_BYTES, socket.MSG_DONTWAIT))

    def _confine_servers(self) -> None:
        """A child does it, since a process cannot leave the sandbox's namespace again."""
        if not (child := os.fork()):
            try:
                linux.enter_network(self._namespace)
                firewall.confine_servers(RESOLVER_ADDRESS[0])
            finally:
                os._exit(0)
        os.waitpid(child, 0)

    def _observe_forever(self) -> None:
        while wait_for((self._answers, select.POLLIN)):
            self.catch_up()

    def _answer_forever(self, queries: socket.socket) -> None:
        while True:
            with suppress(OSError):
                query, asker = queries.recvfrom(_PACKET_BYTES)
                queries.sendto(self.server.answer(query), asker)


def _pass_on(listener: socket.socket, accept: Accept) -> None:
    in_background(partial(accept_forever, listener, lambda connection: accept(ClientPeer(connection))))


def main(provider: str, control_fd: str, *where: str) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(8 * MAX_CONNECTIONS, hard)), hard))
    control = socket.socket(fileno=int(control_fd))
    if provider == "local":
        listener, answers, *queries = (socket.socket(fileno=int(fd)) for fd in where[1:])
        LocalNetwork(int(where[0]), answers).serve(control, listener, queries[0] if queries else None)
    else:
        from outlast.sandboxes.providers.host.docker_proxy import serve_container

        serve_container(control, *where)


main(*sys.argv[1:])
