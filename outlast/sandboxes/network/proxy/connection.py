"""One connection from the sandbox: what it asks for, whether it may, and how far the proxy sees into it."""

import re
import select
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import h11

from outlast.sandboxes.network.hosts import EVERY_PUBLIC_HOST, Host
from outlast.sandboxes.network.policy import HostRefused
from outlast.sandboxes.network.proxy.exchange import ProxiedExchange, only_reads
from outlast.sandboxes.network.proxy.gates import Gates
from outlast.sandboxes.network.proxy.streams import Peer, tunnel, wait_for
from outlast.sandboxes.network.proxy.upstream import Route

_ABSOLUTE_URL = re.compile(rb"(https?)://([^/?#@]+)([/?].*)?", re.IGNORECASE)
_HTTP_REQUEST = re.compile(rb"(GET|HEAD|OPTIONS|POST|PUT|PATCH|DELETE) /")
_TLS_HANDSHAKE = b"\x16\x03"
_PEEK_BYTES = 2**14


@dataclass(frozen=True)
class ProxyContext:
    """What all the connections of one sandbox use."""

    gates: Gates
    server_context: Callable[[Host], ssl.SSLContext]
    record_refusal: Callable[[HostRefused], None]


@dataclass(frozen=True)
class _Origin:
    host: Host
    tls: bool


class _BadRequest(Exception):
    pass


