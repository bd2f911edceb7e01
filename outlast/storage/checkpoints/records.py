"""The base of all stored records, and those that lie beside a task's checkpoints.

Every release must read all that an earlier one wrote, here as in `checkpoint.py` and `state.py`.
"""

from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from outlast.core.contracts import Approval, Child, Decided, Failure, GitSource, Limits, State, Usage
from outlast.core.media import Media
from outlast.storage.checkpoints.manifest import Resolved
from outlast.storage.snapshots import Snapshot


def now() -> datetime:
    return datetime.now(UTC)


class Record(BaseModel):
    """The base of all stored records. A field with an alias is stored under its name from format 1.

    Unknown fields are refused, or an older release would drop them from the next checkpoint.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Origin(Record):
    task: str
    step: int


class Request(Record):
    """What a task was asked to do."""

    task: str
    prompt: str
    media: str | None = None
    """The name of the stored text that holds the prompt's images and PDFs."""
    agent: str | None = None
    limits: Limits = Limits()
    verify: str | None = None
    manifest: Resolved = Resolved()
    git: GitSource | None = None
    forked_from: Origin | None = None
    """For a fork, the task and step that it began from. Steps up to that one are read from that task."""
    workspaces: tuple[Origin, ...] = ()
    """The other tasks' workspaces that this task starts from. Several are merged."""
    context: Any = None
    labels: dict[str, str] = {}
    attempts: int = 1
    """The N of best of N."""
    parent: str | None = None
    """For a sub-agent or an attempt, the task that started it."""
    root: str | None = None
    """For a sub-agent or an attempt, the ancestor that has no parent."""
    depth: int = 0
    """How many levels of sub-agents lie between the root and this task, counting this one."""
    task_queue: str | None = None
    first_message: str | None = None
    """A hash of the message that a fork was made with."""
    model: str | None = None
    """The model that a fork's agent uses in place of its own."""
    at: datetime = Field(default_factory=now)


class StoredCharges(Record):
    """Model requests after a checkpoint that gave no checkpoint of their own."""

    usage: Usage = Usage()
    broken_replies: int = 0


class CallStarted(Record):
    """A mark: it says that a call with effects outside the workspace is about to start."""

    owner: str
    """The worker's session or the guest that may start the call.

    Others may only if the call is idempotent.
    """
    decision: Decided | None = None
    """The call's approval. It is kept here too, since the run may end before the call's checkpoint."""


class Incoming(Record):
    """Changes to files that were made outside a task. They are merged when the message with them is read."""

    base: Snapshot
    files: Snapshot
    """`base` with the changes made. The task, or one that it was forked from, has stored both snapshots."""
    at: str = ""
    """Only changes at this path of the workspace count."""
    source: str | None = None
    number: int = 0
    """Changes from one `source` are numbered from 1. A task merges each number once."""


class StoredMessage(Record):
    """A person's message, or an event with its data as JSON."""

    text: str
    media: tuple[Media, ...] = ()
    by: str | None = None
    id: str | None = None
    reply_to: str | None = None
    """The id of the question that the message answers."""
    merge: tuple[Incoming, ...] | None = None
    interrupts: bool = False
    """Whether the message came with an interrupt, a resume or a fork. If so, pending calls are not run."""


class MessageId(Record):
    """Which entry of a message log stands for an id."""

    number: int


class Upgrade(Record):
    """What only the history of an older release's run knew, for the run that replaces it."""

    approvals: tuple[Approval, ...] = ()
    decisions: tuple[Decided, ...] = ()
    paused: bool = False


class StoredDecision(Record):
    decision: Decided


class End(Record):
    """How a run of the task ended. It no longer counts once `resume` has added a later checkpoint."""

    state: State
    error: Failure | None = None
    warnings: tuple[str, ...] = ()
    children: tuple[Child, ...] = ()
    children_usage: Usage = Usage()
    """What the child tasks used that were not merged before the end.

    A resume counts it when it merges them.
    """
    at: datetime = Field(default_factory=now)


class Live(Record):
    """The latest output of a step that is under way."""

    step: int
    attempt: str
    """A random id for the activity attempt, so that a watcher sees when the output starts again."""
    offset: int
    """How many characters of that activity attempt's output came before `text`."""
    text: str
