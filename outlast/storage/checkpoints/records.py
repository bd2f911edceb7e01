"""What is stored of a task. Every release must read all that an earlier one wrote."""

from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from outlast.core.contracts import Decided, Failure, Limits, State, Usage
from outlast.core.conversation import Image, Message
from outlast.core.protocol import Next
from outlast.storage.checkpoints.manifest import Resolved, StoredMount
from outlast.storage.snapshots import Snapshot


def now() -> datetime:
    return datetime.now(UTC)


class Record(BaseModel):
    """A field with an alias is stored under the name that format 1 gave it."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Origin(Record):
    task: str
    step: int


class Request(Record):
    """What a task was asked to do."""

    task: str
    prompt: str
    agent: str | None = None
    limits: Limits = Limits()
    verify: str | None = None
    manifest: Resolved = Resolved()
    forked_from: Origin | None = None
    """The steps up to this one are that task's, and are read from there."""
    at: datetime = Field(default_factory=now)


class Pending(Record):
    """A call of the last reply that has no result yet."""

    source: Literal["call", "code", "verify"]
    index: int
    """Its place among the reply's tool calls, its code blocks, or the task's verify commands."""
    summary: str
    # How the call looked when the reply came. These only plan the work: it is screened again when it runs.
    in_sandbox: bool = False
    parallel: bool = False
    gated: bool = False


class Check(Record):
    command: str
    timeout_s: float
    rounds: int


class Transfer(Record):
    agent: str
    note: str


class TaskState(Record):
    """All that decides the next step."""

    agent: str
    next: Next
    nonce: str
    """Random, so that a task id that is used again, here or elsewhere, has other idempotency keys."""
    pending: tuple[Pending, ...] = ()
    reply_step: int = 0
    transfer: Transfer | None = None
    """A handoff that takes effect once the reply's other calls have their results."""
    handoffs: int = 0
    messages_read: int = Field(default=0, alias="heard")

    usage: Usage = Usage()
    limits: Limits = Limits()
    usage_at_handoff: Usage | None = None
    checks: tuple[Check, ...] = ()
    failed_checks: int = 0
    auto_replies: int = 0

    context_from: int = 0
    """The model's context is the messages of this step and all later ones."""
    context_tokens: int = 0
    """Its size up to the last reply, as the server counted it."""
    compactions: int = 0
    """Since the last reply."""
    refused_images: tuple[str, ...] = ()
    """The calls whose images the server would not take."""

    mounts: tuple[StoredMount, ...] = ()
    answer: tuple[Any] | None = None
    """The final result, boxed, since it may itself be null."""
    failure: Failure | None = None
    warnings: tuple[str, ...] = ()


class SandboxRecord(Record):
    """The sandbox that the task used last."""

    provider: str
    name: str
    """Empty in a fork, until it has a sandbox of its own."""
    profile: str
    """A hash of its configuration. An agent with another one gets a new sandbox."""
    started_at: datetime
    guest_id: str = Field(alias="boot")
    workspace_token: str | None = Field(default=None, alias="stamp")
    """The proof that the guest must give. None if the sandbox is not to be used again."""
    step: int
    """The step whose workspace it holds."""
    workspace: str
    """That workspace's id."""
    is_new: bool = False
    """That step was its first."""
    set_up: tuple[str, ...] = ()
    """The setups whose changes to the workspace are in a checkpoint, so that later sandboxes undo them."""


class CallRecord(Record):
    """What became of a call."""

    key: str
    tool: str
    outcome: Literal["ran", "refused", "rejected", "unknown"]
    decision: Decided | None = None
    """With `arguments` if the approver edited them. Otherwise the reply's own ran."""


class Checkpoint(Record):
    task: str
    step: int
    kind: Literal["start", "resume", "model", "tool", "message", "compaction"]
    agent: str
    """The agent that made this step."""
    summary: str
    messages: tuple[Message, ...] = ()
    """What the step adds to the conversation. For a compaction, the whole new context."""
    workspace: Snapshot = Snapshot()
    state: TaskState
    sandbox: SandboxRecord | None = None
    call: CallRecord | None = None
    run: str | None = None
    """The workflow run that started or resumed the task here."""
    at: datetime = Field(default_factory=now)


class CallStarted(Record):
    """Says that a call with effects outside the workspace is about to start."""

    owner: str
    """Who alone may start it, unless it is idempotent."""
    decision: Decided | None = None
    """Kept here too, since the run may end before the call's checkpoint is written."""


class CallResult(Record):
    """A call's outcome, on its way into a checkpoint."""

    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()
    notices: tuple[str, ...] = ()
    outcome: Literal["ran", "refused", "rejected", "unknown"] = "ran"
    workspace: Snapshot | None = None
    sandbox: SandboxRecord | None = None
    transfer: Transfer | None = None
    decision: Decided | None = None
    warnings: tuple[str, ...] = ()
    final: bool = False
    """The `after` hooks have run; do not run them again."""


class StoredMessage(Record):
    text: str
    by: str | None = None


class End(Record):
    """How a run of the task ended. A later checkpoint, from `resume`, makes it history."""

    state: State
    error: Failure | None = None
    warnings: tuple[str, ...] = ()
    at: datetime = Field(default_factory=now)


class Live(Record):
    """The latest output of a step that is under way."""

    step: int
    attempt: str
    offset: int
    """How many characters of this attempt's output came before `text`."""
    text: str