class Connection:
    def __init__(self, client: socket.socket, shared: ProxyContext) -> None:
        self._client = Peer(client, h11.SERVER)
        self._shared, self._gates = shared, shared.gates
        self._origin: _Origin | None = None
        """The one server that requests can be for, once the client believes that it talks to that server."""
        self._server: tuple[_Origin, Route, Peer] | None = None
        self._server_is_reused = False

    def serve(self, target: Host | None) -> None:
        """As an HTTP proxy; or, given a `target`, as that host's own port."""
        try:
            if target:
                self._carry(target, announce=False)
            else:
                self._serve_requests()
        except HostRefused as refusal:
            self._shared.record_refusal(refusal)
            self._answer(403, f"The sandbox's network policy refuses {refusal}.")
        except _BadRequest as error:
            self._answer(400, f"The sandbox's proxy refuses this request: {error}.")
        except OSError as error:
            self._fail(str(error))
        except h11.ProtocolError:
            self._fail("the request or the response is not valid HTTP/1.1")  # h11's words may quote a secret.
        finally:
            self._client.socket.close()
            self._drop_server()

    def _serve_requests(self) -> None:
        while isinstance(request := self._client.receive(), h11.Request):
            if request.method == b"CONNECT" and not self._origin:
                self._client.receive()
                self._carry(_parse_target(request.target, 443), announce=True)
                return
            self._forward(request)
            if not self._client.reuse():
                return

    def _carry(self, target: Host, *, announce: bool) -> None:
        """Read what goes to `target` as HTTP where that can be done. All else is a tunnel, and may write."""
        policy = self._gates.wait_to_read()
        route, entry = Route.to(target, policy), policy.entry_for(target)
        has_secret = bool(policy.credentials_for(target))
        web_only = entry.port is None and not policy.is_open
        may_inspect = has_secret or entry != EVERY_PUBLIC_HOST
        with ExitStack() as cleanup:
            server = cleanup.enter_context(route.tcp())
            if announce:
                self._client.send(h11.Response(status_code=200, headers=[], reason=b"Connection established"))
            early = self._client.http.trailing_data[0]
            opening = self._opening(server) if may_inspect and not early else b""
            if _HTTP_REQUEST.match(opening):
                # A next proxy takes plain HTTP as requests, and not through the tunnel that it has opened.
                return self._inspect(_Origin(target, tls=False), route, None if route.next_proxy else server)
            if opening.startswith(_TLS_HANDSHAKE) and (web_only or has_secret or self._is_https(opening)):
                verified = _verified(route, server)
                # With a secret the request fails and says why, since the client could not add the value.
                if verified or has_secret:
                    return self._inspect(_Origin(target, tls=True), route, verified)
                # The client may know an authority that the proxy does not, so let it judge the certificate.
                server = cleanup.enter_context(route.tcp())
            elif web_only:
                raise HostRefused(
                    target, f"only HTTP is allowed there; other protocols need the entry {target}"
                )
            return tunnel(self._client.socket, server, self._gates.wait_to_write, from_client=early)

    def _opening(self, server: socket.socket) -> bytes:
        """The client's first bytes, left unread. None of them if the server speaks first, as in SSH."""
        client = self._client.socket
        if client not in wait_for((client, select.POLLIN), (server, select.POLLIN)):
            return b""
        if not (opening := client.recv(_PEEK_BYTES, socket.MSG_PEEK)):
            raise ConnectionAbortedError
        return opening

    def _is_https(self, hello: bytes) -> bool:
        """Node names no protocol in its TLS hello. Tools that tunnel other protocols ask in HTTP/1.0."""
        is_http_library = self._client.http.their_http_version == b"1.1"
        return b"http/1.1" in hello or (is_http_library and b"\x02h2" not in hello)

    def _inspect(self, origin: _Origin, route: Route, server: socket.socket | None) -> None:
        self._origin = origin
        self._server = (origin, route, Peer(server, h11.CLIENT)) if server else None
        client = self._client.socket
        if origin.tls:
            client = self._shared.server_context(origin.host).wrap_socket(client, server_side=True)
        self._client = Peer(client, h11.SERVER)
        self._serve_requests()

    def _forward(self, request: h11.Request) -> None:
        origin, authority, path = self._locate(request)
        policy = self._gates.wait_to_read()
        route = (
            self._server[1] if self._server and self._server[0] == origin else Route.to(origin.host, policy)
        )
        if not only_reads(request):
            self._gates.wait_to_write()
        server = self._connect(origin, route)
        headers = [(b"Host", authority)]
        if route.next_proxy and not origin.tls:
            path, headers = b"http://" + authority + path, headers + route.proxy_login
        credentials = policy.credentials_for(origin.host) if origin.tls or route.is_loopback else []
        ProxiedExchange(self._client, server, self._gates.wait_to_write).relay(
            request, path, headers, credentials
        )
        self._server_is_reused = False
        if not server.reuse():
            self._drop_server()

    def _locate(self, request: h11.Request) -> tuple[_Origin, bytes, bytes]:
        """The server that the request is for, its `Host` header, and its path."""
        if origin := self._origin:
            authority = dict(request.headers).get(b"host", str(origin.host).encode())
            # Servers that share an address choose the site by this header, and not by the TLS name.
            if _parse_target(authority, 1).name != origin.host.name or not request.target.startswith(b"/"):
                raise _BadRequest(f"it is for another host than {origin.host.name}")
            return origin, authority, request.target
        if not (url := _ABSOLUTE_URL.fullmatch(request.target)):
            raise _BadRequest("it needs a whole http:// or https:// URL")
        tls = url[1].lower() == b"https"
        path = b"/" + (url[3] or b"").removeprefix(b"/")
        return _Origin(_parse_target(url[2], 443 if tls else 80), tls), url[2], path

    def _connect(self, origin: _Origin, route: Route) -> Peer:
        if self._server and self._server[0] == origin and not self._server[2].has_hung_up():
            self._server_is_reused = True
            return self._server[2]
        self._drop_server()
        server = Peer(route.tls() if origin.tls else route.first_hop(), h11.CLIENT)
        self._server = origin, route, server
        return server

    def _drop_server(self) -> None:
        if self._server:
            self._server[2].socket.close()
        self._server, self._server_is_reused = None, False

    def _fail(self, cause: str) -> None:
        # A server may close a kept connection just as a request leaves. Clients try again if we hang up too.
        if not self._server_is_reused:
            self._answer(502, f"The sandbox's proxy could not reach the server: {cause}.")

    def _answer(self, status: int, text: str) -> None:
        """Does nothing if a response has begun. Some clients show only the reason, so it has the text too."""
        if self._client.http.our_state is not h11.SEND_RESPONSE:
            return
        body = text.encode("ascii", "replace") + b"\n"
        reason = b" ".join(body.split())
        headers = [
            ("Content-Type", "text/plain"),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        with suppress(OSError, h11.ProtocolError):
            self._client.send(h11.Response(status_code=status, reason=reason, headers=headers))
            self._client.send(h11.Data(data=body))


def _verified(route: Route, server: socket.socket) -> ssl.SSLSocket | None:
    with suppress(ssl.SSLCertVerificationError):
        return route.tls(server)
    return None


def _parse_target(authority: bytes, default_port: int) -> Host:
    try:
        host = Host.parse(authority.decode())
    except ValueError:
        raise _BadRequest("its host is not valid") from None
    if host.is_pattern:
        raise _BadRequest("its host is not valid")
    return replace(host, port=host.port or default_port)
