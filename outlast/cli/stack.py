"""What a command needs to be running. With nothing configured, it is brought up for as long as that takes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from outlast.cli import terminal
from outlast.cli.apps import project_of, reloading
from outlast.core.contracts import TASK_WORKFLOW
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
    from outlast.temporal import converter, rpc, visibility

    client = new_client()
    settings = client.settings
    saved = None
    if not rpc.is_configured():
        saved = visibility.saved_executions(settings.home, TASK_WORKFLOW, converter.configured(settings))
    if saved is None:
        with connected() as stack:
            yield stack.client
    else:
        client.index = TaskIndex(sources.StoppedServer(saved), client.store, settings.task_queue)
        yield client


class Services:
    def __init__(self, client: "Client", server: "EmbeddedServer | None") -> None:
        self.client = client
        self.server = server
        """The embedded server, unless another is configured. Only there are apps kept apart as projects."""

    def enter(self, project: Project | None, *, for_good: bool = False) -> None:
        """From now on, this command starts and serves that project's tasks."""
        if self.server and project:
            settings = self.client.settings = self.client.settings.model_copy(
                update={"project": project.name}
            )
            known = Project.load(settings.home, project.name)
            # A passing command leaves the project the directory of its `outlast dev`.
            (known if known and known.source == project.source and not for_good else project).save(
                settings.home
            )

    async def open_queue(self, task: str) -> str | None:
        """The task queue on which the task is under way."""
        from outlast.temporal import rpc

        found = await rpc.describe(await self.client.temporal(), task)
        return found.task_queue if found and rpc.is_open(found) else None

    async def has_worker(self, task: str | None = None) -> bool:
        """For the task, or for a new one."""
        if task is None:
            return await self.client.has_worker()
        project = await asyncio.to_thread(project_of, self.client, task) if self.server else None
        name = project.name if project else None
        queue = await self.open_queue(task) or project_queue(self.client.settings.task_queue, name)
        return any(
            not (name and each and each.project) or each.project == name
            for each in await self._pollers(queue)
        )

    def way_back(self, task: str) -> str:
        """The command that follows the task, and serves it if nothing else does."""
        project = project_of(self.client, task) if self.server else None
        app = project.source if project and project.source and not is_general(project.source) else None
        return terminal.command("watch", task, options=("--app", app) if app else ())

    async def warn_if_no_worker(self, task: str) -> bool:
        if await self.has_worker(task):
            return False
        ours = self.client.settings.task_queue
        queue = shared_queue(await self.open_queue(task) or ours)
        project = await asyncio.to_thread(project_of, self.client, task) if self.server else None
        needed, fix = f"the task queue {queue!r}", "start one with `outlast worker`"
        if queue != ours:
            fix = "start its app's worker, with OUTLAST_TASK_QUEUE set to that"
        elif project and project.source is None:
            needed, fix = str(project), f"run that again, or `{self.way_back(task)} --app APP`"
        elif self.server:
            needed = str(project) if project else needed
            fix = f"`{self.way_back(task)}` runs it, and so does `outlast dev`"
        terminal.warn(f"No worker serves {needed}, so the task waits: {fix}")
        return True

    async def standing_project(self, agent: str | None = None) -> Project | None:
        """That of the `outlast dev` or `outlast worker` which a command that names no app would mean.

        It is the one that runs for this directory or, if an agent is named, any that has that agent.
        """
        if not self.server:
            return None
        settings, here = self.client.settings, Path.cwd()
        names = {each.project for each in await self._pollers(settings.task_queue) if each}
        if agent and names:
            workers = await self.client.workers(settings.task_queue)
            names = {
                worker.project for worker in workers if any(each.name == agent for each in worker.agents)
            }
        projects = [project for name in names if name and (project := Project.load(settings.home, name))]
        nearest = max((project.nearness(here) for project in projects), default=0)
        meant = [project for project in projects if project.nearness(here) == nearest and (nearest or agent)]
        if len(meant) > 1:
            apps = " and ".join(sorted(map(str, meant)))
            raise OutlastError("ambiguous_app", f"Workers are running for {apps}; choose one with --app")
        return meant[0] if meant else None

    async def address(self, source: str | None, agent: str | None) -> None:
        """Choose the project of a task that this command starts, and does not serve."""
        if source and not self.server:
            raise OutlastError(
                BAD_INPUT, "With TEMPORAL_ADDRESS set, OUTLAST_TASK_QUEUE chooses the app, not --app"
            )
        project = Project.of_app(source) if source else await self.standing_project(agent)
        if source and project and not project.can_be_loaded:
            raise OutlastError("bad_app", f"There is no file {source}")
        self.enter(project)
        await self.check_agent(agent)

    async def check_agent(self, agent: str | None) -> None:
        """Refuse an agent that no live worker has, since its task would only wait."""
        names = [each.name for each in await self.client.agents()] if agent else []
        if names and agent not in names:
            message = f"No agent is named {agent!r}; the workers have: {', '.join(names)}"
            raise OutlastError(UNKNOWN_AGENT, message)

    @asynccontextmanager
    async def standing(self, project: Project, app: "ReloadingApp") -> AsyncIterator[None]:
        """Serve the project's tasks and the shared queue's. On the embedded server, edits apply at once."""
        from outlast.service.worker import serving

        self.enter(project, for_good=True)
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
        """See to it that there is a worker. On a configured server that is done only for a named app."""
        ours, queue = self.client.settings.task_queue, await self.open_queue(task) if task else None
        async with AsyncExitStack() as stack:
            stack.enter_context(warnings_only())
            stack.enter_context(terminal.results_apart())
            if queue and shared_queue(queue) != ours:
                if source:
                    message = f"Task {task} is on the task queue {shared_queue(queue)!r}"
                    raise OutlastError("other_queue", f"{message}; set OUTLAST_TASK_QUEUE to that")
            elif self.server or source:
                project = await self._project_for(source, task, agent, is_open=queue is not None)
                self.enter(project)
                loaded = loaded if project.source == Project.of_app(source).source else None
                await stack.enter_async_context(self._served(project, loaded, task, agent, queue is not None))
            yield

    @asynccontextmanager
    async def _served(
        self, project: Project, app: "ReloadingApp | None", task: str | None, agent: str | None, is_open: bool
    ) -> AsyncIterator[None]:
        """By the worker that is running, or else by this command."""
        open_task = task if is_open else None

        async def stand_by() -> None:
            """Take over when the worker goes, as that of another `outlast run` does when its task ends."""
            try:
                while await self.has_worker(open_task):
                    await asyncio.sleep(LOOK_FOR_WORKER_EVERY_S)
                # A task on the shared queue has joined that worker's project since.
                now = (project_of(self.client, open_task) if open_task else None) or project
                self.enter(now)
                async with self._serving(now, app if now == project else None, task, agent):
                    await asyncio.Future()
            except Error as error:
                terminal.warn(f"The worker has gone, and this command cannot take its place: {error}")

        async with AsyncExitStack() as stack:
            if self.server and await self.has_worker(open_task):
                await self.check_agent(agent)
                stack.push_async_callback(_cancel, asyncio.create_task(stand_by()))
            elif project.source is not None:
                await stack.enter_async_context(self._serving(project, app, task, agent))
            yield

    async def _project_for(
        self, source: str | None, task: str | None, agent: str | None, is_open: bool
    ) -> Project:
        theirs = await asyncio.to_thread(project_of, self.client, task) if task and self.server else None
        if not source:
            return theirs or await self.standing_project(agent) or Project.of_app(GENERAL)
        given = Project.of_app(source)
        if not (theirs and is_open) or theirs.name == given.name:
            return given
        if theirs.can_be_loaded:
            assert task
            raise OutlastError(
                "other_app",
                f"Task {task} is unfinished and belongs to {theirs}: "
                f"`{self.way_back(task)}` finishes it, `{terminal.command('cancel', task)}` ends it",
            )
        return given.model_copy(update={"name": theirs.name})  # Its app has moved.

    @asynccontextmanager
    async def _serving(
        self, project: Project, app: "ReloadingApp | None", task: str | None, agent: str | None
    ) -> AsyncIterator[None]:
        from outlast.client import stored
        from outlast.service.worker import serving
        from outlast.storage.checkpoints.task_store import TaskStore

        if project.source is None:
            raise OutlastError("bad_app", f"Only {project} has its agents")
        app = app or reloading(project)
        # An edit must not change a batch halfway, but the next command expects the code on disk.
        app.look_only_after(partial(project.saved_at, self.client.settings.home))
        if task and not agent:
            agent = await asyncio.to_thread(stored.agent_of, TaskStore(self.client.store, task))
        if is_general(project.source) and agent and agent not in app.app.agents:
            raise OutlastError(UNKNOWN_AGENT, f"The agent {agent!r} needs its app: name that with --app")
        app.app.agent(agent)
        settings = self.client.settings
        is_on_shared_queue = task is not None and await self.open_queue(task) == settings.task_queue
        async with serving(app, settings, shared=is_on_shared_queue):
            yield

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
        # Temporal logs each failed try with a traceback, and we repeat its cause. The status counts them.
        if record.name.startswith("outlast") and record.getMessage() != self._last:
            self._last = record.getMessage()
            terminal.warn(self._last)


@contextmanager
def warnings_only() -> Iterator[None]:
    handler = _AsWarning(logging.WARNING)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
