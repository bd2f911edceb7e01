"""Frames to and from a guest. The guest is untrusted, so every size and every wait has a bound."""

import asyncio
import json
from typing import Any, NamedTuple

from outlast.guest import wire
from outlast.sandboxes.provider import Channel, SandboxLost

MAX_FRAME_BYTES = 12 * 2**20
SILENCE_S = 30.0
SEND_TIMEOUT_S = 120.0


class Frame(NamedTuple):
    type: str
    message: dict[str, Any]
    data: bytes
    size: int


def garbage(what: str) -> SandboxLost:
    return SandboxLost(f"The sandbox's guest broke the protocol: {what}.")


class Frames:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._buffer = bytearray()

    async def send(self, frame: bytes) -> None:
        try:
            async with asyncio.timeout(SEND_TIMEOUT_S):
                await self._channel.send(frame)
        except TimeoutError:
            raise SandboxLost("The sandbox stopped reading.") from None
        except OSError as error:
            raise SandboxLost(f"The connection to the sandbox broke: {error}") from error

    async def receive(self, deadline: float) -> Frame:
        """The next frame other than a keep-alive. `deadline` is in the event loop's time."""
        while True:
            head_size, data_size = wire.LENGTHS.unpack(await self._read(wire.LENGTHS.size, deadline))
            if head_size + data_size > MAX_FRAME_BYTES:
                raise garbage("a frame is too long")
            try:
                message = json.loads(await self._read(head_size, deadline))
            except (ValueError, RecursionError):
                raise garbage("a frame is not JSON") from None
            if not isinstance(message, dict) or not isinstance(message.get("type"), str):
                raise garbage("a frame has no type")
            data = await self._read(data_size, deadline)
            if message["type"] != "alive":
                return Frame(message["type"], message, data, head_size + data_size)
            await asyncio.sleep(0)  # A flood of keep-alive frames must not block the event loop.

    async def close(self) -> None:
        await self._channel.close()

    async def _read(self, size: int, deadline: float) -> bytes:
        while len(self._buffer) < size:
            left = deadline - asyncio.get_running_loop().time()
            if left <= 0:
                raise SandboxLost("The sandbox did not answer in time.")
            try:
                async with asyncio.timeout(min(left, SILENCE_S)):
                    data = await self._channel.receive()
            except TimeoutError:
                raise SandboxLost("The sandbox did not answer in time.") from None
            except OSError as error:
                raise SandboxLost(f"The connection to the sandbox broke: {error}") from error
            if not data:
                raise SandboxLost("The connection to the sandbox closed.")
            self._buffer += data
        taken = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        return taken
