"""Removes this deployment's sandboxes that no task will use again, as a crash or a terminate leaves them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta

from outlast.core.contracts import Status
from outlast.core.errors import Error
from outlast.engine.runtime import Runtime
from outlast.engine.sandboxes.profile import generation_of
from outlast.sandboxes.provider import Listed, Provider
from outlast.storage.checkpoints.records import now
from outlast.storage.checkpoints.task_store import TaskStore

logger = logging.getLogger(__name__)

LONGEST_CHECK = timedelta(minutes=5)
"""A starting worker checks its provider with a sandbox of no task. After this long, that worker has died."""
RUNNING_AGAIN_AFTER = timedelta(minutes=2)
PAUSED_AGAIN_AFTER = timedelta(hours=1)
"""A sandbox in use is looked at again after a tenth of its age, but no later than these two intervals."""

OpenStatus = Callable[[str], Awaitable[Status | None]]
"""A task's status while its workflow is open, and None otherwise."""


class Sweeper:
    """Every worker has a sweeper.

    It reads the store only for a sandbox that its task's status does not name.
    """

    def __init__(self, runtime: Runtime, status_of: OpenStatus) -> None:
        self._runtime, self._status_of = runtime, status_of
        self._looked_at: dict[str, dict[str, datetime]] = {}
        """When each sandbox was last looked at, by provider and then by name."""

    async def sweep(self, name: str) -> None:
        provider, known = self._runtime.sandboxes.providers.get(name), self._looked_at.get(name, {})
        # List sandboxes before reading statuses, so that no sandbox is judged by a status older than itself.
        listed = await provider.list()
        self._looked_at[name] = looked_at = {s.name: known[s.name] for s in listed if s.name in known}
        for sandbox in listed:
            if self._is_due(sandbox, looked_at.get(sandbox.name)):
                try:
                    await self._look_at(provider, sandbox)
                    looked_at[sandbox.name] = now()
                except Error as error:
                    logger.warning("Sandbox %s on %s is stuck: %s", sandbox.name, name, error)

    def _is_due(self, sandbox: Listed, looked_at: datetime | None) -> bool:
        age = now() - sandbox.created_at
        if not sandbox.task:
            return age >= LONGEST_CHECK
        longest = PAUSED_AGAIN_AFTER if sandbox.paused else RUNNING_AGAIN_AFTER
        if looked_at and now() - looked_at < min(age / 10, longest):
            return False
        session = self._runtime.sessions.get(sandbox.task)
        if session and session.sandbox.handle and session.sandbox.handle.name == sandbox.name:
            return time.monotonic() - session.used_at >= self._runtime.settings.sweep_every_s / 2
        return True

    async def _look_at(self, provider: Provider, sandbox: Listed) -> None:
        status = await self._status_of(sandbox.task) if sandbox.task else None
        if status and status.sandbox and status.sandbox.name == sandbox.name:
            # The sandbox may still be running, if the task's worker was down when the task began to wait.
            if status.sandbox.state == "released" and status.state != "running" and not sandbox.paused:
                await provider.release(sandbox.name)
        elif status is None or await asyncio.to_thread(self._was_replaced, sandbox):
            logger.info("Removing the orphaned sandbox %s", sandbox.name)
            await provider.destroy(sandbox.name)

    def _was_replaced(self, sandbox: Listed) -> bool:
        """A step only ever uses the sandbox that the last checkpoint names, or the next generation's."""
        latest = TaskStore(self._runtime.store, sandbox.task).latest()
        if latest is None or generation_of(sandbox.name) >= latest.sandbox_generation:
            return False
        return latest.sandbox is None or latest.sandbox.name != sandbox.name or latest.sandbox.is_retired
