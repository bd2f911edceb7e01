"""A channel over a program's stdin and stdout, such as `podman exec -i`, `kubectl exec -i` or `ssh`."""

import asyncio
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from typing import Self

from outlast.core.text import preview
from outlast.sandboxes.provider import SandboxLost

_READ_BYTES = 2**20
_EXIT_TIMEOUT_S = 1
"""The longest wait for the program's pipes to close, since a child of the program may keep them open."""


class ProcessChannel:
    def __init__(self, process: Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr

    @classmethod
    async def open(cls, *command: str) -> Self:
        """`command` must run `relay_command()` in the sandbox."""
        # The program gets its own session, so that Ctrl-C at the worker's terminal does not look like a lost
        # sandbox.
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, limit=_READ_BYTES, start_new_session=True
        )
        return cls(process)

    async def send(self, data: bytes) -> None:
        try:
            self._stdin.write(data)
            await self._stdin.drain()
        except OSError as error:
            raise SandboxLost(f"The sandbox takes no more input: {await self._errors() or error}") from None

    async def receive(self) -> bytes:
        data = await self._stdout.read(_READ_BYTES)
        if not data and (errors := await self._errors()):
            raise SandboxLost(f"The connection to the sandbox closed: {errors}")
        return data

    async def close(self) -> None:
        self._stdin.close()
        with suppress(ProcessLookupError):
            self._process.kill()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), _EXIT_TIMEOUT_S)

    async def _errors(self) -> str:
        """What the program wrote to stderr, such as that the sandbox has no Python."""
        try:
            errors = await asyncio.wait_for(self._stderr.read(_READ_BYTES), _EXIT_TIMEOUT_S)
        except TimeoutError:
            return ""
        return preview(errors.decode(errors="replace"), 300)
