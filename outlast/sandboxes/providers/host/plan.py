"""What a worker tells a supervisor to start."""

from typing import TypedDict


class MountPlan(TypedDict):
    argv: list[str]
    env: dict[str, str]
    point: str


class ProxyPlan(TypedDict):
    argv: list[str]
    env: dict[str, str]
    control_fd: int
    address: tuple[str, int]
    resolver: tuple[str, int] | None
    """None for a sandbox with a direct route, which uses real name servers."""


class DirectRoute(TypedDict):
    slirp: list[str]
    firewall: list[str]


class Jail(TypedDict):
    bwrap: str
    arguments: list[str]
    fds: list[int]
    """The descriptors that bubblewrap inherits, for itself and for the guest."""
    sources: list[str]
    """Paths that bubblewrap must reach."""
    user: int | None
    """Whom to run as, when the worker is root."""
    memory_bytes: int
    disk_bytes: int
    writable: list[str]
    """The directories that count towards `disk_bytes`."""
    disk_mark: str
    max_processes: int
    proxy: ProxyPlan | None
    direct_route: DirectRoute | None


class Plan(TypedDict):
    mounts: list[MountPlan]
    jail: Jail | None
    needs: list[str]
    """Names in the directory, without which the sandbox is lost."""
