"""A proxy that makes a server on loopback seem far away."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from tests.support.servers import HOST


@asynccontextmanager
async def delayed(port: int, round_trip_s: float) -> AsyncIterator[int]:
    """The port at which `port` answers `round_trip_s` later. Bandwidth is not limited."""
    connections: set[asyncio.StreamWriter] = set()

    async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        later, delay_s = asyncio.get_running_loop().call_later, round_trip_s / 2
        with suppress(ConnectionError):
            while data := await source.read(2**20):
                later(delay_s, sink.write, data)
        later(delay_s, sink.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(writer)
        answers, requests = await asyncio.open_connection(HOST, port)
        await asyncio.gather(copy(reader, requests), copy(answers, writer))

    server = await asyncio.start_server(connect, HOST, 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for connection in connections:
            connection.close()
        await asyncio.sleep(2 * round_trip_s)
