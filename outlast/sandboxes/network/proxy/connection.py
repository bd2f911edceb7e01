"""Serves one connection from the sandbox: checks its target, then inspects it as HTTP or tunnels it."""

import re
import select
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import h11

from outlast.sandboxes.network.hosts import EVERY_PUBLIC_HOST, Host
from outlast.sandboxes.network.policy import HostRefused
from outlast.sandboxes.network.protocol import Delay
from outlast.sandboxes.network.proxy.client import TLS_HANDSHAKE, ClientGone, ClientPeer, tunnel
from outlast.sandboxes.network.proxy.exchange import ProxiedExchange, only_reads
from outlast.sandboxes.network.proxy.hold import Hold
from outlast.sandboxes.network.proxy.permits import Permits
from outlast.sandboxes.network.proxy.streams import Peer, race, wait_for
from outlast.sandboxes.network.proxy.upstream import Route

_ABSOLUTE_URL = re.compile(rb"(https?)://([^/?#@]+)([/?].*)?", re.IGNORECASE)
_HTTP_REQUEST = re.compile(rb"(GET|HEAD|OPTIONS|POST|PUT|PATCH|DELETE) /|[\w-]+ /\S* HTTP/1\.")
"""A usual method is enough. With any other, such as WebDAV's, the line must also name HTTP."""
_NOT_HTTP = "it is not valid HTTP/1.1; in a URL, percent-encode spaces and all that is not ASCII"
_NO_HTTP_2 = "the program speaks only HTTP/2, which needs the entry {}, and no secret for that host"


@dataclass(frozen=True)
class ProxyContext:
    """What all the connections of one sandbox use."""

    permits: Permits
    server_context: Callable[[Host], ssl.SSLContext]
    record_refusal: Callable[[HostRefused], None]
    record_delay: Callable[[Delay], None]


@dataclass(frozen=True)
class _Origin:
    host: Host
    tls: bool


class _BadRequest(Exception):
    pass


