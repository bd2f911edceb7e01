"""What workflows and activities say to each other.

All of it is written to workflow history, so it holds references and short previews alone. Tasks in flight
carry these shapes: a new field needs a default, and no field is renamed.
"""

from datetime import timedelta
from typing import Any, Literal, Self

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from outlast.core.contracts import Approval, Decided, Failure, SandboxStatus, Say, State, TaskInput, Usage

Next = Literal["model", "tool", "compact", "input", "done", "failed"]

WORKFLOW_TASK_TIMEOUT = timedelta(seconds=5)
"""Half of Temporal's default, so that a worker that dies inside a workflow task is replaced as quickly."""

HELD_ELSEWHERE = "held_elsewhere"
"""The error by which a worker turns down a step, because another one holds the task's sandbox."""
WORKER_STOPPED = "worker_stopped"
"""The error by which a worker that is shutting down gives up a step, and the task with it."""


class Wire(BaseModel):
    """Leaves defaults out of history, which halves what a step adds to it. So a default never changes."""

    @model_serializer(mode="wrap")
    def _without_defaults(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        return {
            name: value
            for name, value in serialize(self).items()
            if getattr(self, name) != fields[name].default
        }


class NextCall(Wire):
    key: str
    summary: str
    in_sandbox: bool = False
    gated: bool = False


class StepResult(Wire):
    """Where a task stands: the last checkpoint, as far as the workflow needs to know it."""

    step: int
    agent: str
    next: Next
    usage: Usage = Usage()
    calls: list[NextCall] = []
    """The next call, or the next few if they can run side by side."""
    handoffs: int = 0
    heard: int = 0
    """How many `say` messages are in the conversation."""
    warnings: list[str] = []
    failure: Failure | None = None

    # What the activity found out, beside the checkpoint.
    worker: str | None = None
    sandbox: SandboxStatus | None = None
    needs_restore: bool = False
    asks: list[Approval] = []
    overflowed: bool = False


class Step(Wire):
    """An activity's input: go on from checkpoint `after`."""

    task: str
    after: int
    holder: str | None = None
    """The worker that has the task's sandbox and conversation at hand."""
    tries: int = 0
    """Attempts made under earlier activities, before the step moved to another queue."""

    ahead: int = 0
    """Which of the calls that run side by side this is."""
    decision: Decided | None = None
    said: int = 0
    overflowed: bool = False
    state: State = "running"
    failure: Failure | None = None


class Options(BaseModel):
    """The worker's settings that steer the workflow. History records them, so replay does not read any."""

    release_after_s: float = 10
    heartbeat_timeout_s: float = 6
    max_history_events: int = 2000
    search_attributes: bool = False
    webhooks: bool = False


class Begin(BaseModel):
    task: str
    input: TaskInput
    run: str


class Begun(BaseModel):
    position: StepResult
    title: str
    said: int
    options: Options


class Messages(BaseModel):
    task: str
    first: int
    messages: list[Say]


class Edit(BaseModel):
    task: str
    after: int
    call: str
    arguments: dict[str, Any]


class Shared(Wire):
    """State that several parts of a workflow hold at once, so it is changed in place."""

    def become(self, other: Self) -> None:
        for name, value in other:
            setattr(self, name, value)


class Inbox(Shared):
    """What people have told the task. The root workflow owns it, and copies it to the child at work."""

    said: int = 0
    decisions: dict[str, Decided] = {}
    paused: bool = False
    renew: bool = False
    """The root's history is full, so the child should hand the task back before its next step."""


class RunState(Shared):
    """What the task is doing. The workflow at work owns it, and a child copies it to the root."""

    task: str
    position: StepResult
    options: Options
    asked: list[Approval] = []
    sandbox: SandboxStatus | None = None
    holder: str | None = None
    pinned: bool = False
    """Steps go to the holder's own queue, since the shared one has sent one to another worker."""
    paused: bool = False
    doing: str | None = None


class ContinueState(BaseModel):
    """All that crosses continue-as-new, or passes to a child."""

    progress: RunState
    mail: Inbox


def holder_queue(task_queue: str, worker: str) -> str:
    """The queue that only this worker polls."""
    return f"{task_queue}@{worker}"
