"""The Temporal plugin that adds Outlast to a worker. Outlast's own workers are made with it too."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from typing import Any

from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import DataConverter, DefaultPayloadConverter
from temporalio.plugin import SimplePlugin
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from outlast.agents.agent import Agent
from outlast.agents.app import App
from outlast.agents.pull_requests import PullRequests
from outlast.agents.reloading import ReloadingApp
from outlast.client import Client
from outlast.core.errors import Error
from outlast.core.queues import holder_queue, project_of_queue, shared_queue
from outlast.core.settings import Settings
from outlast.engine.telemetry.observer import Observer
from outlast.engine.telemetry.propagation import PassOnTraceContext
from outlast.service.host import WorkerHost
from outlast.service.upgrade import upgrading
from outlast.storage.stores import identify, open_store
from outlast.storage.stores.base import Store
from outlast.temporal import converter, workers
from outlast.workflows.handoff import AgentHandoff
from outlast.workflows.task import AgentTask
from outlast.workflows.webhook import AgentWebhook
from outlast.workflows.worker_info import WorkerInfoWorkflow

logger = logging.getLogger("outlast.worker")

WORKFLOWS = [AgentTask, AgentHandoff, AgentWebhook]

CAPACITY: dict[str, Any] = {
    "max_concurrent_activities": 1000,
    # Use few pollers, since each open poll of a frozen or disconnected worker can take a step's attempt and
    # lose it.
    "activity_task_poller_behavior": PollerBehaviorSimpleMaximum(2),
}
"""For the workers that run nothing but Outlast's steps."""
STICKY_TIMEOUT = timedelta(seconds=2)
SHUTDOWN_GRACE = timedelta(seconds=25)
"""How long a shutdown waits for function calls that must not be repeated.

All other work is handed over at once.
"""
LISTED_WITHIN_S = 5


class OutlastPlugin(SimplePlugin):
    """Give it to `Client.connect`, and the client's workers serve these agents beside your own workflows."""

    def __init__(
        self,
        *agents: Agent | PullRequests,
        task_queue: str | None = None,
        store: str | Store | None = None,
        settings: Settings | None = None,
        app: App | ReloadingApp | None = None,
    ) -> None:
        """Blocks for one request to the store.

        Args:
            task_queue: Leave alone the workers of every other task queue.
            store: By default, `OUTLAST_STORE`.
            app: In place of `agents`.
        """
        super().__init__(
            "outlast",
            data_converter=_for_pydantic,
            workflows=[*WORKFLOWS, WorkerInfoWorkflow],
            workflow_runner=_passing_outlast_through,
        )
        self._app, self._task_queue = app or App(agents), task_queue
        self._settings = settings or Settings.load()
        self._store = (
            open_store(store or self._settings.store_url) if isinstance(store, str | None) else store
        )
        self._store_id = identify(self._store)
        self.observer = Observer(lambda: _current(self._app).secret_values())
        self.also_serves_shared_queue = False
        """Whether a worker on a project's queue polls the shared queue too."""
        self.is_serving = asyncio.Event()
        self.side_workers: list[Worker] = []
        self._hosts: dict[str, WorkerHost] = {}

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        queue, client = config["task_queue"], config["client"]
        if self._task_queue not in (None, queue):
            return config
        converter.require_pydantic(client.data_converter)
        update = {"task_queue": shared_queue(queue), "project": project_of_queue(queue)}
        settings, process = (
            self._settings.model_copy(update=update),
            config.get("identity") or client.identity,
        )
        host = WorkerHost(client, self._app, settings, self._store, self._store_id, self.observer, process)
        self._hosts[str(host.identity)] = host
        return _with_activities(super().configure_worker(config), host)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        config = worker.config(active_config=True)
        if not (host := self._hosts.pop(config.get("identity") or "", None)):
            await next(worker)
            return
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.observer.close)
            try:
                await stack.enter_async_context(host.ready())
                shared = host.settings.task_queue  # The first release had no projects.
                if shared == worker.task_queue or self.also_serves_shared_queue:
                    await stack.enter_async_context(upgrading(host.client, self._store, shared))
                beside = self._workers_beside(config, host)
                queues = [worker.task_queue, *(each.task_queue for each in beside[1:])]
                beside += await self._bot_workers(config, host)
            except BaseException:
                await _end_unstarted(worker, next)
                raise
            self.side_workers += beside
            stack.callback(asyncio.create_task(self._accompany(host, queues)).cancel)
            await _run_together([worker, *beside], [next(worker), *(each.run() for each in beside)])

    def _workers_beside(self, config: WorkerConfig, host: WorkerHost) -> list[Worker]:
        """The extra workers. The first polls this worker's own queue, for the steps of the tasks it holds."""
        client, shared = converter.without_plugins(host.client), host.settings.task_queue
        inherited: dict[str, Any] = {name: value for name, value in config.items() if name in _INHERITED}
        own = Worker(
            client,
            task_queue=holder_queue(shared, host.identity.worker),
            activities=host.activities,
            workflows=[WorkerInfoWorkflow],
            max_cached_workflows=0,
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            **CAPACITY,
            **inherited,
        )
        if not (self.also_serves_shared_queue and host.settings.project):
            return [own]
        return [
            own,
            Worker(
                client,
                task_queue=shared,
                activities=host.activities,
                workflows=[*WORKFLOWS, WorkerInfoWorkflow],
                **CAPACITY,
                **inherited,
            ),
        ]

    async def _bot_workers(self, config: WorkerConfig, host: WorkerHost) -> list[Worker]:
        if not (bots := host.runtime.app.bots):
            return []
        # Imported here, so that only an app with a bot pays for the import.
        from outlast.bot.worker import workers_for

        client = Client(host.settings, temporal=converter.without_plugins(host.client), store=self._store)
        inherited: dict[str, Any] = {name: value for name, value in config.items() if name in _INHERITED}
        return await workers_for(bots, client, inherited)

    async def _accompany(self, host: WorkerHost, queues: list[str]) -> None:
        logger.info("Serving %s on task queue %s", ", ".join(host.runtime.app.agents), " and ".join(queues))
        # Wait until Temporal lists this worker, so that a client which asks right afterwards finds it.
        with suppress(TimeoutError, Error):
            async with asyncio.timeout(LISTED_WITHIN_S):
                for queue in queues:
                    while host.identity not in await workers.pollers(host.client, queue, host.settings.home):
                        await asyncio.sleep(0.01)
        self.is_serving.set()
        await host.work_beside_steps()


