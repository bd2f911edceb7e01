"""The worker's side of a sandbox's proxy."""

import asyncio
import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from outlast.core.errors import OutlastError
from outlast.sandboxes.errors import SandboxLost, Stale
from outlast.sandboxes.network import protocol
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.sockets import connect_in, listen_in

_OPEN_TIMEOUT_S = 60
# The proxy inherits only the variables that it needs to reach the network. It gets none of the worker's keys.
_INHERITED = ("SSL_CERT_", "DOCKER_", "HOME", "LD_LIBRARY_PATH", "http_proxy", "https_proxy", "no_proxy")


def proxy_variables(url: str) -> dict[str, str]:
    """The variables that send a sandbox's traffic through a proxy, except to the sandbox's own servers."""
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": "localhost,127.0.0.1,::1,0.0.0.0,sandbox"}
    return variables | {name.upper(): value for name, value in variables.items()}


def launch_command(*arguments: str) -> tuple[list[str], dict[str, str]]:
    """The command line and the variables of a proxy process. It runs in the sandbox's directory."""
    inherited = tuple(prefix.upper() for prefix in _INHERITED)
    variables = {name: value for name, value in os.environ.items() if name.upper().startswith(inherited)}
    import_path = [str(Path(__file__).parents[3]), *map(os.path.abspath, sys.path)]
    variables["PYTHONPATH"] = os.pathsep.join(import_path)
    return [
        sys.executable,
        "-S",
        "-P",
        "-m",
        "outlast.sandboxes.providers.host.proxy_main",
        *arguments,
    ], variables


class Report(NamedTuple):
    refusals: list[str]
    """Each is a host and the reason."""
    delays: list[protocol.Delay]


class Proxy:
    """The worker's handle on one sandbox's proxy, which it finds through the sandbox's directory."""

    URL = "http://{}:{}".format(*protocol.PROXY_ADDRESS)

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @staticmethod
    def validate(policy: Policy) -> None:
        if policy.upstream_proxy and not policy.upstream_proxy.startswith("http://"):
            raise OutlastError("bad_sandbox", "`proxy` must be an http:// URL")

    def prepare(self) -> socket.socket:
        """Make the proxy's files. Returns the control socket, for the proxy's process to inherit."""
        from outlast.sandboxes.network.authority import create_authority  # `cryptography` is slow to import.

        create_authority(self._directory)
        return listen_in(self._directory, protocol.CONTROL_SOCKET)

    def is_listening(self) -> bool:
        with suppress(OSError), connect_in(self._directory, protocol.CONTROL_SOCKET):
            return True
        return False

    def certificate(self) -> str:
        """The authority that the sandbox must trust, as PEM."""
        try:
            return (self._directory / protocol.AUTHORITY_CERTIFICATE).read_text()
        except FileNotFoundError:
            raise self._lost() from None

    async def open_permit(self, step: int, command: str, policy: Policy) -> "Permit":
        """Hold the sandbox's traffic for a command that is about to start, or join that command's permit.

        Raises `Stale` if the sandbox has begun a command that was never confirmed.
        """
        try:
            control = connect_in(self._directory, protocol.CONTROL_SOCKET)
        except OSError:
            raise self._lost() from None
        reader, writer = await asyncio.open_unix_connection(sock=control)
        try:
            opening = {"step": step, "command": command, "policy": policy.to_json()}
            writer.write(json.dumps(opening).encode() + b"\n")
            with suppress(OSError):  # `TimeoutError` is an `OSError` too.
                answer = await asyncio.wait_for(reader.readline(), _OPEN_TIMEOUT_S)
                if answer == protocol.HOLDING:
                    return Permit(reader, writer)
                if answer == protocol.OCCUPIED:
                    raise Stale("The sandbox has begun another command")
            raise self._lost()
        except BaseException:
            writer.close()
            raise

    async def report(self, step: int) -> Report:
        """What the proxy refused or delayed since the previous command. A retried step gets the same."""
        if (self._directory / protocol.LOG).exists():
            with suppress(OSError), connect_in(self._directory, protocol.CONTROL_SOCKET) as control:
                control.shutdown(socket.SHUT_WR)
                control.setblocking(False)
                await asyncio.wait_for(asyncio.get_running_loop().sock_recv(control, 1), _OPEN_TIMEOUT_S)
        delays = [protocol.Delay(*json.loads(line)) for line in self._take(protocol.DELAYS, step)]
        return Report(self._take(protocol.REFUSALS, step), delays)

    def _take(self, name: str, step: int) -> list[str]:
        taken = self._directory / f"{name}.{step}"
        with suppress(FileNotFoundError):
            if not taken.exists():
                (self._directory / name).rename(taken)
            return taken.read_text().splitlines()
        return []

    def _lost(self) -> SandboxLost:
        return SandboxLost(f"the proxy of sandbox {self._directory.name} is gone")


class Permit:
    """A connection to one command's permit. The permit stays after `close`, for another worker to join."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def withdraw(self) -> None:
        """Take the permit back, because its command never started."""
        self._writer.write(protocol.WITHDRAW)

    def allow_reads(self) -> None:
        self._writer.write(protocol.ALLOW_READS)

    async def write_waits(self) -> bool:
        """Wait until the proxy holds a request that may write. Returns False if the proxy ends first."""
        with suppress(OSError):
            return await self._reader.readline() == protocol.WRITE_WAITS
        return False

    def allow_writes(self) -> None:
        """Allows reads too."""
        self._writer.write(protocol.ALLOW_WRITES)

    def close(self) -> None:
        self._writer.close()
