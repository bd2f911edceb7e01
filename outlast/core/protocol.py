"""What workflows and activities say to each other.

Every message here is written to workflow history, so it holds only references and short previews. Tasks in
flight carry these shapes: a new field needs a default, and no field is renamed.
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
"""This is half of Temporal's default, so that a workflow task whose worker dies is retried sooner."""
BACKGROUND_PRIORITY = 4
"""One below Temporal's default, so that a fan-out or a batch does not hold up the tasks that people start."""
PROTOCOL_PATCH = "protocol-2"
"""The marker at the start of every history that this release can replay."""
ROOT_MEMO = "root_task"
"""The memo that tells a child task which root task takes its decisions."""
PROTOCOL_MEMO = "protocol"
"""Every current run has this memo. `outlast.service.upgrade` looks at the runs that lack it."""


class Wire(BaseModel):
    """The base of all messages. Fields at their default are left out of history, so no default may change.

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
    """The tool call that comes next."""

    key: str
    """Names the call within its task. See `call_key` in `storage/checkpoints/views.py`."""
    summary: str
    in_sandbox: bool = False
    gated: bool = False
    """Whether the call needs a person's approval."""


class ChildStart(Wire):
    """A child task for the workflow to start. The step has already stored the child's request."""

    child: Child
    limits: Limits = Limits()


class Wait(Wire):
    """What a step needs before it can finish. The workflow waits, and then runs the step again."""

    call: str = ""
    """The key of the call that waits."""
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
    """What the task does next. "attempts" means best of N, and "input" means waiting for a person."""
    usage: Usage = Usage()
    call: NextCall | None = None
    handoffs: int = 0
    """How many handoffs the task has had so far."""
    question: Question | None = None
    warnings: list[str] = []
    failure: Failure | None = None
    needs_sandbox: bool = False
    """The task will need a sandbox soon, so one can start while the next step runs."""
    unsaved: bool = False
    """The sandbox may hold more than the checkpoint does."""
    processes_alive: bool = False

    # The fields below are not in the checkpoint. The activity adds them.
    worker: str | None = None
    """The worker that now has the task's session. None if the holder has not changed."""
    sandbox: SandboxStatus | None = None
    needs_restore: bool = False
    """Whether the sandbox that was just started still has to be given the checkpoint's files."""
    release_pauses: bool = False
    """Set by a save if releasing the sandbox would only pause it, so that its processes survive."""
    leaves_sandbox: bool = False
    """The agent that now takes over cannot use the sandbox."""
    must_finish: bool = False
    """The next call is under way and cannot be dropped, so a pause comes after it."""
    asks: list[Approval] = []
    """The approvals that the workflow has to open before the step can run."""
    wait: Wait | None = None
    overflowed: bool = False
    """Whether the model's server has refused the conversation as too long."""


def next_step(last: StepResult, has_unread: bool = False) -> StepName | None:
    """The one rule for which step comes next. The workflow follows it, and a session's early start too.

    Returns None if the task has ended, or has to wait for a person's message.
    """
    if last.next == "tool":
        return "run_tool"  # A reply's calls get their results before anything else enters the conversation.
    if has_unread:
        return "read_messages"
    return _STEP_FOR.get(last.next)


class StepInput(Wire):
    """An activity's input: go on from checkpoint `after`."""

    # Unknown fields are kept, so that the activity can pass the step to a newer worker.
    model_config = ConfigDict(extra="allow")

    task: str
    after: int
    store: str = ""
    """The first characters of the id of the task's store. A worker with another store passes the step on."""
    holder: str | None = None
    """The worker that has the task's session."""
    tries: int = 0
    """How many activity attempts this step has used in earlier activities, which the workflow replaced."""
    hold: bool = False
    """Whether the next step must not start early, as when a pause or a message is waiting.

    This has nothing to do with `holder`.
    """
    interrupt: bool = False
    """A person has interrupted the task, so the step stops what it is doing and starts nothing new."""

    decision: Decided | None = None
    """A person's decision on the step's call, if the call needed approval."""
    tool_version: str | None = None
    """A hash of the tool's name and parameters as they were when approval was asked for."""
    waited: bool = False
    """Whether the step has run before and returned a `Wait`."""
    timed_out: bool = False
    """Whether the time that the call was waiting for has come."""
    children: list[Child] = []
    """The child tasks that the step was waiting for, with how they ended. For `end_task`, all children."""
    overflowed: bool = False
    """For a compaction, whether the model's server has refused the conversation as too long."""
    state: State = "running"
    """For `end_task`, how the task has ended. Every other step has "running"."""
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
    """The input of the activity `begin_task`."""

    task: str
    input: TaskInput
    run: str
    """The run's original id, which stays the same when the workflow is reset in Temporal."""
    hold: bool = False
    """Whether a pause or a message is already waiting, so that the first step must not start early."""