_INHERITED = (
    "identity",
    "build_id",
    "interceptors",
    "workflow_runner",
    "max_heartbeat_throttle_interval",
    "sticky_queue_schedule_to_start_timeout",
    "graceful_shutdown_timeout",
)


def _current(app: App | ReloadingApp) -> App:
    return app if isinstance(app, App) else app.app


def _with_activities(config: WorkerConfig, host: WorkerHost) -> WorkerConfig:
    """Add Outlast's activities. The user's timeouts are changed only where a step depends on them."""
    throttle = timedelta(seconds=host.options.heartbeat_timeout_s / 6)
    config["identity"] = str(host.identity)
    config["activities"] = [*config["activities"], *host.activities]
    config["interceptors"] = [*config["interceptors"], host.interceptor, PassOnTraceContext()]
    config["max_heartbeat_throttle_interval"] = min(config["max_heartbeat_throttle_interval"], throttle)
    config["graceful_shutdown_timeout"] = max(config["graceful_shutdown_timeout"], SHUTDOWN_GRACE)
    sticky = config["sticky_queue_schedule_to_start_timeout"]
    config["sticky_queue_schedule_to_start_timeout"] = min(sticky, STICKY_TIMEOUT)
    return config


async def _end_unstarted(worker: Worker, run: Callable[[Worker], Awaitable[None]]) -> None:
    """Starts the worker and cancels it before it polls.

    `Worker.shutdown`, which `async with` calls, would wait for ever on a worker that was never run.
    """
    running = asyncio.ensure_future(run(worker))
    while not (worker.is_running or running.done()):
        await asyncio.sleep(0)
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)


async def _run_together(workers: list[Worker], runs: list[Awaitable[None]]) -> None:
    """Run the workers. When one ends, by a shutdown or a fatal error, the others are shut down."""
    tasks = [asyncio.ensure_future(run) for run in runs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await asyncio.gather(*(worker.shutdown() for worker in workers))
        await asyncio.gather(*tasks)


def _for_pydantic(theirs: DataConverter | None) -> DataConverter:
    """Add pydantic support to a data converter, unless it has a payload converter of the user's own."""
    theirs = theirs or DataConverter.default
    is_temporals = theirs.payload_converter_class in (DefaultPayloadConverter, PydanticPayloadConverter)
    return converter.with_pydantic(theirs) if is_temporals else theirs


def _passing_outlast_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    """Our workflow modules hold no state, so importing them again for each task would only cost time."""
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    return dataclasses.replace(runner, restrictions=runner.restrictions.with_passthrough_modules("outlast"))
