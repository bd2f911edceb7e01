"""The proxy of a Docker sandbox. Its connections come through a `docker exec`, which every engine has."""

import asyncio
import os
import socket
from pathlib import Path

import docker

from outlast.sandboxes.network import protocol
from outlast.sandboxes.network.proxy import bridge
from outlast.sandboxes.network.proxy.client import ClientPeer
from outlast.sandboxes.network.proxy.server import Accept, ProxyServer, in_background
from outlast.sandboxes.providers.host.docker_channel import ExecChannel

_BRIDGE_USER = "65533:65533"
"""This differs from the user of the sandbox's commands, so that no command can kill the bridge."""


class ContainerNetwork:
    """A container's network, as the proxy's threads use it. The bridge runs in the event loop."""

    def __init__(self, channel: ExecChannel) -> None:
        self._loop = asyncio.get_running_loop()
        self.server = ProxyServer(Path(), self)
        self.outside = bridge.Outside(channel.receive, channel.send, self.server.answer, self.server.observe)

    def listen(self, address: tuple[str, int], accept: Accept) -> None:
        listening = self.outside.listen(
            address, lambda connection, reset: accept(ClientPeer(connection, reset))
        )
        asyncio.run_coroutine_threadsafe(listening, self._loop).result()

    def catch_up(self) -> None:
        asyncio.run_coroutine_threadsafe(self.outside.catch_up(), self._loop).result()


def serve_container(control: socket.socket, container: str, python: str) -> None:
    """Run the proxy until the container ends. Standard output is closed once the sandbox can connect."""
    api = docker.from_env().api
    command = [python, "-I", "-S", "-c", Path(bridge.__file__).read_text()]
    process = api.exec_create(container, command, stdin=True, stderr=False, user=_BRIDGE_USER)
    asyncio.run(_serve(control, api.exec_start(process, socket=True)))


async def _serve(control: socket.socket, hijacked: object) -> None:
    network = ContainerNetwork(ExecChannel(hijacked))

    def start() -> None:
        network.listen(protocol.PROXY_ADDRESS, network.server.accept)
        os.write(1, b"ready")
        os.dup2(2, 1)
        network.server.serve_workers(control)

    in_background(start)
    await network.outside.run()
