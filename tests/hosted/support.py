from contextlib import asynccontextmanager

from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.provider import SandboxSpec


def spec(name="box", task="task-1", mounts=(), **config):
    return SandboxSpec(name, task, Sandbox(**config), mounts)


@asynccontextmanager
async def connected(provider, name="box"):
    channel = await provider.connect(name)
    try:
        yield channel
    finally:
        await channel.close()


async def read(channel, size=float("inf")):
    """`size` bytes, or all up to the end."""
    data = bytearray()
    while len(data) < size and (piece := await channel.receive()):
        data += piece
    return bytes(data)


async def shell(provider, relay, script):
    relay("sh", "-c", script)
    async with connected(provider) as channel:
        return (await read(channel)).decode()
