"""A proxy's process. It runs in the sandbox's directory.

Its arguments are `local CONTROL_FD LISTENER_FD NETWORK_FD`, or `docker CONTROL_FD CONTAINER PYTHON`.
"""

import resource
import socket
import sys
from functools import partial
from pathlib import Path

from outlast.sandboxes.network.proxy.server import (
    MAX_CONNECTIONS,
    Accept,
    ProxyServer,
    accept_forever,
    in_background,
)
from outlast.sandboxes.providers.host.linux import listen_inside


def serve_namespace(control: socket.socket, listener_fd: int, network_fd: int) -> None:
    """The listening sockets belong to the sandbox's network namespace, so nothing has to relay."""

    def listen(address: tuple[str, int], accept: Accept) -> None:
        listener = socket.socket(fileno=listen_inside(network_fd, address))
        in_background(partial(accept_forever, listener, accept))

    server = ProxyServer(Path(), listen)
    in_background(partial(accept_forever, socket.socket(fileno=listener_fd), server.accept))
    server.serve_workers(control)


def main(provider: str, control_fd: str, *where: str) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4 * MAX_CONNECTIONS, hard)), hard))
    control = socket.socket(fileno=int(control_fd))
    if provider == "local":
        serve_namespace(control, *map(int, where))
    else:
        from outlast.sandboxes.providers.host.docker_proxy import serve_container

        serve_container(control, *where)


main(*sys.argv[1:])
