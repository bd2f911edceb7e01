"""Hosts as a policy lists them, and the kinds of address that they may lead to."""

import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Self

Address = IPv4Address | IPv6Address

WEB_PORTS = (80, 443)
LOCALHOST = ("localhost", "127.0.0.1", "::1")
"""Three spellings of one host."""

PRIVATE_IPV4 = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
    *("192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3"),
)
# Where clouds hand out the machine's credentials: link-local for most, then Alibaba, Azure and Oracle.
METADATA_IPV4 = ("169.254.0.0/16", "100.100.100.200/32", "168.63.129.16/32", "192.0.0.192/32")
_METADATA_IPV6 = ("fe80::/10", "fd00:ec2::/32", "fd20:ce::/32", "fd00:c1::/32")
_METADATA_NAMES = ("metadata", "metadata.goog", "metadata.google.internal", "instance-data")
# This is all of IPv6 but global unicast, plus the two global ranges that tunnel to an IPv4 address.
_PRIVATE_IPV6 = ("::/3", "4000::/2", "8000::/1", "2001::/32", "2002::/16")

_PRIVATE = [*map(ip_network, PRIVATE_IPV4 + _PRIVATE_IPV6)]
_METADATA = [*map(ip_network, METADATA_IPV4 + _METADATA_IPV6)]
_NAT64 = ip_network("64:ff9b::/96")
_PRIVATE_DOMAINS = (".localhost", ".internal", ".local", ".home.arpa", ".test")

_ENTRY = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
# A last label that is a number would be read as an address: `127.1` and `0x7f000001` are both loopback.
_NAME = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*(?!(0x[0-9a-f]*|[0-9]+)$)[a-z0-9_-]{1,63}")


def parse_address(text: str) -> Address:
    """An IPv4 address that is written as IPv6 counts as the IPv4 one."""
    address = ip_address(text)
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return IPv4Address(address.packed[-4:])
    return address


def lookup(name: str) -> list[Address]:
    """The addresses of a name. There are none if it does not resolve."""
    try:
        # Not every resolver knows that the names below `localhost` are this machine's.
        name = "localhost" if name.endswith(".localhost") else name
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    return [parse_address(str(address[0])) for *_, address in found]


def is_private(address: Address) -> bool:
    return any(address in network for network in _PRIVATE)


def is_metadata(address: Address) -> bool:
    return any(address in network for network in _METADATA)


@dataclass(frozen=True)
class Host:
    """An entry of a policy, or the target of a connection."""

    name: str
    """A domain name, `*.` and a domain, an address, or `*` for every public host."""
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a host and normalise its spelling. Raises ValueError."""
        if text == "*":
            return cls("*")
        if (found := _ENTRY.fullmatch(text.strip().lower())) and 0 < int(found["port"] or 1) < 2**16:
            port = int(found["port"]) if found["port"] else None
            with suppress(ValueError):
                return cls(str(parse_address(found["ipv6"] or found["name"])), port)
            with suppress(UnicodeError):
                name = (found["name"] or "").encode("idna").decode().removesuffix(".")
                if len(name) <= 253 and _NAME.fullmatch(name):
                    return cls(name, port)
        raise ValueError(
            f"{text[:100]!r} is not a host: write it like example.com, *.example.com or 10.0.0.5:8080, "
            "with no scheme or path"
        )

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return f"{name}:{self.port}" if self.port else name

    @property
    def address(self) -> Address | None:
        with suppress(ValueError):
            return ip_address(self.name)
        return None

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else WEB_PORTS

    @property
    def is_pattern(self) -> bool:
        return self.name.startswith("*")

    @property
    def is_loopback(self) -> bool:
        return self.address.is_loopback if self.address else self.name == "localhost"

    @property
    def is_localhost(self) -> bool:
        """Whether programs connect to this host at 127.0.0.1 or ::1, without a name server or a proxy."""
        return self.name in LOCALHOST or (self.name.endswith(".localhost") and not self.is_pattern)

    @property
    def is_private(self) -> bool:
        """Whether this is a private address, or a name that cannot exist in public DNS."""
        if address := self.address:
            return is_private(address)
        return not self.is_pattern and ("." not in self.name or self.name.endswith(_PRIVATE_DOMAINS))

    @property
    def is_metadata(self) -> bool:
        return is_metadata(self.address) if self.address else self.name in _METADATA_NAMES

    def has_name_of(self, other: "Host") -> bool:
        return self.name == other.name or (self.name in LOCALHOST and other.name in LOCALHOST)

    def names(self, target: "Host") -> bool:
        """Whether `target` has this name, and this port if there is one. `*.x` does not match `x`."""
        matches = target.name.endswith(self.name[1:]) if self.is_pattern else self.has_name_of(target)
        return matches and self.port in (None, target.port)

    def allows(self, target: "Host") -> bool:
        """Whether this policy entry allows `target`. An entry with no port allows only the web ports."""
        if self == EVERY_PUBLIC_HOST:
            return not target.is_private
        return self.names(target) and target.port in self.ports


EVERY_PUBLIC_HOST = Host("*")
