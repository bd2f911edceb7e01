"""A binary, bounded stream to a guest, made of E2B's commands.

E2B's client decodes a command's output as lossy UTF-8, and its handle keeps all of it. So an encoder in the
sandbox writes the relay's output as lines of base64, and stops after each window of them. Once the window is
read, we change to a fresh handle and signal the encoder to go on. Input is binary as it is.
"""

import asyncio
import shlex
from base64 import b64decode
from contextlib import suppress
from typing import Self

import e2b

from outlast.core.text import preview
from outlast.sandboxes.launch import relay_command
from outlast.sandboxes.provider import SandboxLost
from outlast.sandboxes.providers.hosted import pieces

USER = "root"
"""The one user that every template has."""

_WINDOW = 4 * 2**20
# This prefix tells the encoder's lines from what the login shell prints. On its own, it ends a window.
_MARK = b"outlast:"
_ENCODER = f"""
import base64, os, signal, subprocess, sys
relay = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
def emit(data):
    line = b"\\n" + {_MARK!r} + base64.b64encode(data) + b"\\n"
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()
    return len(line)
sent = 0
for data in iter(lambda: os.read(relay.stdout.fileno(), 65536), b""):
    sent += emit(data)
    if sent >= {_WINDOW}:
        emit(b"")
        signal.sigwait([signal.SIGUSR1])
        sent = 0
"""


class _Window:
    """The output that one handle delivers."""

    def __init__(self) -> None:
        self.lines = asyncio.StreamReader(limit=_WINDOW)
        self._size = 0

    def feed(self, text: str) -> None:
        self.count(text)
        self.lines.feed_data(text.encode())

    def count(self, text: str) -> None:
        self._size += len(text)
        if self._size > 2 * _WINDOW:
            raise SandboxLost("The sandbox wrote past its window")


class E2BChannel:
    def __init__(self, sandbox: e2b.AsyncSandbox, handle: e2b.AsyncCommandHandle, window: _Window) -> None:
        self._sandbox = sandbox
        self._sending = asyncio.Lock()
        self._is_closed = False
        self._turning: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._follow(handle, window)

    @classmethod
    async def open(cls, sandbox: e2b.AsyncSandbox, timeout_s: int) -> Self:
        """Start a relay. Until the channel closes, the sandbox's timeout of `timeout_s` is renewed."""
        window = _Window()
        handle = await sandbox.commands.run(
            f"exec {shlex.join(['python3', '-I', '-c', _ENCODER, *relay_command()])} 2>/dev/null",
            background=True,
            user=USER,
            stdin=True,
            timeout=0,
            on_stdout=window.feed,
            on_stderr=window.count,
        )
        channel = cls(sandbox, handle, window)
        channel._tasks.add(asyncio.create_task(channel._keep_alive(timeout_s)))
        return channel

    async def send(self, data: bytes) -> None:
        if self._is_closed:  # A relay that was just killed may still take input.
            raise SandboxLost("The channel to the E2B sandbox is closed")
        try:
            async with self._sending:
                for piece in pieces(data):
                    await self._sandbox.commands.send_stdin(self._handle.pid, piece)
        except Exception as error:
            raise SandboxLost(f"The E2B sandbox takes no more input: {preview(str(error), 300)}") from error

    async def receive(self) -> bytes:
        with suppress(Exception):  # A broken stream, or output that is not the encoder's, counts as the end.
            while True:
                if self._turning:
                    # A cancelled read must not leave the change of window half done.
                    await asyncio.shield(self._turning)
                    self._turning = None
                line = await self._window.lines.readuntil(b"\n")
                if line == _MARK + b"\n":
                    self._turning = asyncio.create_task(self._next_window())
                elif line.startswith(_MARK):
                    return b64decode(line[len(_MARK) : -1], validate=True)
        return b""

    async def close(self) -> None:
        self._is_closed = True
        if self._turning:
            with suppress(Exception):
                await self._turning
        for task in self._tasks:
            task.cancel()
        await self._handle.disconnect()
        self._window.lines.feed_eof()
        with suppress(Exception):
            await self._sandbox.commands.kill(self._handle.pid, request_timeout=2)

    def _follow(self, handle: e2b.AsyncCommandHandle, window: _Window) -> None:
        async def until_it_ends() -> None:
            try:
                with suppress(Exception):
                    await handle.wait()
            finally:
                window.lines.feed_eof()

        self._handle, self._window = handle, window
        task = asyncio.create_task(until_it_ends())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _next_window(self) -> None:
        commands, pid, window = self._sandbox.commands, self._handle.pid, _Window()
        await self._handle.disconnect()
        self._follow(
            await commands.connect(pid, timeout=0, on_stdout=window.feed, on_stderr=window.count), window
        )
        await commands.run(f"kill -USR1 {pid}", user=USER)

    async def _keep_alive(self, timeout_s: int) -> None:
        while True:
            await asyncio.sleep(timeout_s / 4)
            with suppress(Exception):  # There are more tries before the time is up.
                try:
                    await self._sandbox.set_timeout(timeout_s)
                except e2b.NotFoundException:
                    # The stream of a sandbox that vanished may stay open and silent.
                    await self._handle.disconnect()
                    return
