"""What a step is given, and what it gives back."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

from outlast.agents.agent import Agent
from outlast.agents.tools.context import ToolContext
from outlast.agents.tools.files import Files, Stored
from outlast.agents.tools.registry import Registry
from outlast.core.contracts import Decided, Usage
from outlast.core.protocol import Step, StepResult
from outlast.core.text import preview
from outlast.engine.workspace import StoredWorkspace
from outlast.storage.checkpoints.loaded import LoadedCheckpoint
from outlast.storage.checkpoints.records import Checkpoint, StepKind, TaskState, now
from outlast.storage.checkpoints.views import result_at
from outlast.storage.snapshots import Snapshot

if TYPE_CHECKING:
    from outlast.engine.runtime import Runtime
    from outlast.engine.session import Session

StepOutcome = Checkpoint | StepResult
"""The checkpoint to commit, or else what the workflow has to do first, such as asking for approval."""
StepFunction = Callable[["StepContext"], Awaitable[StepOutcome]]


@dataclass(eq=False)
class StepContext:
    """The step after `head`. It may start before `head` is committed, and may then be dropped."""

    runtime: "Runtime"
    session: "Session"
    head: LoadedCheckpoint
    input: Step
    attempt: int = 1
    started: datetime = field(default_factory=now)
    is_wanted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the step's activity has joined it."""
    counted: Usage = field(default_factory=Usage)
    """The charges that this step's checkpoint includes. They go back to the session if it is dropped."""

    async def confirmed(self) -> None:
        """Wait until the parent is committed and the workflow has asked for this step.

        Nothing but a model request may reach outside the sandbox before that.
        """
        await self.is_wanted.wait()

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
        """On the step's call."""
        return self.input.decision

    @property
    def agent(self) -> Agent:
        return self.runtime.app.agent(self.state.agent)

    @property
    def sandbox_agent(self) -> Agent:
        return self.runtime.app.agent(self.state.sandbox_agent)

    @property
    def registry(self) -> Registry:
        return self.runtime.app.registry(self.state.agent)

    def tool_context(self, call: str = "", workspace: Stored | None = None) -> ToolContext:
        stored = workspace or StoredWorkspace(self.runtime.snapshots, self.task, self.parent.workspace)
        return ToolContext(
            task_id=self.task,
            agent=self.state.agent,
            idempotency_key=self.call_digest(call),
            deps=self.agent.deps,
            context=self.head.request.context,
            files=Files(stored, [mount.path for mount in self.state.mounts]),
        )

    def call_digest(self, call: str) -> str:
        """The same for every attempt at one call, and different for every other call of any task."""
        return hashlib.sha256(f"{self.state.nonce}/{self.task}/{call}".encode()).hexdigest()[:32]

    def checkpoint(self, kind: StepKind, summary: str, state: TaskState, **fields: Any) -> Checkpoint:
        """The step's checkpoint. It has the parent's files and sandbox, unless `fields` has others."""
        parent, self.counted = self.parent, self.session.charges.take()
        spent = self.counted + self.session.charges.stored(parent.step).usage
        # Calls that ran side by side count each second once.
        seconds = max(0.0, (now() - max(self.started, parent.at)).total_seconds())
        inherited = {name: getattr(parent, name) for name in ("workspace", "home", "sandbox", "run")}
        if kind == "resume" or state.handoffs > parent.state.handoffs:
            state = state.but(agent_since=now())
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
        return self._with_layers(checkpoint)

    def unfinished(self, **found: Any) -> StepResult:
        """For a step that commits nothing."""
        return result_at(self.parent).model_copy(update=found)

    def _with_layers(self, checkpoint: Checkpoint) -> Checkpoint:
        """Embeds the snapshots' small layers in the checkpoint, so that most steps are one write."""
        key, layers = self.head.task_store.step_key(checkpoint.step), dict[str, str]()

        def embed(snapshot: Snapshot) -> Snapshot:
            snapshot, added = self.runtime.snapshots.embed(snapshot, key)
            layers.update(added)
            return snapshot

        workspace, home = embed(checkpoint.workspace), embed(checkpoint.home)
        sandbox = checkpoint.sandbox and checkpoint.sandbox.with_snapshots(embed)
        return checkpoint.but(workspace=workspace, home=home, sandbox=sandbox, layers=layers or None)
