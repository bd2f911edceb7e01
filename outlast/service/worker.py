"""A worker: it serves the agents of one app on one task queue."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from typing import Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from outlast.activities import all_activities
from outlast.activities.interceptor import ActivityInterceptor
from outlast.agents.app import App
from outlast.core.protocol import Options, holder_queue
from outlast.core.settings import Settings
from outlast.engine.housekeeping import check_ready, keep_house
from outlast.engine.runtime import Runtime
from outlast.engine.telemetry import logs
from outlast.engine.telemetry.observer import Observer
from outlast.service.upgrade import upgrade_runs
from outlast.storage.stores import identify, open_store
from outlast.temporal import rpc
from outlast.temporal.identity import deployment_id, worker_id
from outlast.workflows.handoff import AgentHandoff
from outlast.workflows.task import AgentTask
from outlast.workflows.webhook import AgentWebhook

logger = logging.getLogger("outlast.worker")

WORKFLOWS = [AgentTask, AgentHandoff, AgentWebhook]
# Our workflow modules hold no state, so importing them again for each task would only cost time and memory.
WORKFLOW_RUNNER = SandboxedWorkflowRunner(SandboxRestrictions.default.with_passthrough_modules("outlast"))

MAX_STEPS_AT_ONCE = 1000
ACTIVITY_POLLERS = 2
"""Few, since each open poll of a frozen or unplugged worker can swallow one attempt at a step."""
STORE_THREADS = 64
SHUTDOWN_GRACE = timedelta(seconds=25)
"""For function calls that may not be repeated. All else is handed over at once."""


@asynccontextmanager
async def serving(app: App, settings: Settings | None = None) -> AsyncIterator[None]:
    """Serve the app's agents for as long as the block runs. Checks first that they can work."""
    settings = settings or Settings.load()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(STORE_THREADS, "outlast"))
    logs.hide(app.secret_values())
    observer = Observer(app.secret_values)
    client = await rpc.connect(settings, runtime=observer.temporal_runtime)
    with rpc.explained():
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    store = open_store(settings.store_url)
    store_id = await asyncio.to_thread(identify, store)
    deployment = deployment_id(store_id, client.namespace, settings.task_queue)

    async with AsyncExitStack() as stack:
        stack.push_async_callback(observer.close)
        runtime = Runtime(settings, app, store, deployment, client.service_client.config.target_host)
        if observer.metrics:
            runtime.on_commit = observer.metrics.step
        if observer.traces:
            runtime.tracer = observer.traces
        stack.push_async_callback(runtime.close)
        await check_ready(runtime)
        options = Options(
            store=store_id[:8],
            release_after_s=settings.release_after_s,
            keep_processes_s=settings.keep_processes_s,
            heartbeat_timeout_s=settings.heartbeat_timeout_s,
            max_history_events=settings.max_history_events,
            search_attributes=await rpc.register_search_attributes(client),
            webhooks=settings.webhook_url is not None,
        )
        name = stack.enter_context(worker_id(settings))
        workers = _workers(client, runtime, name, options, observer)
        polling = asyncio.gather(*(worker.run() for worker in workers))
        keeping_house = asyncio.create_task(keep_house(client, runtime, options))
        stack.callback(keeping_house.cancel)
        stack.callback(asyncio.create_task(upgrade_runs(client, store, settings.task_queue)).cancel)
        # Or each full collection would stall every task while it visits all that the SDKs have loaded.
        gc.freeze()
        stack.callback(gc.unfreeze)
        logger.info("Serving %s on task queue %s", ", ".join(app.agents), settings.task_queue)
        # A fatal error in polling must end the block, not leave it waiting on a worker that is gone.
        block = asyncio.current_task()
        assert block
        polling.add_done_callback(lambda done: done.cancelled() or (done.exception() and block.cancel()))
        try:
            yield
        finally:
            if not polling.done():
                await asyncio.gather(*(worker.shutdown() for worker in workers))
            await polling


def _workers(
    client: Client, runtime: Runtime, name: str, options: Options, observer: Observer
) -> list[Worker]:
    """One for the shared queue, and one for the steps of the tasks that this worker holds."""
    queue = runtime.settings.task_queue
    common: dict[str, Any] = {
        "activities": all_activities(runtime, name, options),
        "interceptors": [observer, ActivityInterceptor(runtime)],
        "max_concurrent_activities": MAX_STEPS_AT_ONCE,
        "activity_task_poller_behavior": PollerBehaviorSimpleMaximum(ACTIVITY_POLLERS),
        "max_heartbeat_throttle_interval": timedelta(seconds=options.heartbeat_timeout_s / 6),
        "graceful_shutdown_timeout": SHUTDOWN_GRACE,
    }
    shared = Worker(
        client,
        task_queue=queue,
        workflows=WORKFLOWS,
        workflow_runner=WORKFLOW_RUNNER,
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
        **common,
    )
    return [shared, Worker(client, task_queue=holder_queue(queue, name), **common)]


async def serve(app: App, settings: Settings | None = None) -> None:
    """Serve until SIGTERM or SIGINT."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(app, settings):
        await stop.wait()
