"""What a command needs to be running. With nothing configured, it is brought up for as long as that takes."""

import asyncio
import logging
import sysconfig
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from outlast.cli import terminal
from outlast.cli.apps import GENERAL, Apps, name_of, shown
from outlast.core.contracts import TASK_WORKFLOW
from outlast.core.errors import Outage, OutlastError

if TYPE_CHECKING:
    from outlast.agents.app import App
    from outlast.client import Client
    from outlast.temporal.embedded import Server

LOOK_FOR_WORKER_EVERY_S = 1


def new_client() -> "Client":
    """Enough for what is read from the store alone."""
    from outlast.client import Client

    return Client()


@contextmanager
def connected() -> Iterator["Services"]:
    from outlast.temporal import embedded, rpc

    client = new_client()
    if rpc.is_configured():
        yield Services(client, None)
        return
    try:
        client.settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        message = f"Cannot make {client.settings.home}: {error.strerror}; set OUTLAST_HOME to a directory"
        raise OutlastError("bad_setting", message) from None
    with embedded.shared(client.settings.home) as server:
        yield Services(client, server)


@contextmanager
def listing() -> Iterator["Client"]:
    """Enough to list tasks and approvals. A stopped embedded server is not started for that."""
    from outlast.client.listing import TaskIndex, sources
    from outlast.temporal import rpc, visibility

    client = new_client()
    settings = client.settings
    saved = None
    if not rpc.is_configured():
        saved = visibility.saved_executions(settings.home, TASK_WORKFLOW, rpc.data_converter(settings))
    if saved is None:
        with connected() as stack:
            yield stack.client
    else:
        client.index = TaskIndex(sources.StoppedServer(saved), client.store, settings.task_queue)
        yield client


def load_app(app: str) -> "App":
    from outlast.agents.app import App

    if app and not app.endswith(".py") and ("/" in app or app.startswith(".")):
        raise OutlastError("bad_app", f"{app} is neither a .py file nor a module's name")
    try:
        with terminal.results_apart():
            return App.load(app or None)
    except OutlastError:
        raise
    except (Exception, SystemExit) as error:
        not_theirs = ("<", f"{Path(__file__).parents[1]}/", f"{sysconfig.get_path('stdlib')}/importlib/")
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(not_theirs)]
        where = f" at {theirs[0].filename}:{theirs[0].lineno}" if theirs else ""
        raise OutlastError("bad_app", f"{app} raised {type(error).__name__}{where}: {error}") from None


