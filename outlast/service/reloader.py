"""Reloads a running worker's app after an edit. Steps that are under way finish with the old one."""

import asyncio
import logging

from outlast.agents.app import App
from outlast.agents.reloading import ReloadingApp
from outlast.core.errors import Error, Outage
from outlast.engine.housekeeping import check_ready
from outlast.engine.runtime import Runtime
from outlast.engine.telemetry import logs

logger = logging.getLogger("outlast.worker")

RETRY_S = 2


class Reloader:
    def __init__(self, runtime: Runtime, source: ReloadingApp) -> None:
        self._runtime, self._source = runtime, source
        self._lock = asyncio.Lock()
        self._previous: App | None = None
        """The last app, kept open until the next edit, since a call may still be using its MCP servers."""

    async def refresh(self) -> None:
        """Raises `Outage` while the code on disk does not work, so that steps wait and never run old code."""
        async with self._lock:
            try:
                if self._source.is_stale():
                    await asyncio.to_thread(self._source.reload)
                if self._source.app is not self._runtime.app:
                    await self._use(self._source.app)
            except Error as error:
                raise Outage(
                    "bad_app", f"The app was edited, and waits for a fix: {error}", RETRY_S
                ) from None

    async def close(self) -> None:
        if self._previous:
            await self._previous.close()

    async def _use(self, app: App) -> None:
        runtime = self._runtime
        logs.hide(app.secret_values())
        deployment, address = runtime.sandboxes.deployment, runtime.networks.temporal_address
        trial = Runtime(runtime.settings, app, runtime.store, deployment, address)
        try:
            await check_ready(trial)
        finally:
            await trial.models.close()
        await self.close()
        self._previous, runtime.app = runtime.app, app
        runtime.sandboxes.providers.take_classes(agent.sandbox_config for agent in app.agents.values())
        logger.info("Loaded the edited app: %s", ", ".join(app.agents))
