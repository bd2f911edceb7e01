"""All that Outlast adds to one Temporal worker: its state, activities and background work."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from cachetools import TTLCache
from temporalio import activity
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from outlast.activities import all_activities
from outlast.activities.interceptor import ActivityInterceptor
from outlast.agents.app import App
from outlast.agents.fingerprint import fingerprint
from outlast.agents.reloading import ReloadingApp
from outlast.core.error_kinds import WRONG_STORE
from outlast.core.errors import Error, OutlastError
from outlast.core.protocol import Options, StepInput
from outlast.core.settings import Settings
from outlast.core.workers import AgentInfo, WorkerInfo
from outlast.engine.housekeeping import check_ready, keep_house
from outlast.engine.runtime import Runtime
from outlast.engine.telemetry import logs
from outlast.engine.telemetry.observer import Observer
from outlast.service.interceptors import Around, OnlyFor
from outlast.service.reloader import Reloader
from outlast.service.takeover import AttemptLog, take_over
from outlast.service.upgrade import refuse_first_release
from outlast.storage.stores.base import Store
from outlast.temporal import rpc, workers
from outlast.temporal.identity import claim_identity, deployment_id

logger = logging.getLogger("outlast.worker")

STORE_THREADS = 64
OTHERS_KEPT_S = 30


class WorkerHost:
    def __init__(
        self,
        client: Client,
        app: App | ReloadingApp,
        settings: Settings,
        store: Store,
        store_id: str,
        observer: Observer,
        process: str,
    ) -> None:
        self.client, self.settings = client, settings
        self.options = Options(
            store=store_id[:8],
            release_after_s=settings.release_after_s,
            keep_processes_s=settings.keep_processes_s,
            heartbeat_timeout_s=settings.heartbeat_timeout_s,
            max_history_events=settings.max_history_events,
            webhooks=settings.webhook_url is not None,
        )
        deployment = deployment_id(store_id, client.namespace, settings.task_queue)
        address = client.service_client.config.target_host
        self.runtime = Runtime(settings, app if isinstance(app, App) else app.app, store, deployment, address)
        self.runtime.other_workers = self._other_workers
        self._others: TTLCache[None, asyncio.Future[list[WorkerInfo]]] = TTLCache(1, OTHERS_KEPT_S)
        if observer.metrics:
            self.runtime.on_commit = observer.metrics.step
        if observer.traces:
            self.runtime.tracer = observer.traces
        self._reloader = Reloader(self.runtime, app) if isinstance(app, ReloadingApp) else None

        self._held = AsyncExitStack()
        server = f"{address}/{client.namespace}"
        self.identity = self._held.enter_context(
            claim_identity(settings, server, self.options.store, process)
        )
        self._attempts = AttemptLog(settings.home / "workers" / f"{self.identity.worker}.attempts")
        self._held.callback(self._attempts.close)

        for_tasks = all_activities(self.runtime, self.identity.worker, self.options)
        self.activities = [*for_tasks, self.describe_worker]
        self.interceptor = OnlyFor(
            for_tasks,
            [Around(self._note_attempt), observer, ActivityInterceptor(self.runtime), Around(self._reload)],
        )

    @asynccontextmanager
    async def ready(self) -> AsyncIterator[None]:
        """Check that the worker can work, before it polls. When the block ends, free all that it holds."""
        async with self._held as held:
            held.push_async_callback(self.runtime.close)
            if self._reloader:
                held.push_async_callback(self._reloader.close)
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(STORE_THREADS, "outlast"))
            logs.hide(self.runtime.app.secret_values())
            with rpc.explained(self.client):  # This names a missing namespace or a refused key.
                request = DescribeNamespaceRequest(namespace=self.client.namespace)
                await self.client.workflow_service.describe_namespace(request)
            await self._refuse_another_store()
            await refuse_first_release(self.client, self.settings.task_queue, self.settings.home)
            await check_ready(self.runtime)
            self.options.search_attributes = await rpc.register_search_attributes(self.client)
            yield

    async def work_beside_steps(self) -> None:
        """Runs for as long as the worker polls."""
        await asyncio.gather(
            take_over(self.client, self._attempts.inherited),
            keep_house(self.client, self.runtime, self.options),
        )

    @activity.defn
    async def describe_worker(self) -> WorkerInfo:
        if self._reloader:
            with suppress(Error):
                await self._reloader.refresh()
        agents = self.runtime.app.agents.values()
        return WorkerInfo(
            id=self.identity.worker,
            process=self.identity.process,
            store=self.identity.store,
            store_url=self.runtime.store.url,
            project=self.identity.project,
            agents=[
                AgentInfo(
                    name=agent.name,
                    description=agent.description,
                    tools=list(agent.tool_names),
                    has_verify=bool(agent.verify),
                    fingerprint=fingerprint(self.runtime.app, agent.name, self.runtime.settings),
                )
                for agent in agents
            ],
        )

    async def _other_workers(self) -> list[WorkerInfo]:
        """The other workers on this queue. The answer is cached, since asking runs a workflow on each."""

        async def ask() -> list[WorkerInfo]:
            queue = self.settings.project_queue
            listed = await workers.pollers(self.client, queue, self.settings.home)
            return await workers.ask(self.client, queue, (each for each in listed if each != self.identity))

        asking = self._others.get(None)
        if asking is None or (asking.done() and asking.exception()):
            asking = self._others[None] = asyncio.ensure_future(ask())
        return await asyncio.shield(asking)

    async def _refuse_another_store(self) -> None:
        """Raise if a live worker on this queue has another store. Temporal lists dead ones too, so ask."""
        queue, ours = self.settings.project_queue, self.identity
        listed = await workers.pollers(self.client, queue, self.settings.home)
        suspects = [
            each for each in listed if each and each.store != ours.store and each.worker != ours.worker
        ]
        for theirs in await workers.ask(self.client, queue, suspects):
            if theirs.store != ours.store:
                raise OutlastError(
                    WRONG_STORE,
                    f"Worker {theirs.process} serves the task queue {queue!r} with another store "
                    f"({theirs.store_url}, id {theirs.store}) than this one ({self.runtime.store.url}, id "
                    f"{ours.store}); give both one OUTLAST_STORE, or this one another OUTLAST_TASK_QUEUE",
                )

    async def _note_attempt(self, argument: object, run: Callable[[], Awaitable[Any]]) -> Any:
        with self._attempts.noting(activity.info(), is_step=isinstance(argument, StepInput)):
            return await run()

    async def _reload(self, argument: object, run: Callable[[], Awaitable[Any]]) -> Any:
        # A step that ends a task skips the reload, so that a task can be cancelled while its app is broken.
        is_ending = isinstance(argument, StepInput) and argument.state != "running"
        if self._reloader and not is_ending:
            await self._reloader.refresh()
        return await run()
