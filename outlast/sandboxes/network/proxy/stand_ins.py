"""Stands in for the listed hosts inside the sandbox, so that a program need not know of the proxy.

Every address is local in the sandbox. The proxy gives each name an address of its own, and listens at the
addresses and ports that the policy allows. The kernel refuses any other connection. The proxy sees that
refusal, and reports the host by name.
"""

import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Address

from outlast.sandboxes.network.hosts import EVERY_PUBLIC_HOST, Host
from outlast.sandboxes.network.policy import HostRefused, Policy
from outlast.sandboxes.network.protocol import RESOLVER_ADDRESS

_FIRST_ADDRESS = IPv4Address(RESOLVER_ADDRESS[0]) + 1
_LOOPBACK = IPv4Address("127.0.0.1")
_MAX_NAMES = 2**16
_MAX_LISTENERS = 1024
_MAX_CLOSED_PORTS = 20
_TCP_PACKET = struct.Struct(">12x4s4xH11xB")
"""A packet's source address, its source port and its flags."""
_RESET = 0x04

_PORT_TAKEN = "a server in the sandbox has that port on every address; bind that server to 127.0.0.1"
_NO_OWN_SERVER = ". If you meant a server in the sandbox, none listens there"


class StandIns:
    def __init__(
        self, listen: Callable[[tuple[str, int], Host], None], refuse: Callable[[HostRefused], None]
    ) -> None:
        """`listen` serves a host at an address in the sandbox, or raises OSError if that is taken."""
        self._listen, self._refuse = listen, refuse
        self._lock = threading.Lock()
        self._policy = Policy()
        self._addresses: dict[str, IPv4Address] = {}
        self._names: dict[IPv4Address, str] = {}
        self._listening: set[tuple[str, int]] = set()
        self._closed_ports: dict[Host, None] = {}
        """Closed loopback ports that commands tried. A command may just be waiting for its own server."""

    def follow(self, policy: Policy) -> None:
        """Listen for all that `policy` allows. Each connection is still checked when it comes."""
        with self._lock:
            if policy.hosts == self._policy.hosts:
                self._policy = policy
                return
            self._policy = policy
            for entry in policy.hosts:
                for target in (Host(entry.name, port) for port in entry.ports):
                    if entry.is_localhost:
                        # If the sandbox's own server already has the port, it keeps it, and that is no
                        # refusal.
                        self._open("127.0.0.1", target)
                        self._open("::1", target)
                    elif entry.address and (entry.is_loopback or not policy.is_open):
                        self._open_or_refuse(entry.name, target)
            for name in self._addresses:
                self._open_name(name)

    def resolve(self, text: str) -> IPv4Address | None:
        """A name that is not listed gets an address too, so that its refusal can name the port."""
        try:
            host = Host.parse(text)
        except ValueError:
            return None
        # Test suites use names below `invalid`, which never resolve, to see how a failed look-up is handled.
        if host.port or host.address or host.is_pattern or host.name.endswith(".invalid"):
            return None
        with self._lock:
            if host.name == "sandbox" or (host.is_localhost and not self._targets(host.name)):
                return _LOOPBACK
            if host.name not in self._addresses:
                if len(self._addresses) == _MAX_NAMES:
                    return None
                address = _FIRST_ADDRESS + len(self._addresses)
                self._addresses[host.name], self._names[address] = address, host.name
            return self._addresses[host.name] if self._open_name(host.name) else None

    def observe(self, packet: bytes) -> None:
        """Take the kernel's answer to an attempt to connect."""
        source, port, flags = _TCP_PACKET.unpack_from(packet)
        address = IPv4Address(source)
        target = Host(self._names.get(address, str(address)), port)
        if not address.is_loopback:
            if flags & _RESET and not self._policy.is_open:
                self._refuse_unlisted(target)
        elif not flags & _RESET:
            self._closed_ports.pop(target, None)
        elif len(self._closed_ports) < _MAX_CLOSED_PORTS:
            self._closed_ports[target] = None

    def report_closed_ports(self) -> None:
        """Report the closed ports as refusals. Call this when a command has ended."""
        closed, self._closed_ports = self._closed_ports, {}
        for target in [*closed]:
            self._refuse_unlisted(target, _NO_OWN_SERVER)

    def _refuse_unlisted(self, target: Host, remark: str = "") -> None:
        try:
            self._policy.entry_for(target)
        except HostRefused as refusal:
            self._refuse(HostRefused(target, refusal.reason + remark))

    def _targets(self, name: str) -> list[Host]:
        entries = [entry for entry in self._policy.hosts if entry != EVERY_PUBLIC_HOST]
        return [
            Host(name, port) for entry in entries for port in entry.ports if entry.allows(Host(name, port))
        ]

    def _open_name(self, name: str) -> bool:
        address = str(self._addresses[name])
        return all(self._open_or_refuse(address, target) for target in self._targets(name))

    def _open_or_refuse(self, address: str, target: Host) -> bool:
        if not (is_open := self._open(address, target)):
            is_full = len(self._listening) >= _MAX_LISTENERS
            self._refuse(
                HostRefused(target, "the sandbox has used too many hosts" if is_full else _PORT_TAKEN)
            )
        return is_open

    def _open(self, address: str, target: Host) -> bool:
        where = address, target.ports[0]
        if where not in self._listening and len(self._listening) < _MAX_LISTENERS:
            with suppress(OSError):
                self._listen(where, target)
                self._listening.add(where)
        return where in self._listening
