"""What all of a worker's tasks share, and their sessions."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from outlast.agents.app import App
from outlast.core.settings import Settings
from outlast.core.workers import WorkerInfo
from outlast.engine.early_start import early_step
from outlast.engine.sandboxes.manager import SandboxManager
from outlast.engine.sandboxes.network import Networks
from outlast.engine.sandboxes.task_sandbox import TaskSandbox
from outlast.engine.session import Session
from outlast.engine.telemetry.tracer import Tracer
from outlast.models.client import Models
from outlast.sandboxes.registry import Providers
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.loaded import LoadedCheckpoint
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshots
from outlast.storage.stores.base import Store

IDLE_S = 600
IDLE_WITH_CALLS_S = 3600
"""A session with a call's result is kept for longer, since that may be the only record of its effect."""
SESSION_OVERHEAD_BYTES = 50_000


class Runtime:
    def __init__(
        self, settings: Settings, app: App, store: Store, deployment: str, temporal_address: str
    ) -> None:
        self.settings = settings
        self.app = app
        self.store = store
        self.snapshots = Snapshots(
            store, max_files=settings.max_files, max_bytes=settings.max_workspace_bytes, embeds=True
        )
        self.models = Models(settings)
        providers = Providers(settings, deployment, (agent.sandbox_config for agent in app.agents.values()))
        self.networks = Networks(settings, providers, temporal_address)
        self.sandboxes = SandboxManager(settings, deployment, providers, store, self.snapshots, self.networks)
        self.on_commit: Callable[[Checkpoint, Checkpoint], None] = lambda parent, checkpoint: None
        self.other_workers: Callable[[], Awaitable[list[WorkerInfo]]] = _no_workers
        """The task queue's other live workers, as of a moment ago."""
        self.tracer = Tracer()
        self.sessions: dict[str, Session] = {}
        """The sessions by task, least recently used first. A lost session is simply loaded again."""

    def session(self, task: str) -> Session:
        session = self.sessions.pop(task) if task in self.sessions else self._new_session(task)
        self.sessions[task] = session
        session.touch()
        return session

    async def close_session(self, task: str) -> None:
        if session := self.sessions.pop(task, None):
            await session.close()

    async def evict_sessions(self) -> None:
        """Close idle sessions, and then the least recently used ones until the rest fit in memory."""
        size = sum(session.size + SESSION_OVERHEAD_BYTES for session in self.sessions.values())
        for task, session in list(self.sessions.items()):
            if self.sessions.get(task) is not session:
                continue  # A resume replaced this session while an earlier one was being closed.
            idle_s = time.monotonic() - session.used_at
            if session.activities or session.calls.running or (session.calls and idle_s < IDLE_WITH_CALLS_S):
                continue
            if idle_s > IDLE_S or size > self.settings.max_session_bytes:
                size -= session.size + SESSION_OVERHEAD_BYTES
                await self.close_session(task)

    async def close(self) -> None:
        """Drop connections. Sandboxes and their commands go on, for the next worker."""
        await asyncio.gather(*map(self.close_session, list(self.sessions)))
        await asyncio.gather(self.models.close(), self.app.close())

    def _new_session(self, task: str) -> Session:
        sandbox = TaskSandbox(self.sandboxes, task)
        return Session(TaskStore(self.store, task), self, sandbox, early_step, self._report_commit)

    def _report_commit(self, parent: LoadedCheckpoint, checkpoint: Checkpoint) -> None:
        self.on_commit(parent.checkpoint, checkpoint)
        if checkpoint.state.handoffs > parent.checkpoint.state.handoffs:
            self.tracer.agent_ended(parent)


async def _no_workers() -> list[WorkerInfo]:
    return []
