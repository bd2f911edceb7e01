"""A web server on loopback that records its requests, for sandboxes to reach."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from outlast.sandboxes.network.authority import create_authority, server_context
from outlast.sandboxes.network.hosts import Host
from outlast.sandboxes.network.protocol import AUTHORITY_CERTIFICATE
from tests.support.skips import require


@dataclass
class Received:
    method: str
    path: str
    headers: Message
    body: bytes


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, request, client, server):
        super().__init__(request, client, server, directory=server.root)

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Received(self.command, self.path, self.headers, body)
        self.server.received.append(request)
        if (text := self.server.respond(request)) is None:
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        return self.wfile.write(text)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


class WebServer(ThreadingHTTPServer):
    """Serves the files in `directory`/files, unless `respond` gives a body. With `tls`, trust `ca`."""

    request_queue_size = 128

    def __init__(self, directory, *, address="127.0.0.2", tls=False, respond=lambda request: None):
        """An `address` such as `repo.localhost` gives the server a name."""
        require("curl")  # The commands that tests give a sandbox reach this server with it.
        super().__init__(("127.0.0.1" if address.endswith("localhost") else address, 0), _Handler)
        self.root, self.respond, self.received = directory / "files", respond, []
        self.root.mkdir(parents=True, exist_ok=True)
        self.host = f"{address}:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        if tls:
            create_authority(directory)
            self.ca = directory / AUTHORITY_CERTIFICATE
            context = server_context(directory, Host(address))
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def server_bind(self):
        """Without the base class's reverse look-up of the address."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def finish_request(self, request, client):
        with suppress(OSError):  # Tests cut connections on purpose.
            super().finish_request(request, client)

    @property
    def requests(self):
        return [f"{each.method} {each.path}" for each in self.received]
