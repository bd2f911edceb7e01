"""What a client reads about tasks, beside their status."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from outlast.client.log import LogEntry
from outlast.core.contracts import Approval, Question, State, Status


class TaskSummary(BaseModel):
    id: str
    state: State
    agent: str | None = None
    title: str = ""
    """The start of the task's prompt."""
    started_at: datetime
    ended_at: datetime | None
    approvals: int = 0
    question: bool = False
    """Whether the task waits for a person's answer."""
    labels: dict[str, str] = {}
    parent: str | None = None
    """The task whose sub-agent or attempt this is."""

    def has(self, labels: Mapping[str, str] | None) -> bool:
        return not labels or labels.items() <= self.labels.items()


class OpenApproval(Approval):
    task: str
    title: str = ""
    """The start of the task's prompt."""
    root: str | None = None
    """If the task is a sub-agent or an attempt, the task that a person started."""
    paused: bool = False
    """The task is paused, so it acts on a decision only once it is resumed."""


class OpenQuestion(Question):
    agent: str | None
    title: str
    root: str | None = None
    """If the task is a sub-agent or an attempt, the task that a person started."""
    paused: bool = False
    """Whether the task is paused, as for an `OpenApproval`."""


class PendingAction(BaseModel):
    """Something that was accepted for a task, and has yet to take effect."""

    action: Literal["start", "say", "decide", "pause", "resume", "cancel"]
    """`start` also stands for a fork, and for resuming a task that had ended."""
    id: str | None = None
    """The id of the message or the decision."""
    by: str | None = None
    text: str = ""
    """A message, cut short if it is long. For a decision, `approve` or `reject`."""
    answers: str | None = None
    """The id of the approval that is decided, or of the question that is answered."""


class Output(BaseModel):
    """Text of a step that is under way. The step's `LogEntry` has the final text."""

    type: Literal["output"] = "output"
    step: int
    text: str
    restart: bool = False
    """Drop what came before for this step: the step is being tried again, or some output was missed."""


class StatusChange(BaseModel):
    type: Literal["status"] = "status"
    status: Status


Update = LogEntry | Output | StatusChange
