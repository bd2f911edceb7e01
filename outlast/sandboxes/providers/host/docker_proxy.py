"""The proxy of a Docker sandbox. Its connections come through a `docker exec`, which every engine has."""

import asyncio
import os
import socket
from pathlib import Path

import docker

from outlast.sandboxes.network import protocol
from outlast.sandboxes.network.proxy import bridge
from outlast.sandboxes.network.proxy.server import Accept, ProxyServer, in_background
from outlast.sandboxes.providers.host.docker_channel import ExecChannel

_BRIDGE_USER = "65533:65533"
"""Not the user of the sandbox's commands, so that none of them can end the bridge."""


def serve_container(control: socket.socket, container: str, python: str) -> None:
    """Closes its standard output once the sandbox can connect, and ends when the container does."""
    if os.fork():
        os._exit(0)
    api = docker.from_env().api
    command = [python, "-I", "-S", "-c", Path(bridge.__file__).read_text()]
    process = api.exec_create(container, command, stdin=True, stderr=False, user=_BRIDGE_USER)
    asyncio.run(_serve(control, api.exec_start(process, socket=True)))


async def _serve(control: socket.socket, hijacked: object) -> None:
    loop, channel = asyncio.get_running_loop(), ExecChannel(hijacked)
    outside = bridge.Outside(channel.receive, channel.send)

    def listen(address: tuple[str, int], accept: Accept) -> None:
        asyncio.run_coroutine_threadsafe(outside.listen(address, accept), loop).result()

    def start() -> None:
        server = ProxyServer(Path(), listen)
        listen(protocol.PROXY_ADDRESS, server.accept)
        os.write(1, b"ready")
        os.dup2(2, 1)
        server.serve_workers(control)

    in_background(start)
    await outside.run()
