"""Outlast, the peers and the floor, behind one interface. Each works in a process of its own."""

import asyncio
import shutil
import sys
from pathlib import Path
from typing import Any, Self

from temporalio import client as temporalio

from benchmarks import peers
from benchmarks.model import Job
from benchmarks.processes import Process, until
from benchmarks.rig import NEAR, Distance, Rig
from outlast import Client
from outlast.core.settings import Settings
from tests.support.sandboxes import destroy_sandboxes
from tests.support.servers import HOST

WORKERS = Path(__file__).with_name("workers")


class Contender:
    name: str
    worker: Process

    def __init__(self, rig: Rig, distance: Distance) -> None:
        self.rig, self.distance = rig, distance
        self.directory = rig.new_directory()
        self.queue = self.directory.name

    @classmethod
    async def warmed_up(cls, rig: Rig, distance: Distance = NEAR, **variables: str) -> Self:
        """With a worker that has already done a task."""
        contender = cls(rig, distance)
        contender.worker = await contender.new_worker(**variables)
        await contender.run(Job(pairs=3))
        return contender

    async def new_worker(self, **variables: str) -> Process:
        raise NotImplementedError

    async def run(self, job: Job) -> str:
        """The model's final answer."""
        raise NotImplementedError

    async def kept_bytes(self, job: Job) -> int:
        """Of workflow history, or of the database that stands in its place."""
        raise NotImplementedError

    def lose_files(self) -> None:
        for workspace in (self.directory / "workspaces").iterdir():
            shutil.rmtree(workspace)

    async def _start(self, peer: str | None, script: str, **variables: str) -> Process:
        """In the peer's environment, or in ours."""
        python = peers.python_of(peer) if peer else sys.executable
        self.rig.versions |= peers.versions(peer) if peer else {}
        (self.directory / "workspaces").mkdir(exist_ok=True)
        place = {
            "STATE": str(self.directory),
            "TMPDIR": str(self.directory / "workspaces"),
            "QUEUE": self.queue,
        }
        return await self.rig.start([python, WORKERS / script], **peers.NO_TELEMETRY, **place, **variables)


class OnTemporal(Contender):
    _temporal: temporalio.Client | None = None

    async def temporal(self) -> temporalio.Client:
        self._temporal = self._temporal or await temporalio.Client.connect(self.rig.temporal.address)
        return self._temporal

    async def run(self, job: Job) -> str:
        client = await self.temporal()
        return str(await client.execute_workflow("Job", job.prompt, id=job.id, task_queue=self.queue))

    async def _address(self) -> str:
        """Of Temporal, for the worker."""
        return f"{HOST}:{await self.rig.away(self.rig.temporal.port, self.distance.database_ms)}"

    async def history(self, job: Job) -> list[Any]:
        return list((await (await self.temporal()).get_workflow_handle(job.id).fetch_history()).events)

    async def kept_bytes(self, job: Job) -> int:
        description = await (await self.temporal()).get_workflow_handle(job.id).describe()
        return description.raw_info.history_size_bytes


class Outlast(OnTemporal):
    name = "Outlast"
    app = "outlast_agents.py"
    hosts = ""
    """That its sandbox may reach."""

    def __init__(self, rig: Rig, distance: Distance) -> None:
        super().__init__(rig, distance)
        self.settings = Settings(home=self.directory, store=rig.new_store(), task_queue=self.queue)
        self.client = Client(self.settings)
        rig.cleanup.callback(self.lose_files)

    async def new_worker(self, **variables: str) -> Process:
        store_port = await self.rig.away(self.rig.minio.port, self.distance.store_ms)
        return await self.rig.start(
            [sys.executable, "worker.py", WORKERS / self.app],
            TEMPORAL_ADDRESS=await self._address(),
            AWS_ENDPOINT_URL=f"http://{HOST}:{store_port}",
            ALLOWED_HOSTS=self.hosts,
            OUTLAST_HOME=str(self.directory),
            OUTLAST_STORE=self.settings.store_url,
            OUTLAST_TASK_QUEUE=self.queue,
            **variables,
        )

    async def run(self, job: Job, **options: Any) -> str:
        status = await self.client.run(job.prompt, id=job.id, **options)
        if status.state != "completed":
            raise RuntimeError(f"The task did not complete: {status!r}")
        return str(status.result)

    def lose_files(self) -> None:
        destroy_sandboxes(self.directory)

    def stored_bytes(self, folder: str = "") -> int:
        return sum(stored.size for stored in self.client.store.list(folder))


class Floor(OnTemporal):
    name = "Two empty activities"

    async def new_worker(self, **variables: str) -> Process:
        return await self._start(None, "floor.py", TEMPORAL_ADDRESS=await self._address(), **variables)


class Plugin(OnTemporal):
    name = "Temporal's plugin"

    async def new_worker(self, **variables: str) -> Process:
        return await self._start("plugin", "plugin.py", TEMPORAL_ADDRESS=await self._address(), **variables)


class Library(Contender):
    """A loop in one process, which takes jobs from a directory; see workers/plain.py."""

    async def run(self, job: Job) -> str:
        draft, answer = self.directory / f"{job.id}.draft", self.directory / f"{job.id}.answer"
        draft.write_text(job.prompt)
        draft.rename(draft.with_suffix(".job"))
        await until(lambda: answer.exists() or self.worker.has_failed, timeout_s=600, every_s=0.005)
        if not answer.exists():
            raise RuntimeError(f"{self.name} failed:\n{self.worker.log.read_text()[-3000:]}")
        return answer.read_text()


class Bare(Library):
    name = "A bare loop"

    async def new_worker(self, **variables: str) -> Process:
        return await self._start(None, "bare_agent.py", **variables)


class OnPostgres(Library):
    package: str
    durability = "sync"

    async def new_worker(self, **variables: str) -> Process:
        postgres = self.rig.postgres
        self._database = postgres.new_database()
        url = postgres.url(self._database, await self.rig.away(postgres.port, self.distance.database_ms))
        script = f"{self.package}_agent.py"
        return await self._start(
            self.package, script, DATABASE_URL=url, DURABILITY=self.durability, **variables
        )

    async def kept_bytes(self, job: Job) -> int:
        tables = "select sum(pg_total_relation_size(relid)) from pg_stat_user_tables"
        return int(await asyncio.to_thread(self.rig.postgres.query, tables, self._database))


class Dbos(OnPostgres):
    name, package = "DBOS", "dbos"


class LangGraph(OnPostgres):
    name, package = "LangGraph", "langgraph"


class LangGraphInBackground(LangGraph):
    """Its default: the next step starts before the last one is saved."""

    name, durability = "LangGraph, not waiting", "async"
