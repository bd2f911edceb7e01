"""A whole deployment for one test: real Temporal, a store, a scripted model, workers and a client."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

from temporalio.client import Client as TemporalClient
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer

from outlast import Client
from outlast.agents.app import App
from outlast.core.settings import Settings
from outlast.service.plugin import WORKFLOWS
from outlast.service.worker import serving
from outlast.temporal.history import is_from_first_release
from outlast.testing import ScriptedModel
from tests.support.sandboxes import destroy_sandboxes, live_sandboxes
from tests.support.waiting import until, until_async

ROOT = Path(__file__).parents[2]


async def replay(histories, converter, workflows=WORKFLOWS):
    # The replayer waits for ever on a run with no workflow task yet, as right after a continue-as-new.
    histories = [history for history in histories if len(history.events) > 1]

    async def each():
        for history in histories:
            yield history

    if histories:
        # Without `debug_mode`, a pause of two seconds on a busy machine would be taken for a deadlock.
        replayer = Replayer(workflows=workflows, data_converter=converter, debug_mode=True)
        await replayer.replay_workflows(each())


async def replay_since(temporal, time, converter=pydantic_data_converter, but=()):
    """Every run on that server, whatever its queue, in Temporal's default workflow sandbox."""
    temporal.start()
    client = await TemporalClient.connect(temporal.address, data_converter=converter)
    names = {each.__name__ for each in WORKFLOWS}
    histories = [
        await client.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
        async for run in client.list_workflows(f"StartTime >= '{time.isoformat()}'")
        if run.workflow_type in names and run.id not in but
    ]
    await replay([each for each in histories if not is_from_first_release(each.events)], converter)


class WorkerProcess:
    """`python worker.py APP`, for tests that kill or freeze it."""

    def __init__(self, app, env, log, root=ROOT):
        self.log, self.home = log, Path(env["OUTLAST_HOME"])
        with log.open("wb") as output:
            command = [sys.executable, root / "worker.py", *([app] if app else [])]
            self.process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    def wait_until_serving(self):
        until(lambda: "Serving" in self.log.read_text() or not self.alive, timeout=90)
        assert "Serving" in self.log.read_text(), self.log.read_text()

    @property
    def alive(self):
        return self.process.poll() is None

    def kill(self):
        self.process.kill()
        self.process.wait()

    def terminate(self):
        self.process.terminate()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class Deployment:
    """Its settings live in the environment, so subprocesses share them."""

    def __init__(self, temporal, directory, monkeypatch):
        self.temporal, self.directory, self._monkeypatch = temporal, directory, monkeypatch
        self.home = Path(os.environ["OUTLAST_HOME"])
        self.model = None
        self.workers = []
        self.cleanup = AsyncExitStack()
        self._client = None
        self.setenv(**temporal.env)
        self.converter = pydantic_data_converter
        self.unreplayable = set()
        self.started = datetime.now(UTC)
        self.configure(task_queue=f"test-{uuid.uuid4().hex[:8]}", store=directory / "store")

    def setenv(self, **variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(name, str(value))
        self._client = None

    def configure(self, **settings):
        """`configure(release_after_s=0)` sets `OUTLAST_RELEASE_AFTER_S`, for workers started later."""
        self.setenv(**{f"OUTLAST_{name.upper()}": value for name, value in settings.items()})

    def script(self, script, **options):
        self.model = self.cleanup.enter_context(ScriptedModel(script, **options))
        self.setenv(**self.model.env)
        return self.model

    @property
    def client(self):
        self._client = self._client or Client()
        return self._client

    @asynccontextmanager
    async def serving(self, *agents):
        """A worker in this process, which is quick to start."""
        async with serving(App(agents) if agents else App(), Settings.load()):
            yield

    async def serve(self, *agents):
        """The same, until the test ends."""
        ready, stop = asyncio.Event(), asyncio.Event()

        async def run():
            async with self.serving(*agents):
                ready.set()
                await stop.wait()

        async def finish():
            stop.set()
            await worker

        worker = asyncio.create_task(run())
        await until_async(lambda: ready.is_set() or (worker.done() and worker.result()), timeout=90)
        self.cleanup.push_async_callback(finish)

    def write_app(self, source):
        path = self.directory / f"app_{uuid.uuid4().hex[:6]}.py"
        path.write_text(textwrap.dedent(source))
        return path

    async def spawn(self, app=None, *, home=None, **variables):
        """A worker process. It shares this home, and so its sandboxes, unless `home` names another."""
        env = {**os.environ, "OUTLAST_HOME": str(self.directory / home if home else self.home), **variables}
        worker = WorkerProcess(app, env, self.directory / f"worker-{len(self.workers)}.log")
        self.workers.append(worker)
        await asyncio.to_thread(worker.wait_until_serving)
        return worker

    async def until(self, task, condition, timeout=60):
        """The task's status, once it meets `condition`."""

        async def met():
            status = await self.client.status(task)
            assert condition(status) or not status.ended, f"The task ended first: {status!r}"
            return status if condition(status) else None

        return await until_async(met, timeout, every=0.05)

    async def approvals(self, task, count=1):
        return (await self.until(task, lambda status: len(status.approvals) == count)).approvals

    async def joined(self, task):
        """Until the activity of the task's command is under way. The command itself may start before that."""

        async def has_joined():
            pending = (await (await self.handle(task)).describe()).raw_description.pending_activities
            return any(
                a.activity_type.name == "run_tool" and a.HasField("last_started_time") for a in pending
            )

        await until_async(has_joined, 120, every=0.1)

    async def handle(self, workflow_id):
        return (await self.client.temporal()).get_workflow_handle(workflow_id)

    async def text(self, task, path, **options):
        return (await self.client.read_file(task, path, **options)).decode()

    async def results(self, task):
        """The tool results in the task's log."""
        log = await self.client.log(task)
        return [message for entry in log for message in entry.messages if message.role == "tool"]

    async def histories(self, task):
        """Of every run of the task and of its children."""
        temporal, histories, pending = await self.client.temporal(), [], [(task, None)]
        while pending:
            workflow_id, run_id = pending.pop()
            history = await temporal.get_workflow_handle(workflow_id, run_id=run_id).fetch_history()
            histories.append(history)
            if earlier := history.events[
                0
            ].workflow_execution_started_event_attributes.continued_execution_run_id:
                pending.append((workflow_id, earlier))
            started = (event.child_workflow_execution_started_event_attributes for event in history.events)
            pending += [(id, None) for child in started if (id := child.workflow_execution.workflow_id)]
        return histories

    async def replay(self, task):
        await replay(await self.histories(task), (await self.client.temporal()).data_converter)

    @property
    def homes(self):
        return {self.home, *(worker.home for worker in self.workers)}

    def sandboxes(self):
        return [name for home in self.homes for name in live_sandboxes(home)]

    async def destroy_sandboxes(self):
        for home in self.homes:
            await asyncio.to_thread(destroy_sandboxes, home)

    async def close(self):
        for worker in self.workers:
            worker.kill()
            print(f"--- {worker.log.name}\n{worker.log.read_text()[-5000:]}")
        try:
            await self.cleanup.aclose()
            await replay_since(self.temporal, self.started, self.converter, self.unreplayable)
        finally:
            await self.destroy_sandboxes()
