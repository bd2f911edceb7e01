"""Connections from the proxy to the hosts that the policy allows."""

import base64
import socket
import ssl
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import h11

from outlast.sandboxes.network.hosts import Address, Host, is_private, lookup
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.network.proxy.streams import Flow, Peer, race

_CONNECT_TIMEOUT_S = 20


@dataclass(frozen=True)
class Route:
    """How to reach an allowed host. It keeps the checked addresses, since DNS may give others next time."""

    target: Host
    addresses: list[Address]
    next_proxy: SplitResult | None
    ca_certificates: str

    @classmethod
    def to(cls, target: Host, policy: Policy) -> "Route":
        """Raises `HostRefused`."""
        addresses = policy.addresses_for(target, lookup)
        is_direct = target.is_private or any(map(is_private, addresses))
        next_proxy = None if is_direct else _next_proxy(target, policy)
        return cls(target, addresses, next_proxy, policy.ca_certificates)

    @property
    def is_loopback(self) -> bool:
        return bool(self.addresses) and all(address.is_loopback for address in self.addresses)

    @property
    def proxy_login(self) -> list[tuple[bytes, bytes]]:
        if not (self.next_proxy and self.next_proxy.username):
            return []
        login = unquote(f"{self.next_proxy.username}:{self.next_proxy.password or ''}")
        return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login.encode()))]

    def first_hop(self) -> Peer:
        """Connect to the host, or to the next proxy if there is one."""
        if proxy := self.next_proxy:
            return _connect(proxy.hostname or "", proxy.port or 80)
        failure = OSError("its name does not resolve")
        for address in self.addresses:
            try:
                return _connect(str(address), self.target.ports[0])
            except OSError as error:
                failure = error
        raise failure

    def tcp(self) -> Peer:
        server = self.first_hop()
        if not self.next_proxy:
            return server
        try:
            race(self._ask_for_tunnel(server), patience_s=3 * _CONNECT_TIMEOUT_S)
        except BaseException:
            server.socket.close()
            raise
        server.begin_again()
        return server

    def start_tls(self, server: Peer) -> Flow[None]:
        """Raises `ssl.SSLCertVerificationError` unless the server proves that it is the target."""
        return server.start_tls(_client_context(self.ca_certificates), self.target.name)

    def _ask_for_tunnel(self, proxy: Peer) -> Flow[None]:
        where = str(self.target).encode()
        headers = [(b"Host", where), *self.proxy_login]
        yield from proxy.send(h11.Request(method="CONNECT", target=where, headers=headers))
        yield from proxy.send(h11.EndOfMessage())
        answer = yield from proxy.receive()
        if not (isinstance(answer, h11.Response) and answer.status_code == 200):
            raise OSError(f"the next proxy answered {getattr(answer, 'status_code', 'nothing')}")


def _next_proxy(target: Host, policy: Policy) -> SplitResult | None:
    """The agent's `proxy`, or else the one in the worker's own variables."""
    url = policy.upstream_proxy
    if not url and not proxy_bypass(str(target)):
        url = getproxies().get("http" if target.port == 80 else "https")
    return urlsplit(url if "//" in url else f"//{url}") if url else None


def _connect(host: str, port: int) -> Peer:
    connection = socket.create_connection((host, port), _CONNECT_TIMEOUT_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return Peer(connection)


@lru_cache(maxsize=2)
def _client_context(ca_certificates: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    if ca_certificates:
        context.load_verify_locations(cadata=ca_certificates.encode("ascii", "ignore").decode())
    return context
