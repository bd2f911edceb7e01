"""Serving the app inside a program that has its own event loop and signal handlers."""

import asyncio
import errno
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

import uvicorn

from outlast.client import Client
from outlast.core.errors import OutlastError
from outlast.sandboxes.network.reserved import reserving_desk
from outlast.web.app import create_app
from outlast.web.settings import WebSettings
from outlast.web.tokens import AccessTokens

SHUTDOWN_GRACE_S = 2


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Abort the connections, since an event stream never ends by itself. A viewer reconnects later, and
        # goes on from its last step.
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


async def serve(
    client: Client, *, host: str = "127.0.0.1", port: int = 8765, announce: Callable[[str], object] = print
) -> None:
    """Serve until cancelled. Once the server listens, `announce` is called with its link.

    That link signs a browser in, unless `OUTLAST_TOKENS` names the tokens. Port 0 takes any free one.
    """
    settings = WebSettings.load()
    tokens = AccessTokens.load(
        client.settings.home, settings.tokens.get_secret_value() if settings.tokens else ""
    )
    config = uvicorn.Config(
        create_app(client, tokens, settings),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_S,
    )
    server = _Server(config)
    with _listen(host, port) as listener, reserving_desk(client.settings.home, listener.getsockname()[1]):
        # The token goes in the fragment, which a browser sends to no server.
        sign_in = f"#token={quote(tokens.own, safe='')}" if tokens.own else ""
        announce(f"http://{_reachable(host)}:{listener.getsockname()[1]}/{sign_in}")
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            await serving


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise OutlastError("bad_address", f"There is no port {port}; give one up to 65535")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = (
                f"Port {port} of {host} is taken; stop what listens there, or choose another with --port"
            )
            raise OutlastError("port_taken", message) from None
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        message = f"Cannot listen on port {port} of {host} ({cause}); check --host and --port"
        raise OutlastError("bad_address", message) from None


def _reachable(host: str) -> str:
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]" if ":" in host else host