class Connection:
    def __init__(self, client: ClientPeer, shared: ProxyContext) -> None:
        self._client, self._shared = client, shared
        self._hold = Hold(client, shared.permits, shared.record_delay)
        self._origin: _Origin | None = None
        """The only server that requests may be for, once the client believes that it talks to it directly."""
        self._server: tuple[_Origin, Route, Peer] | None = None
        self._server_has_answered = False
        """Whether the connection in `_server` has carried an earlier request."""

    def serve(self, target: Host | None) -> None:
        """Serve the client as an HTTP proxy or, given a `target`, as if this were that host's own port."""
        try:
            if target:
                self._carry(target, announce=False)
            else:
                self._serve_requests()
            self._hold.finish()
        except ClientGone:
            self._hold.finish(abandoned=True)
        except HostRefused as refusal:
            self._shared.record_refusal(refusal)
            self._answer(403, f"The sandbox's network policy refuses {refusal}.")
        except _BadRequest as error:
            self._answer(400, f"The sandbox's proxy refuses this request: {error}.")
        except OSError as error:
            self._fail(str(error))
        except h11.ProtocolError:
            # h11's own message may quote a secret.
            self._fail("the request or the response is not valid HTTP/1.1")
        finally:
            self._client.close()
            self._drop_server()

    def _serve_requests(self) -> None:
        while isinstance(request := self._next_request(), h11.Request):
            if request.method == b"CONNECT" and not self._origin:
                race(self._client.receive())
                self._carry(_parse_target(request.target, 443), announce=True)
                return
            if request.method == b"PRI" and self._origin:  # HTTP/2 begins with this.
                raise HostRefused(self._origin.host, _NO_HTTP_2.format(self._origin.host))
            self._forward(request)
            if not self._client.reuse():
                return

    def _next_request(self) -> object:
        try:
            return race(self._client.receive())
        except h11.RemoteProtocolError:
            self._send_error(400, f"The sandbox's proxy refuses this request: {_NOT_HTTP}.")
            return None

    def _carry(self, target: Host, *, announce: bool) -> None:
        """Inspect the traffic to `target` as HTTP if possible. Otherwise tunnel it, as a write."""
        client, plain, secure = self._client, _Origin(target, tls=False), _Origin(target, tls=True)
        policy = self._hold.wait(f"a connection to {target}", write=False)
        route, entry = Route.to(target, policy), policy.entry_for(target)
        has_secret = bool(policy.credentials_for(target))
        web_only = entry.port is None and not policy.is_open
        may_inspect = has_secret or entry != EVERY_PUBLIC_HOST
        server = self._use(plain, route, route.tcp())
        is_http_library = client.http.their_http_version == b"1.1"
        if announce:
            race(client.send(h11.Response(status_code=200, headers=[], reason=b"Connection established")))
            client.begin_again()
        opening = self._opening(server) if may_inspect and not client.http.trailing_data[0] else b""
        if _HTTP_REQUEST.match(opening):
            # The next proxy takes plain HTTP as proxy requests, so the tunnel is not needed.
            if route.next_proxy:
                self._drop_server()
            return self._inspect(plain)
        can_start_tls = opening.startswith(TLS_HANDSHAKE) and not client.has_bytes_at_hand
        if can_start_tls and (web_only or has_secret or _is_https(opening, is_http_library)):
            try:
                race(route.start_tls(self._use(secure, route, server)), client.watch())
            except ssl.SSLCertVerificationError:
                self._drop_server()
            # If the certificate failed and the host has a secret, inspect anyway. The request then fails and
            # says why. A tunnel would not help, since the client does not have the secret's value.
            if self._server or has_secret:
                return self._inspect(secure)
            # The client may know an authority that the proxy does not, so let it judge the certificate.
            server = self._use(plain, route, route.tcp())
        elif web_only:
            raise HostRefused(target, f"only HTTP is allowed there; other protocols need the entry {target}")
        self._hold.check()
        return tunnel(client, server, partial(self._wait_to_send, target))

    def _opening(self, server: Peer) -> bytes:
        """The client's first bytes, left unread. Empty if the server speaks first, as in SSH."""
        if (opening := self._client.peek()) is None and not server.http.trailing_data[0]:
            wait_for((self._client.socket, select.POLLIN), (server.socket, select.POLLIN))
            opening = self._client.peek()
        if opening == b"":
            raise ClientGone
        return opening or b""

    def _inspect(self, origin: _Origin) -> None:
        self._origin = origin
        if origin.tls:
            race(self._client.start_tls(self._shared.server_context(origin.host)))
        self._serve_requests()

    def _wait_to_send(self, target: Host) -> None:
        self._hold.wait(f"data for {target}", write=True)
        self._hold.finish()

    def _forward(self, request: h11.Request) -> None:
        origin, authority, path = self._locate(request)
        name = f"{request.method[:16].decode()} to {origin.host}"
        policy = self._hold.wait(name, write=False, is_http=True)
        route = (
            self._server[1] if self._server and self._server[0] == origin else Route.to(origin.host, policy)
        )
        if not only_reads(request):
            self._hold.wait(name, write=True, is_http=True)
        server = self._connect(origin, route)
        headers = [(b"Host", authority)]
        if route.next_proxy and not origin.tls:
            path, headers = b"http://" + authority + path, headers + route.proxy_login
        credentials = policy.credentials_for(origin.host) if origin.tls or route.is_loopback else []
        self._hold.check()
        exchange = ProxiedExchange(self._client, server, partial(self._wait_to_send, origin.host))
        exchange.relay(request, path, headers, credentials)
        self._hold.finish()
        self._server_has_answered = True
        if not server.reuse():
            self._drop_server()

    def _locate(self, request: h11.Request) -> tuple[_Origin, bytes, bytes]:
        """The server that the request is for, its `Host` header, and its path."""
        if origin := self._origin:
            authority = dict(request.headers).get(b"host", str(origin.host).encode())
            # Servers that share an address choose the site by this header, and not by the TLS name.
            named = replace(_parse_target(authority, 1), port=origin.host.port)
            # curl looks for every name below `localhost` at 127.0.0.1, so they share one port of the proxy.
            if named.is_localhost and origin.host.is_localhost and not origin.tls:
                origin = origin if origin.host.has_name_of(named) else _Origin(named, tls=False)
            if not (origin.host.has_name_of(named) and request.target.startswith(b"/")):
                raise _BadRequest(f"it is for another host than {origin.host.name}")
            return origin, authority, request.target
        if not (url := _ABSOLUTE_URL.fullmatch(request.target)):
            raise _BadRequest("it needs a whole http:// or https:// URL")
        tls = url[1].lower() == b"https"
        path = b"/" + (url[3] or b"").removeprefix(b"/")
        return _Origin(_parse_target(url[2], 443 if tls else 80), tls), url[2], path

    def _connect(self, origin: _Origin, route: Route) -> Peer:
        if self._server and self._server[0] == origin and not self._server[2].has_hung_up():
            return self._server[2]
        self._drop_server()
        if not origin.tls:
            return self._use(origin, route, route.first_hop())
        server = self._use(origin, route, route.tcp())
        race(route.start_tls(server), self._client.watch())
        return server

    def _use(self, origin: _Origin, route: Route, server: Peer) -> Peer:
        self._server = origin, route, server
        return server

    def _drop_server(self) -> None:
        if self._server:
            self._server[2].socket.close()
        self._server, self._server_has_answered = None, False

    def _fail(self, cause: str) -> None:
        self._hold.finish()
        # A server may close an idle connection just as a request is sent. If we hang up too, the client tries
        # again. That is safe only if the server has not begun to answer.
        is_unanswered = self._server and self._server_has_answered and not self._server[2].has_spoken
        if not (is_unanswered and self._client.http.our_state is h11.SEND_RESPONSE):
            self._answer(502, f"The sandbox's proxy got no usable answer from the server: {cause}.")

    def _answer(self, status: int, text: str) -> None:
        """Send an error response. If it is too late to begin one, reset the connection instead."""
        if self._client.http.our_state is not h11.SEND_RESPONSE:
            if self._client.http.our_state not in (h11.DONE, h11.MUST_CLOSE):
                self._client.reset()
            return
        self._send_error(status, text)

    def _send_error(self, status: int, text: str) -> None:
        body = text.encode("ascii", "replace") + b"\n"
        reason = b" ".join(body.split())  # Some clients show only the reason phrase.
        headers = [
            ("Content-Type", "text/plain"),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        with suppress(OSError, h11.ProtocolError):
            race(self._client.send(h11.Response(status_code=status, reason=reason, headers=headers)))
            race(self._client.send(h11.Data(data=body)))


def _is_https(hello: bytes, is_http_library: bool) -> bool:
    """Guess from a TLS hello whether HTTP/1.1 will follow.

    Node names no protocol in its hello. But it sends its CONNECT in HTTP/1.1, while tools that tunnel other
    protocols send theirs in HTTP/1.0.
    """
    return b"http/1.1" in hello or (is_http_library and b"\x02h2" not in hello)


def _parse_target(authority: bytes, default_port: int) -> Host:
    try:
        host = Host.parse(authority.decode())
    except ValueError:
        raise _BadRequest("its host is not valid") from None
    if host.is_pattern:
        raise _BadRequest("its host is not valid")
    return replace(host, port=host.port or default_port)
