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
from benchmarks.rig import Rig
from outlast import Client
from outlast.core.settings import Settings
from tests.support.sandboxes import destroy_sandboxes

WORKERS = Path(__file__).with_name("workers")


class Contender:
    name: str
    worker: Process

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.directory = rig.new_directory()
        self.queue = self.directory.name

    @classmethod
    async def warmed_up(cls, rig: Rig, **variables: str) -> Self:
        """With a worker that has already done a task."""
        contender = cls(rig)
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

    async def _start(self, python: str | Path, script: str, **variables: str) -> Process:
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

    async def history(self, job: Job) -> list[Any]:
        return list((await (await self.temporal()).get_workflow_handle(job.id).fetch_history()).events)

    async def kept_bytes(self, job: Job) -> int:
        description = await (await self.temporal()).get_workflow_handle(job.id).describe()
        return description.raw_info.history_size_bytes


class Outlast(OnTemporal):
    name = "Outlast"

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self.settings = Settings(home=self.directory, store=rig.new_store(), task_queue=self.queue)
        self.client = Client(self.settings)
        rig.cleanup.callback(self.lose_files)

    async def new_worker(self, **variables: str) -> Process:
        return await self.rig.start(
            [sys.executable, "worker.py", WORKERS / "outlast_agents.py"],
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
        return await self._start(sys.executable, "floor.py", **variables)


class Plugin(OnTemporal):
    name = "Temporal's plugin"

    async def new_worker(self, **variables: str) -> Process:
        return await self._start(peers.python_of("plugin"), "plugin.py", **variables)


class Library(Contender):
    """A peer with no server. Its worker takes jobs from a directory; see workers/plain.py."""

    package: str

    async def new_worker(self, **variables: str) -> Process:
        return await self._start(peers.python_of(self.package), f"{self.package}_agent.py", **variables)

    async def run(self, job: Job) -> str:
        self._write(job)
        answer = self.directory / f"{job.id}.answer"
        await until(answer.exists, timeout_s=600, every_s=0.005)
        return answer.read_text()

    async def kept_bytes(self, job: Job) -> int:
        files = await asyncio.to_thread(list, self.directory.glob("*.sqlite"))
        return sum(file.stat().st_size for file in files)

    def _write(self, job: Job) -> None:
        draft = self.directory / f"{job.id}.draft"
        draft.write_text(job.prompt)
        draft.rename(draft.with_suffix(".job"))


class Dbos(Library):
    name, package = "DBOS", "dbos"


class LangGraph(Library):
    name, package = "LangGraph", "langgraph"
