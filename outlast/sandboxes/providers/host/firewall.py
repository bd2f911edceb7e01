"""Filters this network namespace's packets, with nftables. Routes would not do: a socket can bypass them.

This is a script for Python 3.8 and up. It speaks netlink itself, since a sandbox's image has no `nft`. It
runs before the sandbox's commands, with CAP_NET_ADMIN, which they lack. Its arguments are `apply RULES`, with
the rules as JSON, or `confine ADDRESS`.
"""

from __future__ import annotations

import ipaddress
import json
import os
import socket
import struct
import sys
from contextlib import suppress
from typing import TypedDict


class Rule(TypedDict, total=False):
    accept: bool
    interface: str
    network: str
    port: int


# The numbers are those of linux/netlink.h and linux/netfilter/nf_tables.h.
_NETLINK_NETFILTER, _NFTABLES, _FAMILY_INET = 12, 10, 1
_BATCH_BEGIN, _BATCH_END, _NEW_TABLE, _NEW_CHAIN, _NEW_RULE = 16, 17, 0xA00, 0xA03, 0xA06
_REQUEST, _ACK, _CREATE_AND_APPEND, _NESTED = 0x1, 0x4, 0xC00, 0x8000
_INPUT_HOOK, _OUTPUT_HOOK = 1, 3
_ACCEPT, _REJECT_BY_RESET, _REJECT_BY_ICMP, _PROHIBITED = 1, 1, 2, b"\3"
_VERDICT_REGISTER, _REGISTER = 0, 1
_META_INTERFACE, _META_FAMILY, _META_PROTOCOL = 5, 15, 16
_SOCKET_IS_ON_EVERY_ADDRESS = 2
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_EQUAL, _AT_MOST, _AT_LEAST = 0, 3, 5
_NAME = "outlast"


def _attributes(*pairs: tuple[int, object]) -> bytes:
    """Netlink attributes from their numbers and values. A list is a nested attribute."""
    encoded = b""
    for number, value in pairs:
        if isinstance(value, list):
            number, value = number | _NESTED, _attributes(*value)
        elif isinstance(value, int):
            value = struct.pack(">I", value)
        elif isinstance(value, str):
            value = value.encode() + b"\0"
        assert isinstance(value, bytes)
        encoded += struct.pack("HH", 4 + len(value), number) + value + bytes(-len(value) % 4)
    return encoded


def _expression(name: str, *values: object) -> tuple[int, object]:
    """Every expression that is used here numbers its attributes from 1."""
    return 1, [(1, name), (2, list(enumerate(values, 1)))]


def _compare(operator: int, value: bytes) -> tuple[int, object]:
    return _expression("cmp", _REGISTER, operator, [(1, value)])


def _expressions(rule: Rule) -> list[tuple[int, object]]:
    steps = []
    if "interface" in rule:
        index = struct.pack("I", socket.if_nametoindex(rule["interface"]))
        steps += [_expression("meta", _REGISTER, _META_INTERFACE), _compare(_EQUAL, index)]
    if "network" in rule:
        network = ipaddress.ip_network(rule["network"])
        family, offset, size = (socket.AF_INET, 16, 4) if network.version == 4 else (socket.AF_INET6, 24, 16)
        steps += [_expression("meta", _REGISTER, _META_FAMILY), _compare(_EQUAL, bytes([family]))]
        steps += [_expression("payload", _REGISTER, _NETWORK_HEADER, offset, size)]
        steps += [_compare(_AT_LEAST, network[0].packed), _compare(_AT_MOST, network[-1].packed)]
    if "port" in rule:
        steps += [_expression("payload", _REGISTER, _TRANSPORT_HEADER, 2, 2)]
        steps += [_compare(_EQUAL, struct.pack(">H", rule["port"]))]
    if rule["accept"]:
        return [*steps, _expression("immediate", _VERDICT_REGISTER, [(2, [(1, _ACCEPT)])])]
    return [*steps, _expression("reject", _REJECT_BY_ICMP, _PROHIBITED)]


def _message(kind: int, flags: int, body: bytes = b"") -> bytes:
    body = struct.pack(">BxH", _FAMILY_INET, _NFTABLES) + body
    return struct.pack("IHHII", 16 + len(body), kind, _REQUEST | flags, 0, 0) + body


def apply(rules: list[Rule]) -> None:
    """The first rule that matches an outgoing packet decides. A packet that none matches is let through."""
    _install(_OUTPUT_HOOK, [_expressions(rule) for rule in rules])


def confine_servers(own_address: str) -> None:
    """Keep a server that listens on every address from answering for other hosts.

    Behind the proxy, the addresses of other hosts are local too. A list of hosts must work on a kernel
    without nftables, and such a server reaches nothing outside, so a failure here is no error.
    """
    own = [_expressions({"accept": True, "network": each}) for each in ("127.0.0.0/8", "::1", own_address)]
    refuse = [
        _expression("meta", _REGISTER, _META_PROTOCOL),
        _compare(_EQUAL, bytes([socket.IPPROTO_TCP])),
        _expression("socket", _SOCKET_IS_ON_EVERY_ADDRESS, _REGISTER),
        _compare(_EQUAL, b"\1"),
        _expression("reject", _REJECT_BY_RESET),
    ]
    with suppress(OSError):
        _install(_INPUT_HOOK, [*own, refuse])


def _install(hook: int, rules: list[list[tuple[int, object]]]) -> None:
    """All the rules take effect together, or none does."""
    changes = [
        (_NEW_TABLE, _attributes((1, _NAME))),
        (_NEW_CHAIN, _attributes((1, _NAME), (3, _NAME), (4, [(1, hook), (2, 0)]), (7, "filter"))),
        *((_NEW_RULE, _attributes((1, _NAME), (2, _NAME), (4, rule))) for rule in rules),
    ]
    # The kernel reports every failure, but a success only if asked. So only the last message asks.
    *rest, last = changes
    batch = [_message(kind, _CREATE_AND_APPEND, body) for kind, body in rest]
    batch.append(_message(last[0], _CREATE_AND_APPEND | _ACK, last[1]))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as kernel:
        kernel.send(_message(_BATCH_BEGIN, 0) + b"".join(batch) + _message(_BATCH_END, 0))
        if error := -struct.unpack_from("i", kernel.recv(2**16), 16)[0]:
            raise OSError(f"the kernel's nftables cannot be used: {os.strerror(error)}")


if __name__ == "__main__":
    if sys.argv[1] == "apply":
        apply(json.loads(sys.argv[2]))
    else:
        confine_servers(sys.argv[2])
