"""What workflows and activities say to each other.

All of it is written to workflow history, so it holds references and short previews alone. Tasks in flight
carry these shapes: a new field needs a default, and no field is renamed.
"""

from datetime import datetime, timedelta
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

from outlast.core.contracts import (
    Approval,
    Child,
    Decided,
    Decision,
    Failure,
    Limits,
    Question,
    SandboxStatus,
    State,
    TaskInput,
    Usage,
)

Next = Literal["model", "tool", "compact", "input", "done", "failed"]
StepName = Literal["call_model", "run_tool", "compact", "read_messages", "run_attempts"]
_STEP_FOR: dict[str, StepName] = {"model": "call_model", "compact": "compact", "attempts": "run_attempts"}

WORKFLOW_TASK_TIMEOUT = timedelta(seconds=5)
"""Half of Temporal's default, so that a worker that dies inside a workflow task is replaced as quickly."""
BACKGROUND_PRIORITY = 4
"""One below Temporal's default, so that a fan-out or a batch does not hold up the tasks that people start."""
PROTOCOL_PATCH = "protocol-2"
"""The marker at the start of every history that this release can replay."""
ROOT_MEMO = "root_task"
"""Tells a child which task takes its decisions."""
PROTOCOL_MEMO = "protocol"
"""Its absence marks the runs that `outlast.service.upgrade` has to look at."""


class Wire(BaseModel):
    """Leaves defaults out of history, which halves what a step adds to it. So a default never changes.

    An unknown field or value comes from a newer release. It fails the workflow task, not the workflow, and
    Temporal retries that until a worker of the newer release takes it.
    """

    model_config = ConfigDict(extra="forbid")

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


class ChildStart(Wire):
    """A child whose request is in the store."""

    child: Child
    limits: Limits = Limits()


class Wait(Wire):
    """What a step needs before it can finish. The workflow waits, and then runs the step again."""

    call: str = ""
    seconds: float | None = None
    event: str | None = None
    question: Question | None = None
    children: list[ChildStart] = []
    first_wins: bool = False
    """Cancel the other children once one has completed."""


class StepResult(Wire):
    """Where a task stands: the last checkpoint, as far as the workflow needs to know it."""

    step: int
    agent: str
    next: Next | Literal["attempts"]
    usage: Usage = Usage()
    call: NextCall | None = None
    handoffs: int = 0
    question: Question | None = None
    warnings: list[str] = []
    failure: Failure | None = None
    needs_sandbox: bool = False
    """The task will need a sandbox soon, so one can start while the next step runs."""
    unsaved: bool = False
    """The sandbox may hold more than the checkpoint does."""
    processes_alive: bool = False

    # What the activity found out, beside the checkpoint.
    worker: str | None = None
    sandbox: SandboxStatus | None = None
    needs_restore: bool = False
    release_pauses: bool = False
    """From a save: a release would pause the sandbox, and end no process."""
    leaves_sandbox: bool = False
    """The agent that now takes over cannot use the sandbox."""
    must_finish: bool = False
    """The next call is under way and cannot be dropped, so a pause comes after it."""
    asks: list[Approval] = []
    wait: Wait | None = None
    overflowed: bool = False


def next_step(last: StepResult, has_unread: bool = False) -> StepName | None:
    """The one rule for which step comes next. The workflow follows it, and a session's early start too.

    None if the task has ended, or has to wait for a person's message.
    """
    if last.next == "tool":
        return "run_tool"  # A reply's calls get their results before anything else enters the conversation.
    if has_unread:
        return "read_messages"
    return _STEP_FOR.get(last.next)


class StepInput(Wire):
    """An activity's input: go on from checkpoint `after`."""

    model_config = ConfigDict(extra="allow")  # The activity passes a newer release's step on.

    task: str
    after: int
    store: str = ""
    """The start of the id of the task's store."""
    holder: str | None = None
    """The worker that has the task's session."""
    tries: int = 0
    """Attempts made under earlier activities, before the step moved to another queue."""
    hold: bool = False
    """A pause or a message is waiting, so the step after this one must not start early."""
    interrupt: bool = False
    """A person has interrupted the task, so the step stops what it is doing and starts nothing new."""

    decision: Decided | None = None
    tool_version: str | None = None
    waited: bool = False
    """The call has run before, and has waited since."""
    timed_out: bool = False
    children: list[Child] = []
    overflowed: bool = False
    state: State = "running"
    failure: Failure | None = None


class Options(BaseModel):
    """The worker's settings that steer the workflow. History records them, so replay does not read any."""

    model_config = ConfigDict(extra="allow")

    store: str = ""
    release_after_s: float = 10
    keep_processes_s: float = 1800
    heartbeat_timeout_s: float = 6
    max_history_events: int = 2000
    search_attributes: bool = False
    webhooks: bool = False


class Begin(Wire):
    task: str
    input: TaskInput
    run: str
    """The run's original id, which a reset keeps."""
    hold: bool = False


class Begun(Wire):
    result: StepResult
    options: Options
    title: str
    labels: dict[str, str] = {}
    parent: str | None = None
    root: str | None = None
    task_queue: str | None = None
    """Its project's queue, if the task has to move there."""
    unread: bool = False
    children: list[Child] = []

    # From the run of an older release that this one replaces.
    approvals: list[Approval] = []
    decisions: list[Decided] = []
    paused: bool = False


class Run(Wire):
    """A workflow run whose history an activity reads."""

    task: str
    run: str
    store: str = ""
    decision: Decision | None = None


class EditCheck(Wire):
    task: str
    store: str
    call: str
    arguments: dict[str, Any]


class Shared(Wire):
    """State that several parts of a workflow hold at once, so it is changed in place."""

    def become(self, other: Self) -> None:
        for name, value in other:
            setattr(self, name, value)


class Inbox(Shared):
    """What people have sent. The root workflow owns it, and sends each child the part that concerns it."""

    received: int = 0
    """Counts messages and events. Their content goes from history straight to the store."""
    stored: int = 0
    interrupted: int = 0
    """What `received` came to with the latest interrupt."""
    decisions: dict[str, Decided] = {}
    paused: bool = False
    parent_paused: bool = False
    """In a child, what its parent said last. Only a change overrides a pause that was sent to the child."""
    hand_back: bool = False
    """The root's history is full, so the handoff should return before its next step."""


class ChildReport(Wire):
    """What a child that is at work needs from a person, for itself or for its own children."""

    child: Child
    approvals: list[Approval] = []
    question: Question | None = None
    asked_at: datetime | None = None
    """When the parent learnt of that question."""


class RunState(Shared):
    """What the task is doing. The workflow at work owns it, and a handoff reports it to the root."""

    task: str
    last: StepResult
    options: Options
    labels: dict[str, str] = {}
    root: str | None = None

    asked: list[Approval] = []
    read: int = 0
    """`Inbox.received` when messages were last read."""
    polled: int = 0
    """The same, when the waiting call last ran."""
    deadline: tuple[str, datetime] | None = None
    """The waiting call, and when its time is up."""
    children: dict[str, ChildReport] = {}
    batch: list[str] = []
    """The children that the last reply started."""

    sandbox: SandboxStatus | None = None
    holder: str | None = None
    pinned: bool = False
    """Steps go to the holder's own queue, since the shared one has sent one to another worker."""
    paused: bool = False
    doing: str | None = None


class ContinueState(Wire):
    """All that crosses continue-as-new, or passes to a handoff."""

    state: RunState
    inbox: Inbox


def fairness_key(task: str) -> str:
    """Temporal takes at most 64 bytes."""
    return task.encode()[-64:].decode(errors="ignore")