class Services:
    def __init__(self, client: "Client", server: "Server | None") -> None:
        self.client = client
        self.server = server
        """The embedded server, unless another is configured."""
        self.apps = Apps(client.settings)

    async def has_worker(self) -> bool:
        return self.apps.has_worker() if self.server else await self.client.has_worker()

    async def on_queue_of(self, task: str) -> "Services":
        """This stack, unless the task is under way on another task queue."""
        from outlast.client import Client
        from outlast.temporal import rpc

        found, settings = await rpc.describe(await self.client.temporal(), task), self.client.settings
        if not (found and rpc.is_open(found)) or found.task_queue == settings.task_queue:
            return self
        return Services(Client(settings.model_copy(update={"task_queue": found.task_queue})), self.server)

    def way_back(self, task: str, app: str | None = None) -> str:
        """The command that follows the task, and serves it if nothing else does."""
        app = app or self.apps.of(task)
        return terminal.command("watch", task, options=("--app", app) if app else ())

    async def warn_if_no_worker(self, task: str) -> bool:
        theirs = await self.on_queue_of(task)
        if await theirs.has_worker():
            return False
        mend, queue = "start one with `outlast worker`", theirs.client.settings.task_queue
        if theirs is not self:
            mend = "start its app's worker, with OUTLAST_TASK_QUEUE set to that"
        elif self.server:
            mend = f"`{self.way_back(task)}` runs it, and so does `outlast dev`"
        terminal.warn(f"No worker serves the task queue {queue!r}, so the task waits: {mend}")
        return True

    def remember_app(self, task: str) -> None:
        """For a task that a running worker takes, so that it can be gone on with after that one has left."""
        if self.server and self.apps.of(task) is None and (served := self.apps.served()):
            self.apps.remember(task, served[0])

    @asynccontextmanager
    async def serving(self, app: str, loaded: "App | None" = None) -> AsyncIterator[None]:
        from outlast.service.worker import serving

        with self.apps.serving(app):
            async with serving(loaded or load_app(app), self.client.settings):
                yield

    async def check_app_fits(self, app: str, loaded: "App") -> None:
        """Refuse to serve it where it would be given another app's tasks."""
        if self.server and self.apps.has_worker():
            self._join(app)
        elif self.server:
            await self._spare_other_apps(app, loaded, None)

    @asynccontextmanager
    async def working(
        self,
        source: str | None,
        task: str | None = None,
        agent: str | None = None,
        loaded: "App | None" = None,
    ) -> AsyncIterator[None]:
        """See to it that there is a worker. On a configured server that is done only for a named app."""
        app = name_of(source) if source else self.apps.of(task) if task and self.server else None
        async with AsyncExitStack() as stack:
            stack.enter_context(warnings_only())
            stack.enter_context(terminal.results_apart())
            if task and (theirs := await self.on_queue_of(task)) is not self:
                if source:
                    queue = theirs.client.settings.task_queue
                    message = f"Task {task} is on the task queue {queue!r}; set OUTLAST_TASK_QUEUE to that"
                    raise OutlastError("other_queue", message)
            elif self.server and self.apps.has_worker():
                standby = asyncio.create_task(self._stand_by(self._join(app), loaded))
                stack.push_async_callback(_cancel, standby)
            elif self.server or source:
                app = app or GENERAL
                loaded = loaded or load_app(app)
                await self._check_agent(app, loaded, agent, task)
                if self.server:
                    await self._spare_other_apps(app, loaded, task)
                await stack.enter_async_context(self.serving(app, loaded))
                if task:
                    self.apps.remember(task, app)
            yield

    async def tasks_with_work(self) -> list[str]:
        """The unfinished tasks that a worker would go on with."""
        waiting = [*await self.client.list(state="waiting"), *await self.client.list(state="paused")]
        running = [task.id for task in await self.client.list(state="running")]
        return running + [task.id for task in waiting if await self._has_unread_signal(task.id)]

    async def _has_unread_signal(self, task: str) -> bool:
        history = await (await self.client.temporal()).get_workflow_handle(task).fetch_history()
        for event in reversed(history.events):
            if event.HasField("workflow_task_completed_event_attributes"):
                break
            if event.HasField("workflow_execution_signaled_event_attributes"):
                return True
        return False

    async def _agent_of(self, task: str) -> str | None:
        from outlast.storage.checkpoints.task_store import TaskStore

        task_store = TaskStore(self.client.store, task)
        if latest := await asyncio.to_thread(task_store.latest):
            return latest.state.agent
        request = await asyncio.to_thread(task_store.request)
        return request.agent if request else None

    async def _check_agent(self, app: str, loaded: "App", agent: str | None, task: str | None) -> None:
        """Before the worker starts, since it would fail the task."""
        name = agent or (await self._agent_of(task) if task else None)
        if app == GENERAL and name and name not in loaded.agents:
            raise OutlastError("unknown_agent", f"The agent {name!r} needs its app: name that with --app")
        loaded.agent(name)

    async def _spare_other_apps(self, app: str, loaded: "App", task: str | None) -> None:
        """A worker takes every task of its queue, and would give another app's task the wrong agents."""
        busy = await self.tasks_with_work()
        for other in () if task in busy else busy:
            theirs, agent = self.apps.of(other), await self._agent_of(other)
            if theirs not in (None, app) or agent not in (None, *loaded.agents):
                needs = f"the app of agent {agent!r}" if theirs is None else shown(theirs)
                way_back = self.way_back(other, "APP" if theirs is None else None)
                raise OutlastError(
                    "other_app",
                    f"Task {other} is unfinished and needs {needs}: "
                    f"`{way_back}` finishes it, `{terminal.command('cancel', other)}` ends it",
                )
        if others := [other for other in busy if other != task]:
            terminal.note(f"Unfinished, and going on meanwhile: {', '.join(others)}", "dim")

    def _join(self, app: str | None) -> str | None:
        """The app of the worker that is running, if it is known."""
        served = self.apps.served()
        if app is not None and served and app not in served:
            raise OutlastError(
                "other_app",
                f"The running worker serves {shown(served[0])}, not {shown(app)}: "
                "stop it, or set another OUTLAST_TASK_QUEUE",
            )
        return served[0] if app is None and served else app

    async def _stand_by(self, app: str | None, loaded: "App | None") -> None:
        """Take over when the worker goes, as that of another `outlast run` does once its own task ends."""
        if app is None:
            return
        while self.apps.has_worker():
            await asyncio.sleep(LOOK_FOR_WORKER_EVERY_S)
        try:
            async with self.serving(app, loaded):
                await asyncio.Future()
        except (OutlastError, Outage) as error:
            terminal.warn(f"The worker has gone, and this command cannot take its place: {error}")


async def _cancel(task: "asyncio.Task[None]") -> None:
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


class _AsWarning(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Temporal logs each failed try with a traceback. The status tells of those in a line.
        if record.name.startswith("outlast"):
            terminal.warn(record.getMessage())


@contextmanager
def warnings_only() -> Iterator[None]:
    handler = _AsWarning(logging.WARNING)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
