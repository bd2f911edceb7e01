"""The proxy in the tests' own process, between real clients and servers on loopback."""

import asyncio
import http.client
import socket
import ssl
import subprocess
from contextlib import closing, suppress
from functools import partial
from unittest.mock import Mock

from outlast.sandboxes.network import protocol
from outlast.sandboxes.network.control import Proxy
from outlast.sandboxes.network.hosts import Host
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.network.proxy.client import ClientPeer
from outlast.sandboxes.network.proxy.server import ProxyServer, accept_forever, in_background
from outlast.sandboxes.network.secrets import Credential, Secret
from tests.support.skips import require

VALUE = "ghp_0123456789abcdefSECRET"


class Rig:
    def __init__(self, directory, stack):
        self.stack = stack
        self.proxy = Proxy(directory)
        self.server = ProxyServer(directory, Mock())
        (directory / protocol.LOG).touch()
        self._until_closed(self.server.serve_workers, self.proxy.prepare())
        self.address = self.listen(self.accept)

    def accept(self, connection):
        self.server.accept(ClientPeer(connection))

    def listen(self, accept):
        listener = socket.create_server(("127.0.0.2", 0))
        self._until_closed(partial(accept_forever, accept=accept), listener)
        return listener.getsockname()

    async def permit(self, *servers, step=1, command="c", secret_for=None, trusted=True):
        policy = Policy(
            tuple(Host.parse(getattr(server, "host", server)) for server in servers),
            (Credential(Secret("TOKEN", [secret_for.host]), VALUE),) if secret_for else (),
            ca_certificates="".join(
                each.ca.read_text() for each in servers if trusted and hasattr(each, "ca")
            ),
        )
        permit = await self.proxy.open_permit(step, command, policy)
        self.stack.callback(permit.close)
        return permit

    def raw_server(self, serve):
        """The host of a server that gives each connection to `serve`, in a thread."""

        def run(connection):
            with suppress(OSError), connection:
                serve(connection)

        return "{}:{}".format(*self.listen(lambda connection: in_background(partial(run, connection))))

    def connect(self, sending):
        client = self.stack.enter_context(socket.create_connection(self.address, timeout=30))
        client.sendall(sending.encode() if isinstance(sending, str) else sending)
        return client

    async def curl(self, *arguments):
        """Its exit code and its output."""
        require("curl")
        proxy = ["--proxy", "{}:{}".format(*self.address), "--noproxy", ""]
        trust = ["--cacert", protocol.AUTHORITY_CERTIFICATE]
        command = ["curl", "-qs", *proxy, *trust, *arguments]
        done = await asyncio.to_thread(subprocess.run, command, stdout=subprocess.PIPE, timeout=20)
        return done.returncode, done.stdout

    def client(self, server, ca=None):
        if not hasattr(server, "ca"):
            return http.client.HTTPConnection(*self.address, timeout=30)
        context = ssl.create_default_context(cadata=ca or self.proxy.certificate())
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols(["http/1.1"])
        client = http.client.HTTPSConnection(*self.address, context=context, timeout=30)
        client.set_tunnel(server.host)
        return client

    def send(self, server, method="GET", path="/", *, ca=None, **options):
        def exchange():
            with closing(self.client(server, ca)) as client:
                client.request(method, path if hasattr(server, "ca") else server.url + path, **options)
                response = client.getresponse()
                return response.status, response.read()

        return asyncio.ensure_future(asyncio.to_thread(exchange))

    def _until_closed(self, serve, listener):
        def run():
            with suppress(OSError):
                serve(listener)

        in_background(run)
        self.stack.enter_context(listener)
        self.stack.callback(listener.shutdown, socket.SHUT_RDWR)


async def is_held(request):
    done, _ = await asyncio.wait([request], timeout=0.15)
    return not done
