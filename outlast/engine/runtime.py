"""What a worker's steps share, and the frame in which each one runs."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TypeVar

from cachetools import TTLCache

from outlast.agents.agent import Agent
from outlast.agents.app import App
from outlast.agents.tools.context import ToolContext
from outlast.agents.tools.files import Files, Stored
from outlast.agents.tools.registry import Registry
from outlast.core.contracts import Decided
from outlast.core.settings import Settings
from outlast.core.text import preview
from outlast.engine.in_flight import InFlightCalls
from outlast.engine.sandboxes.manager import SandboxManager
from outlast.engine.steps.workspace import StoredWorkspace
from outlast.models.client import Models
from outlast.sandboxes.registry import Providers
from outlast.storage.checkpoints.cache import CheckpointCache, LoadedCheckpoint
from outlast.storage.checkpoints.records import Checkpoint, TaskState, now
from outlast.storage.snapshots import Snapshots
from outlast.storage.stores.base import Store

T = TypeVar("T")


class Runtime:
    def __init__(self, settings: Settings, app: App, store: Store, deployment: str) -> None:
        self.settings = settings
        self.app = app
        self.store = store
        self.snapshots = Snapshots(
            store, max_files=settings.max_files, max_bytes=settings.max_workspace_bytes
        )
        self.checkpoints = CheckpointCache(store)
        self.models = Models(settings)
        providers = Providers(settings, deployment, (agent.sandbox_config for agent in app.agents.values()))
        self.sandboxes = SandboxManager(settings, deployment, providers, store, self.snapshots)
        self.in_flight = InFlightCalls()
        self.uncommitted: TTLCache[tuple[str, datetime, str], Any] = TTLCache(maxsize=1000, ttl=3600)
        """Paid replies, by task, parent checkpoint and kind, while their commit is being retried."""

    async def close(self) -> None:
        """Drop connections. Sandboxes and their commands go on, for the next worker."""
        await asyncio.gather(self.sandboxes.close(), self.models.close(), self.app.close())


@dataclass(frozen=True)
class StepContext:
    """One attempt at the step after `head`."""

    runtime: Runtime
    head: LoadedCheckpoint
    attempt: int = 1
    started: datetime = field(default_factory=now)
    decision: Decided | None = None
    """On the step's call."""

    @property
    def parent(self) -> Checkpoint:
        return self.head.checkpoint

    @property
    def step(self) -> int:
        return self.parent.step + 1

    @property
    def state(self) -> TaskState:
        return self.parent.state

    @property
    def agent(self) -> Agent:
        return self.runtime.app.agent(self.state.agent)

    @property
    def registry(self) -> Registry:
        return self.runtime.app.registry(self.state.agent)

    def workspace(self, ahead: int = 0) -> StoredWorkspace:
        return StoredWorkspace(self.runtime.snapshots, self.runtime.checkpoints, self.head, ahead)

    def context(self, call: str = "", workspace: Stored | None = None) -> ToolContext:
        return ToolContext(
            task_id=self.parent.task,
            agent=self.state.agent,
            idempotency_key=InFlightCalls.idempotency_key(self.head, call),
            deps=self.agent.deps,
            files=Files(workspace or self.workspace(), [mount.path for mount in self.state.mounts]),
        )

    async def paid_once(self, kind: str, request: Callable[[], Awaitable[T]]) -> T:
        """Ask the model, unless an earlier attempt on this worker got a reply that it could not commit."""
        key = (self.head.task_store.task, self.parent.at, kind)
        reply: T | None = self.runtime.uncommitted.get(key)
        if reply is None:
            reply = self.runtime.uncommitted[key] = await request()
        return reply

    async def commit(self, kind: str, summary: str, state: TaskState, **fields: Any) -> LoadedCheckpoint:
        """End the step. The workspace and the sandbox stay the parent's unless `fields` has them."""
        # Calls that ran side by side count each second once.
        seconds = max(0.0, (now() - max(self.started, self.parent.at)).total_seconds())
        usage = state.usage.model_copy(update={"seconds": round(state.usage.seconds + seconds, 3)})
        checkpoint = Checkpoint(
            task=self.head.task_store.task,
            step=self.step,
            kind=kind,
            agent=self.state.agent,
            summary=preview(summary, 200),
            state=state.but(usage=usage),
            **{"workspace": self.parent.workspace, "sandbox": self.parent.sandbox, **fields},
        )
        head = await self.runtime.checkpoints.commit(self.head, checkpoint)
        self.runtime.uncommitted.pop((self.head.task_store.task, self.parent.at, kind), None)
        return head
