"""What every contender shares: Temporal, MinIO, PostgreSQL and the scripted model, all on loopback."""

import os
import shutil
import sys
import tempfile
import uuid
from contextlib import AsyncExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from benchmarks.delay import delayed
from benchmarks.model import Arrivals
from benchmarks.postgres import Postgres
from benchmarks.processes import Process
from benchmarks.results import Size
from tests.support.servers import HOST, Minio, Temporal, free_port

T = TypeVar("T")


class Distance(NamedTuple):
    """What is added to a round trip."""

    database_ms: int
    """To Temporal or PostgreSQL."""
    store_ms: int


NEAR, FAR = Distance(0, 0), Distance(20, 50)


class Rig:
    """Each row gets a new one, so that none inherits another's load."""

    def __init__(self, size: Size) -> None:
        self.size = size
        self.versions: dict[str, str] = {}
        """Of the peers that have taken part."""
        self.cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with self.cleanup as cleanup:
            self.directory = Path(tempfile.mkdtemp(prefix="outlast-bench-"))
            cleanup.callback(shutil.rmtree, self.directory, ignore_errors=True)
            self.temporal = cleanup.enter_context(Temporal(self.directory / "temporal"))
            self.minio = cleanup.enter_context(Minio(self.directory / "minio"))
            port, notes = free_port(), self.directory / "arrivals"
            os.environ.update(self.temporal.env | self.minio.env)
            os.environ.update(OPENAI_BASE_URL=f"http://{HOST}:{port}/v1", OPENAI_API_KEY="sk-scripted-model")
            await self.start([sys.executable, "-m", "benchmarks.model", str(port), notes])
            self.arrivals = Arrivals(notes)
            self.cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.cleanup.aclose()

    def scale(self, usual: T, *, quick: T, long: T | None = None) -> T:
        return {"quick": quick, "usual": usual, "long": long or usual}[self.size]

    @cached_property
    def postgres(self) -> Postgres:
        self.versions["PostgreSQL"] = Postgres.version
        return self.cleanup.enter_context(Postgres(self.directory / "postgres"))

    async def away(self, port: int, round_trip_ms: int) -> int:
        """The port at which a server seems that far away."""
        if not round_trip_ms:
            return port
        return await self.cleanup.enter_async_context(delayed(port, round_trip_ms / 1000))

    def new_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory))

    def new_store(self) -> str:
        return f"s3://{self.minio.new_bucket()}/store"

    async def start(self, command: list[str | Path], ready: str = "Serving", **variables: str) -> Process:
        process = Process(command, os.environ | variables, self.directory / f"{uuid.uuid4().hex}.log")
        self.cleanup.callback(process.kill)
        await process.start(ready)
        return process
