"""The Temporal server and the worker that a command needs.

With nothing configured, a command starts both and stops them when it ends. All apps then share one embedded
server, so each app is a *project* with a task queue of its own.
"""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from outlast.cli import terminal
from outlast.cli.apps import project_of, reloading
from outlast.core.error_kinds import BAD_INPUT, UNKNOWN_AGENT
from outlast.core.errors import Error, OutlastError
from outlast.core.projects import GENERAL, Project, is_general
from outlast.core.queues import project_queue, shared_queue

if TYPE_CHECKING:
    from outlast.agents.reloading import ReloadingApp
    from outlast.client import Client
    from outlast.temporal.embedded import EmbeddedServer
    from outlast.temporal.identity import Identity

LOOK_FOR_WORKER_EVERY_S = 1


def new_client() -> "Client":
    """A client that starts no server, for commands that only read the store."""
    from outlast.client import Client

    return Client()


@contextmanager
def connected(*, may_serve: bool = False) -> Iterator["Services"]:
    """Uses the configured Temporal server, or else the embedded one.

    With `may_serve`, what a worker needs is loaded while the embedded server starts, since both are slow.
    """
    from outlast.core.settings import Settings
    from outlast.temporal import embedded, rpc

    if rpc.is_configured():
        yield Services(new_client(), None)
        return
    home = Settings.load().home
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        message = f"Cannot make {home}: {error.strerror}; set OUTLAST_HOME to a directory"
        raise OutlastError("bad_setting", message) from None
    with embedded.shared(home, _load_worker if may_serve else new_client, _note_open_tasks) as server:
        yield Services(new_client(), server)


def _note_open_tasks() -> bytes:
    from outlast.client.listing.stopped import note_open_tasks
    from outlast.core.settings import Settings

    return note_open_tasks(Settings.load())


def _load_worker() -> None:
    gc.disable()  # Imports make many objects and no garbage, so each collection would only cost time.
    try:
        from outlast.service.worker import preload

        preload()
        gc.freeze()
    finally:
        gc.enable()


@contextmanager
def listing() -> Iterator["Client"]:
    """A client for listing tasks and approvals. It starts the embedded server only if it must."""
    from outlast.client.listing.stopped import index_without_server
    from outlast.temporal import embedded, rpc

    client = new_client()
    has_server = rpc.is_configured() or embedded.running(client.settings.home)
    if not has_server and (index := index_without_server(client.settings, client.store)):
        client.index = index
        yield client
    else:
        with connected() as services:
            yield services.client


