"""The addresses of this deployment's Temporal and desk, which no policy can open to a sandbox."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from cachetools.func import ttl_cache

from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.sandboxes.network.hosts import Host
from outlast.temporal import embedded

_LOOPBACK = "127.0.0.1"
_USUAL_DESK_PORT = 8765
_USUAL_TEMPORAL_PORTS = (7233, 7234, 7235, 7236, 7239, 7243, 8233)
"""The frontend, the internal services, the HTTP API and the UI."""


def reserved_hosts(settings: Settings, temporal_address: str) -> tuple[Host, ...]:
    """The hosts that are reserved right now. The list can change, since a desk may start at any time."""
    ports = {_USUAL_DESK_PORT, *_USUAL_TEMPORAL_PORTS, *_embedded_ports(settings.home)}
    ports |= {int(record.name) for record in (settings.home / "desks").glob("[0-9]*")}
    found = [Host(address, port) for address in _own_addresses() for port in sorted(ports)]
    with suppress(ValueError):  # It may be no host at all, such as a Unix socket.
        temporal = Host.parse(temporal_address.rpartition("/")[2])
        found += [Host(temporal.name, port) for port in (temporal.port, *_USUAL_TEMPORAL_PORTS) if port]
    return tuple(dict.fromkeys([*found, *_configured(settings)]))


@contextmanager
def reserving_desk(home: Path, port: int) -> Iterator[None]:
    """Tell the home's workers that a desk listens on this port."""
    record = home / "desks" / str(port)
    record.parent.mkdir(parents=True, exist_ok=True)
    record.touch()
    try:
        yield
    finally:
        record.unlink(missing_ok=True)


def _configured(settings: Settings) -> list[Host]:
    try:
        return [Host.parse(host) for host in settings.reserved_hosts.replace(",", " ").split()]
    except ValueError as error:
        raise OutlastError("bad_setting", f"OUTLAST_RESERVED_HOSTS: {error}") from None


@ttl_cache(ttl=10)
def _embedded_ports(home: Path) -> set[int]:
    """The embedded server's ports. It picks free ones for its inner services, and if the usual are taken."""
    if not (server := embedded.running(home)):
        return set()
    with suppress(psutil.Error):
        sockets = psutil.Process(server.pid).net_connections("tcp")
        return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
    return {server.port, server.ui_port}


@ttl_cache(ttl=10)
def _own_addresses() -> list[str]:
    """This machine's public addresses, and the loopback, which stands for all of its private ones."""
    found = [_LOOPBACK]
    for address in (each.address for interface in psutil.net_if_addrs().values() for each in interface):
        with suppress(ValueError):
            host = Host.parse(f"[{address}]" if ":" in address else address)
            if not host.is_private:
                found.append(host.name)
    return found
