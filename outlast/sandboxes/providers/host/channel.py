"""A channel that closes once the sandbox has lost its workspace or a mount."""

from collections.abc import Callable
from pathlib import Path

from outlast.sandboxes.provider import Channel, SandboxLost
from outlast.sandboxes.providers.host import buckets
from outlast.sandboxes.providers.host.directory import in_thread


class GuardedChannel:
    """Checks the sandbox at each transfer. A guest would report a lost workspace or mount as empty."""

    def __init__(self, inner: Channel, is_whole: Callable[[], bool], writable_mounts: list[Path]) -> None:
        self._inner = inner
        self._is_whole = is_whole
        self._writable_mounts = writable_mounts

    async def send(self, data: bytes) -> None:
        if not self._is_whole():
            raise SandboxLost("the sandbox, its workspace or one of its mounts is gone")
        await self._inner.send(data)

    async def receive(self) -> bytes:
        data = await self._inner.receive()
        if self._writable_mounts:
            await in_thread(buckets.await_uploads, self._writable_mounts)
        return data if self._is_whole() else b""

    async def close(self) -> None:
        await self._inner.close()
