"""All that a step is given. It knows nothing of the session that runs it, or of Temporal."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol

from outlast.agents.agent import Agent
from outlast.agents.app import App
from outlast.agents.registry import Registry
from outlast.agents.tools.context import ToolContext
from outlast.agents.tools.files import Files, Stored
from outlast.core.contracts import Decided, Usage
from outlast.core.protocol import StepInput
from outlast.core.settings import Settings
from outlast.core.text import digest, preview
from outlast.core.workers import WorkerInfo
from outlast.engine.charges import Charges
from outlast.engine.effects import Effects
from outlast.engine.in_flight import InFlightCalls
from outlast.engine.outcomes import Interrupted, StepOutcome
from outlast.engine.sandboxes.commands import Commands
from outlast.engine.sandboxes.task_sandbox import TaskSandbox
from outlast.engine.telemetry.tracer import Tracer
from outlast.engine.transitions import with_prompt_for_harness
from outlast.engine.workspace import StoredWorkspace
from outlast.models.client import Models
from outlast.storage.checkpoints.checkpoint import Checkpoint, StepKind
from outlast.storage.checkpoints.loaded import LoadedCheckpoint
from outlast.storage.checkpoints.records import now
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.stores.base import Store

StepFunction = Callable[["StepContext"], Awaitable[StepOutcome]]


class WorkerServices(Protocol):
    """What steps use of their worker."""

    app: App
    settings: Settings
    models: Models
    snapshots: Snapshots
    tracer: Tracer
    other_workers: Callable[[], Awaitable[list[WorkerInfo]]]


@dataclass(eq=False)
class StepContext:
    """What a step runs with.

    The step follows `head`; it may start before that is committed, and be dropped.
    """

    head: LoadedCheckpoint
    input: StepInput
    effects: Effects
    calls: InFlightCalls
    charges: Charges
    _services: WorkerServices
    _sandbox: TaskSandbox
    activity_attempt: int = 1
    started: datetime = field(default_factory=now)
    interrupted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a person interrupts the task. The step should stop what it is doing, and start nothing new."""

    @property
    def parent(self) -> Checkpoint:
        return self.head.checkpoint

    @property
    def task(self) -> str:
        return self.head.task_store.task

    @property
    def step(self) -> int:
        return self.parent.step + 1

    @property
    def state(self) -> TaskState:
        return self.parent.state

    @property
    def decision(self) -> Decided | None:
        """A person's decision on the step's call, if it needed one."""
        return self.input.decision

    @property
    def app(self) -> App:
        return self._services.app

    @property
    def agent(self) -> Agent:
        return self.app.agent_with(self.state.agent, self.state.models)

    @property
    def registry(self) -> Registry:
        return self.app.registry(self.state.agent)

    @property
    def settings(self) -> Settings:
        return self._services.settings

    @property
    def models(self) -> Models:
        return self._services.models

    @property
    def store(self) -> Store:
        return self.head.task_store.store

    @property
    def snapshots(self) -> Snapshots:
        return self._services.snapshots

    @property
    def tracer(self) -> Tracer:
        return self._services.tracer

    @property
    def sandbox(self) -> Commands:
        return Commands(
            self._sandbox, self.calls, self.effects, self.app, self.head, self.decision, self.interrupted
        )

    async def other_workers(self) -> list[WorkerInfo]:
        return await self._services.other_workers()

    def tool_context(self, call: str = "", workspace: Stored | None = None) -> ToolContext:
        """The `ctx` of a tool or a hook. Its idempotency key is the same whenever `call` is the same."""
        stored = workspace or StoredWorkspace(self.snapshots, self.task, self.parent.workspace)
        return ToolContext(
            task_id=self.task,
            agent=self.state.agent,
            idempotency_key=digest(f"{self.state.nonce}/{self.task}/{call}", 32),
            deps=self.agent.deps,
            context=self.head.request.context,
            files=Files(stored, [mount.path for mount in self.state.mounts]),
        )

    def checkpoint(
        self, kind: StepKind, summary: str, state: TaskState, *, message_waits: bool = False, **fields: Any
    ) -> Checkpoint:
        """The step's checkpoint. It has the parent's files and sandbox, unless `fields` has others.

        `message_waits` says that a message is unread. A harness is then not started until it has been read.
        """
        parent, spent = self.parent, self.charges.since(self.parent)
        # A call that ran in parallel began before its parent ended, and the parent has counted that time.
        seconds = max(0.0, (now() - max(self.started, parent.at)).total_seconds())
        inherited = {
            name: getattr(parent, name) for name in ("workspace", "home", "candidate", "sandbox", "run")
        }
        if kind == "resume" or state.handoffs > parent.state.handoffs:
            state = state.but(agent_since=now())
        # A harness is not started during an interrupt, which would stop it at once.
        if kind == "message" or not (message_waits or self.interrupted.is_set()):
            earlier = 0 if state.context_from == self.step else len(self.head.context)
            messages, agent = earlier + len(fields.get("messages", ())), self.app.agents.get(state.agent)
            state = with_prompt_for_harness(agent, state, messages, self.step)
        checkpoint = Checkpoint(
            task=self.task,
            step=self.step,
            kind=kind,
            agent=self.state.agent,
            summary=preview(summary, 200),
            state=state.but(usage=state.usage + spent + Usage(seconds=round(seconds, 3))),
            spent=spent if spent.tokens else None,
            **(inherited | fields),
        )
        self.charges.note_counted(checkpoint)
        return self._with_layers(checkpoint)

    def _with_layers(self, checkpoint: Checkpoint) -> Checkpoint:
        """Embeds the snapshots' small layers in the checkpoint, so that most steps are one write."""
        key, layers = self.head.task_store.step_key(checkpoint.step), dict[str, str]()

        def embed(snapshot: Snapshot) -> Snapshot:
            snapshot, added = self.snapshots.embed(snapshot, key)
            layers.update(added)
            return snapshot

        workspace, home = embed(checkpoint.workspace), embed(checkpoint.home)
        sandbox = checkpoint.sandbox and checkpoint.sandbox.with_snapshots(embed)
        if candidate := checkpoint.candidate:
            checkpoint = checkpoint.but(candidate=candidate.but(workspace=embed(candidate.workspace)))
        return checkpoint.but(workspace=workspace, home=home, sandbox=sandbox, layers=layers or None)


def cancelled_by_interrupt(run: StepFunction) -> StepFunction:
    """Make an interrupt cancel the step. Use this where half a step is worth nothing, as in a model call."""

    @functools.wraps(run)
    async def step(ctx: StepContext) -> StepOutcome:
        running, interrupt = asyncio.ensure_future(run(ctx)), asyncio.ensure_future(ctx.interrupted.wait())
        try:
            if not ctx.interrupted.is_set():
                await asyncio.wait([running, interrupt], return_when=asyncio.FIRST_COMPLETED)
        finally:
            interrupt.cancel()
            if running.cancel():
                await asyncio.wait([running])
        return Interrupted() if running.cancelled() else running.result()

    return step
