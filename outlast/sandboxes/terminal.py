"""The worker's side of a command that a person runs in a sandbox."""

import math
from collections.abc import Callable
from os import terminal_size

from outlast.guest import wire
from outlast.sandboxes.frames import Frames, garbage


class Terminal:
    def __init__(self, frames: Frames) -> None:
        self._frames = frames

    async def start(self, command: list[str], term: str | None, size: terminal_size) -> None:
        """Start the command, or a shell if it is empty. It gets a terminal of type `term`, or else pipes."""
        await self._frames.send(
            wire.frame({"type": "attach", "command": command, "term": term, "size": size})
        )

    async def write(self, data: bytes) -> None:
        await self._frames.send(wire.frame({"type": "input"}, data))

    async def end_input(self) -> None:
        await self._frames.send(wire.frame({"type": "end"}))

    async def resize(self, size: terminal_size) -> None:
        await self._frames.send(wire.frame({"type": "resize", "size": size}))

    async def wait(self, stdout: Callable[[bytes], None], stderr: Callable[[bytes], None]) -> int:
        """Pass the command's output on until it ends, and return its exit code."""
        sinks = {"stdout": stdout, "stderr": stderr}
        while (frame := await self._frames.receive(math.inf)).type in sinks:
            sinks[frame.type](frame.data)
        code = frame.message.get("exit_code")
        if not isinstance(code, int) or not 0 <= code <= 255:
            raise garbage(f"the command did not run ({str(frame.message.get('message'))[:200]})")
        return code