class Services:
    def __init__(self, client: "Client", server: "EmbeddedServer | None") -> None:
        self.client = client
        self.server = server
        """The embedded server, or None if another is configured. Projects exist only on the embedded one."""
        self.runs_worker = False
        """Whether `working` has started a worker inside this command."""

    async def open_queue(self, task: str) -> str | None:
        """The task queue of the task's workflow, or None if that workflow is not open."""
        from outlast.temporal import rpc

        found = await rpc.describe(await self.client.temporal(), task)
        return found.task_queue if found and rpc.is_open(found) else None

    async def has_worker(self, task: str | None = None) -> bool:
        """Whether a worker would take that task or, without one, a task that this command starts."""
        if task is None:
            return await self.client.has_worker()
        project = await self._project_of(task)
        name = project.name if project else None
        queue = await self.open_queue(task) or project_queue(self.client.settings.task_queue, name)
        # The shared queue is polled by the workers of every project, and only its own can run this task.
        return any(
            not (name and worker and worker.project) or worker.project == name
            for worker in await self._pollers(queue)
        )

    def watch_command(self, task: str) -> str:
        """The command line that follows the task, and serves it if no worker does."""
        project = project_of(self.client, task) if self.server else None
        app = project.source if project and project.source and not is_general(project.source) else None
        return terminal.command("watch", task, options=("--app", app) if app else ())

    async def warn_if_no_worker(self, task: str) -> bool:
        """Returns whether it warned."""
        if await self.has_worker(task):
            return False
        our_queue = self.client.settings.task_queue
        queue = shared_queue(await self.open_queue(task) or our_queue)
        project = await self._project_of(task)
        needed, fix = f"the task queue {queue!r}", "start one with `outlast worker`"
        if queue != our_queue:
            fix = "start its app's worker, with OUTLAST_TASK_QUEUE set to that"
        elif project and project.source is None:
            needed, fix = str(project), f"run that again, or `{self.watch_command(task)} --app APP`"
        elif self.server:
            needed = str(project) if project else needed
            fix = f"`{self.watch_command(task)}` runs it, and so does `outlast dev`"
        terminal.warn(f"No worker serves {needed}, so the task waits: {fix}")
        return True

    async def choose_project(self, source: str | None, agent: str | None) -> None:
        """Chooses the project for a task that this command starts and leaves to another worker."""
        if source and not self.server:
            raise OutlastError(
                BAD_INPUT, "With TEMPORAL_ADDRESS set, OUTLAST_TASK_QUEUE chooses the app, not --app"
            )
        project = Project.of_app(source) if source else await self.project_with_worker(agent)
        if source and project and not project.can_be_loaded:
            raise OutlastError("bad_app", f"There is no file {source}")
        if project:
            self._use_project(project)
        await self.check_agent(agent)

    async def check_agent(self, agent: str | None) -> None:
        """Refuses an agent that no live worker has, since its task would only wait."""
        names = [each.name for each in await self.client.agents()] if agent else []
        if names and agent not in names:
            message = f"No agent is named {agent!r}; the workers have: {', '.join(names)}"
            raise OutlastError(UNKNOWN_AGENT, message)

    @asynccontextmanager
    async def main_worker(self, project: Project, app: "ReloadingApp") -> AsyncIterator[None]:
        """Runs the worker of `outlast dev` or `outlast worker`, on the project's queue and the shared one.

        On the embedded server, the worker loads its app again after each edit.
        """
        from outlast.service.worker import serving

        self._use_project(project, update_directory=True)
        async with serving(app if self.server else app.app, self.client.settings):
            yield

    @asynccontextmanager
    async def working(
        self,
        source: str | None,
        task: str | None = None,
        agent: str | None = None,
        loaded: "ReloadingApp | None" = None,
    ) -> AsyncIterator[None]:
        """Makes sure that the task has a worker while the block runs, and runs one if it has none.

        On a configured server, a command runs a worker only if `source` names an app.
        `loaded` is the app of `source`, if the caller has loaded it already.
        """
        queue = await self.open_queue(task) if task else None
        async with AsyncExitStack() as exits:
            exits.enter_context(warnings_only())
            exits.enter_context(terminal.results_apart())
            if queue and shared_queue(queue) != self.client.settings.task_queue:
                if source:
                    message = f"Task {task} is on the task queue {shared_queue(queue)!r}"
                    raise OutlastError("other_queue", f"{message}; set OUTLAST_TASK_QUEUE to that")
            elif self.server or source:
                open_task = task if queue else None
                project = await self._project_to_serve(source, task, agent, is_open=queue is not None)
                self._use_project(project)
                app = loaded if project.source == Project.of_app(source).source else None
                if self.server and await self.has_worker(open_task):
                    await self.check_agent(agent)
                    standby = asyncio.create_task(self._stand_by(project, app, task, agent, open_task))
                    exits.push_async_callback(_cancel, standby)
                elif project.source is not None:
                    await exits.enter_async_context(self._own_worker(project, app, task, agent))
            yield

    async def _stand_by(
        self,
        project: Project,
        app: "ReloadingApp | None",
        task: str | None,
        agent: str | None,
        open_task: str | None,
    ) -> None:
        """Runs a worker once the present one has stopped, as that of another `outlast run` soon may."""
        try:
            while await self.has_worker(open_task):
                await asyncio.sleep(LOOK_FOR_WORKER_EVERY_S)
            # A task that began on the shared queue now belongs to the project of the worker that took it.
            current = (await self._project_of(open_task) if open_task else None) or project
            self._use_project(current)
            async with self._own_worker(current, app if current == project else None, task, agent):
                await asyncio.Future()
        except Error as error:
            terminal.warn(f"The worker has gone, and this command cannot take its place: {error}")

    @asynccontextmanager
    async def _own_worker(
        self, project: Project, app: "ReloadingApp | None", task: str | None, agent: str | None
    ) -> AsyncIterator[None]:
        """Runs a worker for the project inside this command."""
        from outlast.client import stored
        from outlast.service.worker import serving
        from outlast.storage.checkpoints.task_store import TaskStore

        if project.source is None:
            raise OutlastError("bad_app", f"Only {project} has its agents")
        app = app or reloading(project)
        # An edit must not change a batch halfway, so this worker looks for edits only after another command
        # has used the project. That command's task expects the code that is on disk.
        app.look_only_after(partial(project.saved_at, self.client.settings.home))
        if task and not agent:
            agent = await asyncio.to_thread(stored.agent_of, TaskStore(self.client.store, task))
        if is_general(project.source) and agent and agent not in app.app.agents:
            raise OutlastError(UNKNOWN_AGENT, f"The agent {agent!r} needs its app: name that with --app")
        app.app.agent(agent)  # Raises if the app has no such agent.
        settings = self.client.settings
        is_on_shared_queue = task is not None and await self.open_queue(task) == settings.task_queue
        async with serving(app, settings, shared=is_on_shared_queue):
            self.runs_worker = True
            yield

    def refresh_app(self) -> None:
        """Makes the project's worker load its app again before the next step, if that has changed."""
        settings = self.client.settings
        if settings.project and (project := Project.load(settings.home, settings.project)):
            project.save(settings.home)

    def _use_project(self, project: Project, *, update_directory: bool = False) -> None:
        """Makes the client start its tasks on the project's queue, and records the project in the home.

        A project keeps the directory that was first recorded for it, unless `update_directory` is set. So an
        `outlast run` from another directory does not move the project of a running `outlast dev`.
        """
        if not self.server:
            return
        self.client.settings = self.client.settings.model_copy(update={"project": project.name})
        home = self.client.settings.home
        recorded = Project.load(home, project.name)
        if recorded and recorded.source == project.source and not update_directory:
            project = recorded
        project.save(home)

    async def _project_of(self, task: str) -> Project | None:
        return await asyncio.to_thread(project_of, self.client, task) if self.server else None

    async def _project_to_serve(
        self, source: str | None, task: str | None, agent: str | None, is_open: bool
    ) -> Project:
        """The project that `source` names. Without one: the task's, a running worker's, or the general."""
        tasks_own = await self._project_of(task) if task else None
        if not source:
            return tasks_own or await self.project_with_worker(agent) or Project.of_app(GENERAL)
        named = Project.of_app(source)
        if not (task and tasks_own and is_open) or tasks_own.name == named.name:
            return named
        if tasks_own.can_be_loaded:
            raise OutlastError(
                "other_app",
                f"Task {task} is unfinished and belongs to {tasks_own}: "
                f"`{self.watch_command(task)}` finishes it, `{terminal.command('cancel', task)}` ends it",
            )
        # The task's app is no longer where it was, so `source` is taken for its new place.
        return named.model_copy(update={"name": tasks_own.name})

    async def project_with_worker(self, agent: str | None = None) -> Project | None:
        """The project of a running `outlast dev` or `outlast worker`, for a command that names no app.

        It is the one that runs nearest to this directory. If an agent is named, only workers that have that
        agent count, and they may run anywhere.
        """
        if not self.server:
            return None
        settings, here = self.client.settings, Path.cwd()
        names = {worker.project for worker in await self._pollers(settings.task_queue) if worker}
        if agent and names:
            workers = await self.client.workers(settings.task_queue)
            names = {
                worker.project for worker in workers if any(each.name == agent for each in worker.agents)
            }
        projects = [project for name in names if name and (project := Project.load(settings.home, name))]
        nearness = max((project.nearness(here) for project in projects), default=0)
        if not (nearness or agent):
            return None
        nearest = [project for project in projects if project.nearness(here) == nearness]
        if len(nearest) > 1:
            apps = " and ".join(sorted(map(str, nearest)))
            raise OutlastError("ambiguous_app", f"Workers are running for {apps}; choose one with --app")
        return nearest[0] if nearest else None

    async def _pollers(self, queue: str) -> "list[Identity | None]":
        from outlast.temporal.workers import pollers

        return await pollers(await self.client.temporal(), queue, self.client.settings.home)


async def _cancel(task: "asyncio.Task[None]") -> None:
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


class _AsWarning(logging.Handler):
    _last = ""

    def emit(self, record: logging.LogRecord) -> None:
        # Temporal's own records are left out: they repeat each of our failed attempts, with a traceback.
        if record.name.startswith("outlast") and record.getMessage() != self._last:
            self._last = record.getMessage()
            terminal.warn(self._last)


@contextmanager
def warnings_only() -> Iterator[None]:
    """Shows the warnings of a worker that runs inside a command, and none of its other log lines."""
    handler = _AsWarning(logging.WARNING)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
