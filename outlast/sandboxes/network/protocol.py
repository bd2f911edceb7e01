"""What a worker and a proxy agree on: the files in the sandbox's directory, and the lines of a permit.

A worker opens one connection to the control socket for each command:

    worker: {"step": …, "command": …, "policy": …}      proxy: HOLDING, or else OCCUPIED
    worker: WITHDRAW, if the guest refuses the command
    worker: ALLOW_READS, once the step is confirmed
    proxy:  WRITE_WAITS, if a request may write         worker: ALLOW_WRITES, once the call's mark is stored
    worker: ALLOW_WRITES, once the step is committed

When a command has ended, the worker connects and sends nothing. The proxy hangs up once its files tell of
all that has happened.
"""

from typing import Literal, NamedTuple

PROXY_ADDRESS = ("127.0.0.1", 31280)
"""Where commands find the proxy, on the sandbox's own loopback."""
RESOLVER_ADDRESS = ("198.18.0.1", 53)
"""The address of the proxy's name server. The addresses that it gives to names follow this one."""

LOG = "proxy.log"
"""This file exists once the proxy's process has been started."""
CONTROL_SOCKET = "proxy.sock"
AUTHORITY_CERTIFICATE = "authority.pem"
AUTHORITY_KEY = "authority.key"
REFUSALS = "refused"
"""A file with one line for each refused host. As a file, it outlives a worker and needs no permit."""
DELAYS = "delayed"
"""One line of JSON for each `Delay`."""

HOLDING = b"holding\n"
OCCUPIED = b"occupied\n"
WITHDRAW = b"withdraw\n"
ALLOW_READS = b"allow reads\n"
WRITE_WAITS = b"write waits\n"
ALLOW_WRITES = b"allow writes\n"


class Delay(NamedTuple):
    """A request that the proxy held back for long enough to matter."""

    request: str
    seconds: float
    outcome: Literal["dropped", "abandoned", "sent"]
    """An abandoned request was sent, and then its client gave up on the answer."""
