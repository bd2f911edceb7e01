"""Why a sandbox cannot do what a worker asks of it."""

from outlast.core.errors import Outage


class SandboxLost(Outage):
    """The sandbox, or the guest in it, is gone or cannot be reached through this connection."""

    def __init__(self, message: str) -> None:
        super().__init__("sandbox_lost", message)


class Stale(Exception):
    """The guest's files are not in the state that the caller's workspace token names."""


class Superseded(Exception):
    """The guest has already seen a later step: the caller is a worker that woke late."""