class Begun(Wire):
    """The result of the activity `begin_task`."""

    result: StepResult
    options: Options
    title: str
    labels: dict[str, str] = {}
    parent: str | None = None
    root: str | None = None
    task_queue: str | None = None
    """The queue of the task's project, if the workflow has to move there."""
    unread: bool = False
    """Whether the store has messages that the model has not read yet."""
    children: list[Child] = []

    # These three are carried over when this run replaces the run of an older release.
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
    """The input of the activity `vet_edit`: the arguments that an approver has given a call."""

    task: str
    store: str
    call: str
    arguments: dict[str, Any]


class Shared(Wire):
    """State that several parts of a workflow refer to at once, so it is changed in place."""

    def become(self, other: Self) -> None:
        for name, value in other:
            setattr(self, name, value)


class Inbox(Shared):
    """What people have sent. The root workflow owns it, and sends each child the part that concerns it."""

    received: int = 0
    """How many messages and events have come. Their content goes from history straight to the store."""
    stored: int = 0
    """How many of the received messages and events have been copied to the store."""
    interrupted: int = 0
    """The value that `received` had just after the latest interrupt came."""
    decisions: dict[str, Decided] = {}
    """People's decisions, by the id of the approval."""
    paused: bool = False
    parent_paused: bool = False
    """In a child task, whether its parent was paused when it last sent its inbox.

    The child follows only a change in this value, so that a pause sent to the child itself stays in force.
    """
    hand_back: bool = False
    """The root's history is full, so the handoff should return before its next step."""


class ChildReport(Wire):
    """A child task's state, and what the child or its own children need from a person."""

    child: Child
    approvals: list[Approval] = []
    question: Question | None = None
    asked_at: datetime | None = None
    """When the parent first heard of `question`."""


class RunState(Shared):
    """What the task is doing. The workflow that runs the loop owns this; a handoff reports it to the root."""

    task: str
    last: StepResult
    options: Options
    labels: dict[str, str] = {}
    root: str | None = None
    """In a sub-agent or an attempt, the task that takes its decisions."""

    asked: list[Approval] = []
    """The approvals whose calls have yet to run. Some may already be decided."""
    read: int = 0
    """The value that `Inbox.received` had when messages were last read."""
    polled: int = 0
    """How many messages and events were stored when the waiting call last ran. A new one runs it again."""
    deadline: tuple[str, datetime] | None = None
    """The key of the waiting call, and the time at which its wait ends."""
    children: dict[str, ChildReport] = {}
    batch: list[str] = []
    """The ids of the child tasks that the last reply started, or of the attempts of best of N."""

    sandbox: SandboxStatus | None = None
    holder: str | None = None
    """The worker that has the task's session."""
    pinned: bool = False
    """Whether steps go to the holder's own queue. It is set once a step has reached another worker."""
    paused: bool = False
    """Whether the loop has really stopped for a pause. `Inbox.paused` says only that one was asked for."""
    doing: str | None = None


class ContinueState(Wire):
    """All that crosses continue-as-new, or passes to a handoff."""

    state: RunState
    inbox: Inbox


def fairness_key(task: str) -> str:
    """The end of the task's id, because Temporal takes a key of at most 64 bytes."""
    return task.encode()[-64:].decode(errors="ignore")
