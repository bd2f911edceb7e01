"""Make addresses that lead to the worker's keys or loopback unreachable from this network namespace.

A script for Python 3.8 and up. It runs with CAP_NET_ADMIN, which the sandbox lacks, before the sandbox does.
Its arguments are further host names to shut out.
"""

import errno
import fcntl
import ipaddress
import socket
import struct
import sys

# Where clouds hand out the machine's credentials: link-local for most, then Alibaba's and Azure's own.
METADATA = ("169.254.0.0/16", "100.100.100.200/32", "168.63.129.16/32")
_SIOCADDRT = 0x890B
_RTF_UP_REJECT = 0x0201


def _sockaddr(address: ipaddress.IPv4Address) -> bytes:
    return struct.pack("HH4s8x", socket.AF_INET, 0, address.packed)


def _reject(network: ipaddress.IPv4Network) -> None:
    destination, mask = _sockaddr(network.network_address), _sockaddr(network.netmask)
    route = struct.pack("L16s16s16sH", 0, destination, b"", mask, _RTF_UP_REJECT).ljust(128, b"\0")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        try:
            fcntl.ioctl(control, _SIOCADDRT, route)
        except OSError as error:
            if error.errno != errno.EEXIST:
                raise


def main() -> None:
    networks = list(METADATA)
    for name in sys.argv[1:]:
        try:
            networks += socket.gethostbyname_ex(name)[2]
        except socket.gaierror:
            continue
    for network in networks:
        _reject(ipaddress.IPv4Network(network))


if __name__ == "__main__":
    main()
