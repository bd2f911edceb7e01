"""Sets up a sandbox's network namespace so that its proxy sees every program's connections.

A script for Python 3.8 and up, which speaks netlink itself since a sandbox's image has no `ip`. It runs
before the sandbox does, with CAP_NET_ADMIN and CAP_NET_RAW, which the sandbox lacks.
"""

from __future__ import annotations

import array
import os
import socket
import struct
import sys
import time

# The numbers are those of linux/rtnetlink.h and linux/filter.h.
_NEW_ADDRESS, _NEW_ROUTE, _CREATE_AND_ACKNOWLEDGE = 20, 24, 0x505
_LOCAL_ADDRESS, _INTERFACE, _PREFERRED_SOURCE = 2, 4, 7
_LOCAL_TABLE, _BOOT_PROTOCOL, _HOST_SCOPE, _LOCAL_ROUTE = 255, 3, 254, 2
_LOOPBACK_INDEX = 1
_ATTACH_FILTER = 26
_LOAD_WORD, _LOAD_BYTE, _AND, _IF_EQUAL, _KEEP_BYTES = 0x20, 0x30, 0x54, 0x15, 0x06
_ANSWERS_TO_CONNECT = (
    (_LOAD_BYTE, 0, 0, 33),  # The TCP flags,
    (_AND, 0, 0, 0x16),  # of which SYN, RST and ACK matter.
    (_IF_EQUAL, 3, 0, 0x12),  # SYN and ACK accept a connection.
    (_IF_EQUAL, 0, 3, 0x14),  # RST and ACK refuse one,
    (_LOAD_WORD, 0, 0, 24),  # if the sequence number
    (_IF_EQUAL, 0, 1, 0),  # is zero.
    (_KEEP_BYTES, 0, 0, 40),
    (_KEEP_BYTES, 0, 0, 0),
)
_HAND_OVER_TIMEOUT_S = 60


def intercept(resolver: tuple[str, int] | None) -> list[socket.socket]:
    """Returns a socket that gets the kernel's answers to attempts to connect, and one for DNS queries.

    A sandbox with a direct route has no `resolver`. It keeps its routes, and gets only the first socket.
    """
    answers = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
    program = array.array("B", b"".join(struct.pack("HBBI", *each) for each in _ANSWERS_TO_CONNECT))
    where = struct.pack("HP", len(_ANSWERS_TO_CONNECT), program.buffer_info()[0])
    answers.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, where)
    if not resolver:
        return [answers]
    _make_every_address_local(socket.inet_aton(resolver[0]))
    queries = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    queries.bind(resolver)
    return [answers, queries]


def _make_every_address_local(own: bytes) -> None:
    # The C library looks up no IPv4 address on a machine whose only one is 127.0.0.1.
    address = struct.pack("BBBBI", socket.AF_INET, 32, 0, 0, _LOOPBACK_INDEX)
    _change(_NEW_ADDRESS, address + _attribute(_LOCAL_ADDRESS, own))
    _change(_NEW_ROUTE, _local_route(socket.AF_INET) + _attribute(_PREFERRED_SOURCE, own))
    try:  # noqa: SIM105 (every sandbox would wait for `contextlib` to be imported)
        _change(_NEW_ROUTE, _local_route(socket.AF_INET6))
    except OSError:
        pass  # The machine has no IPv6.


def _local_route(family: int) -> bytes:
    route = struct.pack("B3xBBBB4x", family, _LOCAL_TABLE, _BOOT_PROTOCOL, _HOST_SCOPE, _LOCAL_ROUTE)
    return route + _attribute(_INTERFACE, struct.pack("I", _LOOPBACK_INDEX))


def _attribute(number: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), number) + value


def _change(kind: int, body: bytes) -> None:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(body), kind, _CREATE_AND_ACKNOWLEDGE, 0, 0) + body)
        if error := -struct.unpack_from("i", kernel.recv(2**16), 16)[0]:
            raise OSError(f"the sandbox's routes cannot be set: {os.strerror(error)}")


def _hand_over(sockets: list[socket.socket], name: str) -> None:
    """Give the sockets to a container's bridge, which starts at the same time as this script."""
    give_up = time.monotonic() + _HAND_OVER_TIMEOUT_S
    with socket.socket(socket.AF_UNIX) as bridge:
        while bridge.connect_ex("\0" + name):
            if time.monotonic() > give_up:
                raise OSError("the sandbox's proxy did not start")
            time.sleep(0.005)
        descriptors = array.array("i", [each.fileno() for each in sockets])
        bridge.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)])


if __name__ == "__main__":
    _hand_over(intercept((sys.argv[2], int(sys.argv[3])) if sys.argv[2:] else None), sys.argv[1])
