"""A worker that runs nothing but Outlast: it serves the agents of one app."""

import asyncio
import gc
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib import import_module

from temporalio import activity, workflow
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from outlast.agents.app import App
from outlast.agents.reloading import ReloadingApp
from outlast.core.errors import Error
from outlast.core.settings import Settings
from outlast.models.client import Models
from outlast.models.config import Model
from outlast.sandboxes.launch import bundle
from outlast.service.plugin import CAPACITY, OutlastPlugin
from outlast.temporal import rpc

BUILD_ID = "outlast"
"""Without a build id, Temporal's SDK hashes every loaded module, which takes a tenth of a second."""


def preload() -> None:
    """Loads now what a worker with the default model and sandbox would load as it starts. Blocking."""
    with suppress(Error):  # The app may have models of its own. If not, the worker reports the error.
        Models(Settings.load()).warm([Model()])
    bundle(compiled=True)  # This compiles the guest, once for the process.
    import_module("outlast.sandboxes.network.authority")


@asynccontextmanager
async def serving(
    app: App | ReloadingApp, settings: Settings | None = None, *, shared: bool = True
) -> AsyncIterator[None]:
    """Serve the app's agents for as long as the block runs. Checks first that they can work.

    A project's worker also takes tasks from the shared queue, unless `shared` is false.
    """
    settings = settings or Settings.load()
    # Each log line already has the task's id, so turn off the dict of details that Temporal would add.
    activity.logger.activity_info_on_message = False
    workflow.logger.workflow_info_on_message = False
    plugin = await asyncio.to_thread(partial(OutlastPlugin, app=app, settings=settings))
    plugin.also_serves_shared_queue = shared
    client = await rpc.connect(settings, runtime=plugin.observer.temporal_runtime)
    # Temporal's sandbox replaces `sys.modules` during each workflow task, which breaks a tool that imports a
    # native module just then. The tests check our workflows by replaying their tasks inside it.
    runner = UnsandboxedWorkflowRunner()
    worker = Worker(
        client,
        task_queue=settings.project_queue,
        plugins=[plugin],
        workflow_runner=runner,
        build_id=BUILD_ID,
        **CAPACITY,
    )
    async with worker:  # A failed check, or a fatal error in polling, ends the block.
        await plugin.is_serving.wait()
        # Without a freeze, each full collection would stall every task while it visits all that the SDKs
        # loaded.
        gc.freeze()
        # A large snapshot is many small objects, which frequent collections would visit in vain. A still
        # higher threshold would let finished model requests pile up, since they are in reference cycles.
        thresholds = gc.get_threshold()
        gc.set_threshold(7_000)
        try:
            yield
        finally:
            gc.unfreeze()
            gc.set_threshold(*thresholds)
            await asyncio.gather(*(each.shutdown() for each in (worker, *plugin.side_workers)))


async def serve(app: App, settings: Settings | None = None) -> None:
    """Serve until SIGTERM or SIGINT."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(app, settings):
        await stop.wait()
