"""Removes this deployment's sandboxes that no task will use again, as a crash or a terminate leaves them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta

from outlast.core.contracts import Status
from outlast.core.errors import Outage, OutlastError
from outlast.engine.runtime import Runtime
from outlast.engine.sandboxes.profile import generation_of
from outlast.engine.session import Session
from outlast.sandboxes.provider import Listed
from outlast.storage.checkpoints.records import now
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.stores.base import Store

logger = logging.getLogger(__name__)

LONGEST_CHECK = timedelta(minutes=5)
"""A sandbox of no task is a starting worker's check of its provider, and after this long a dead one's."""

OpenStatus = Callable[[str], Awaitable[Status | None]]
"""A task's status while its workflow is open, and None otherwise."""


async def sweep(runtime: Runtime, name: str, status_of: OpenStatus, busy_within_s: float) -> None:
    provider, store = runtime.sandboxes.providers.get(name), runtime.store
    for sandbox in await provider.list():
        if _was_just_used(runtime.sessions.get(sandbox.task), sandbox, busy_within_s):
            continue
        if not sandbox.task and now() - sandbox.created_at < LONGEST_CHECK:
            continue
        try:
            # Listed before the task is looked at, so a sandbox made since is never judged by old news.
            status = await status_of(sandbox.task) if sandbox.task else None
            if status is None or await asyncio.to_thread(_was_replaced, store, sandbox):
                logger.info("Removing the orphaned sandbox %s", sandbox.name)
                await provider.destroy(sandbox.name)
            elif _missed_its_release(status, sandbox):
                await provider.release(sandbox.name)
        except (Outage, OutlastError) as error:
            logger.warning("Sandbox %s on %s is stuck: %s", sandbox.name, name, error)


def _was_just_used(session: Session | None, sandbox: Listed, within_s: float) -> bool:
    is_its = session and session.sandbox.handle and session.sandbox.handle.name == sandbox.name
    return bool(is_its and session and time.monotonic() - session.used_at < within_s)


def _was_replaced(store: Store, sandbox: Listed) -> bool:
    """A step only ever uses the sandbox that the last checkpoint names, or the next generation's."""
    latest = TaskStore(store, sandbox.task).latest()
    if latest is None or generation_of(sandbox.name) >= latest.sandbox_generation:
        return False
    return (
        latest.sandbox is None
        or latest.sandbox.name != sandbox.name
        or latest.sandbox.workspace_token is None
    )


def _missed_its_release(status: Status, sandbox: Listed) -> bool:
    """Its worker was away when the task began to wait."""
    handle = status.sandbox
    released = handle is not None and handle.name == sandbox.name and handle.state == "released"
    return released and status.state != "running" and not sandbox.paused
