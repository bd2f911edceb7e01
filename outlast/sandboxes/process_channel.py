"""A channel over a program's stdin and stdout, such as `podman exec -i`, `kubectl exec -i` or `ssh`."""

import asyncio
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from typing import Self

from outlast.sandboxes.provider import SandboxLost

_READ_BYTES = 2**20


class ProcessChannel:
    def __init__(self, process: Process) -> None:
        assert process.stdin and process.stdout
        self._process, self._stdin, self._stdout = process, process.stdin, process.stdout

    @classmethod
    async def open(cls, *command: str) -> Self:
        """`command` must run `relay_command()` in the sandbox."""
        # In a session of its own, so that Ctrl-C at the worker's terminal does not look like a lost sandbox.
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, limit=_READ_BYTES, start_new_session=True
        )
        return cls(process)

    async def send(self, data: bytes) -> None:
        try:
            self._stdin.write(data)
            await self._stdin.drain()
        except OSError as error:
            raise SandboxLost(f"The sandbox takes no more input: {error}") from None

    async def receive(self) -> bytes:
        return await self._stdout.read(_READ_BYTES)

    async def close(self) -> None:
        self._stdin.close()
        with suppress(ProcessLookupError):
            self._process.kill()
