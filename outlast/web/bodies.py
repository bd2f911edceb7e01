"""The JSON of requests and responses, beyond the contracts and the client's own types."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, StrictBool, field_validator
from pydantic_core import from_json

from outlast.client import LogEntry, OpenApproval, OpenQuestion, TaskSummary
from outlast.client.log import Part
from outlast.core.contracts import (
    MAX_ATTEMPTS,
    Arguments,
    Decided,
    Failure,
    Id,
    Input,
    Labels,
    Limits,
    Name,
    State,
)
from outlast.core.conversation import Message, Reply, ToolResult, UserMessage
from outlast.core.text import clip
from outlast.storage.checkpoints.records import Origin
from outlast.storage.snapshots import FileDiff
from outlast.web.markdown import Element, parse
from outlast.web.roles import Role

Markdown = list[Element | str] | None


Attempts = Annotated[int, Field(ge=1, le=MAX_ATTEMPTS, description="The first that passes `verify` is kept.")]


class Start(Input):
    prompt: str
    agent: Name | None = None
    id: str | None = Field(default=None, description="The same request under the same id starts nothing new.")
    limits: Limits | None = None
    verify: str | None = Field(default=None, description="A command that must pass before it may complete.")
    attempts: Attempts = 1
    labels: Labels = Field(default={})
    context: Any = Field(default=None, description="JSON that tools read as `ctx.context`.")


class Choices(Input):
    """What a person chose for an uploaded folder. The paths are within it."""

    include: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()


class Sifted(BaseModel):
    left_out: list[str] = Field(description="The files that would not be attached.")
    missing: list[str] = Field(description="Folders that git tracks, and of which no file was named.")


class Fork(Input):
    step: NonNegativeInt
    say: str | None = None
    agent: Name | None = None
    model: str | None = Field(default=None, description="Another model of the agent's server.")
    id: str | None = Field(default=None, description="The new task's id.")
    limits: Limits | None = None
    verify: str | None = None
    attempts: Attempts = 1


class Resume(Input):
    message: str | None = None
    message_id: Id | None = None
    agent: Name | None = None
    limits: Limits | None = None


class Text(Input):
    text: str = Field(description="Empty text lets a task that waits for input go on as it would have.")
    id: Id | None = Field(default=None, description="A message with an id counts once, however often sent.")


class NewMessage(Text):
    answers: StrictBool = Field(default=True, description="If a question is open, this is its answer.")
    interrupt: StrictBool = Field(default=False, description="First stop the reply or command under way.")


class Answer(Text):
    question: Id = Field(description="The id of the question.")


class DecisionBody(Input):
    """A decision. Who made it is the name of the request's token."""

    approval: Name
    approved: StrictBool
    reason: Annotated[str, Field(max_length=4000)] | None = None
    arguments: Arguments | None = Field(default=None, description="To run in place of the model's.")
    id: Id | None = Field(default=None, description="Lets `/api/task/decision` tell if this one was refused.")

    @field_validator("arguments")
    @classmethod
    def _is_json(cls, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
        json.dumps(arguments, allow_nan=False)  # Python reads 1e999 as infinity, which would run as null.
        return arguments


class Started(BaseModel):
    id: str


class DecisionOutcome(BaseModel):
    decision: Decided | None = Field(description="Null if no worker has taken it up yet.")


class ApprovalFate(DecisionOutcome):
    edit_json: str | None = Field(description="The approver's arguments, as JSON text.")
    refusal: Failure | None = Field(
        description="The approval closed undecided, or the edit that was asked about is bad."
    )


class GivenAnswer(BaseModel):
    id: str | None
    by: str | None
    text: str


class AlreadyDecided(Failure):
    decision: Decided = Field(description="The decision that won.")


class ApprovalBody(OpenApproval):
    arguments_json: dict[str, str] = Field(
        description="Each argument as JSON text, for readers that would round a large number."
    )

    @classmethod
    def of(cls, approval: OpenApproval) -> Self:
        exact = {name: _json(value) for name, value in approval.arguments.items()}
        return cls(**dict(approval), arguments_json=exact)


class QuestionBody(OpenQuestion):
    markdown: Markdown

    @classmethod
    def of(cls, question: OpenQuestion) -> Self:
        return cls(**dict(question), markdown=parse(question.text))


class InboxBody(BaseModel):
    approvals: list[ApprovalBody] = Field(description="Requests for network access are among them.")
    questions: list[QuestionBody]
    total: int = Field(description="How many of both there are, whatever `limit` left out.")
    labels: list[str] = Field(description="Of all tasks that wait, as `KEY=VALUE`.")


class Board(BaseModel):
    tasks: list[TaskSummary]
    total: int = Field(description="How many match, whatever `offset` and `limit` left out.")
    counts: dict[State, int] = Field(description="How many match in each state, whichever was asked for.")
    agents: list[str] = Field(description="Of all tasks.")
    labels: list[str] = Field(description="The most used of all tasks, as `KEY=VALUE`.")


class PartBody(Part):
    markdown: Markdown = Field(default=None, description="A reply's text, unless it is too long.")


class DescriptionBody(BaseModel):
    title: str
    outcome: str
    parts: list[PartBody]

    @classmethod
    def of(cls, entry: LogEntry) -> Self:
        described = entry.describe()
        parts = [
            PartBody(**dict(part), markdown=parse(part.text) if part.kind == "reply" else None)
            for part in described.parts
        ]
        return cls(title=described.title, outcome=described.outcome, parts=parts)


class StepBody(LogEntry):
    clipped: bool = Field(default=False, description="Text or images were left out, as `clip` asked.")
    edit_json: str | None = Field(default=None, description="The approver's arguments, as JSON text.")
    markdown: Markdown = Field(default=None, description="The reply's text, if asked for and not too long.")
    kept: str | None = Field(default=None, description="The attempt whose work this step took.")
    description: DescriptionBody | None = Field(default=None, description="What `outlast log` shows.")

    @classmethod
    def of(cls, entry: LogEntry, limit: int | None, markdown: bool, described: bool) -> Self:
        messages = [_clipped(message, limit) for message in entry.messages] if limit else entry.messages
        body = cls(
            **dict(entry) | {"messages": messages},
            clipped=messages != entry.messages,
            edit_json=edit_json(entry.call.decision if entry.call else None),
            kept=kept_attempt(entry.kind, entry.summary),
        )
        if markdown and (reply := next((each for each in entry.messages if each.role == "assistant"), None)):
            body.markdown = parse(reply.text)
        if described:
            body.description, body.messages = DescriptionBody.of(body), []
        return body


class Handoff(BaseModel):
    step: int
    giver: str
    taker: str


class Outline(BaseModel):
    title: str = Field(description="The start of its prompt.")
    forked_from: Origin | None
    handoffs: list[Handoff] = Field(description="Its own, without those from before a fork.")
    notices: list[str] = Field(description="Such as which of its attachments were left out.")
    limits: Limits
    higher_limits: Limits = Field(description="With these, a task that a limit has ended can go on.")
    past_warnings: list[str] = Field(description="The status's warnings of conflicts that are resolved.")
    result: Markdown = Field(description="A result that is text, and not too long.")
    unfinished_output: str = Field(description="Of the step that the task's end cut short.")


class Relative(BaseModel):
    id: str
    relation: Literal["sub-agent", "attempt", "fork"] | None = Field(
        default=None, description="To the task above it."
    )
    step: int | None = Field(default=None, description="The step of that task at which it was forked.")
    message: str | None = Field(default=None, description="The start of a fork's first message.")
    markdown: Markdown = Field(default=None, description="The reply's text, if asked for and not too long.")
    kept: str | None = Field(default=None, description="For an attempt: the one of its round that won.")
    reason: str | None = Field(default=None, description="Why an attempt that has ended did not win.")
    task: TaskSummary | None = Field(default=None, description="Null if it stands alone, or is not listed.")
    children: list["Relative"] = []


class FileChange(FileDiff, frozen=True):
    added: int
    removed: int = Field(description="Both count lines.")


class ChangedFiles(BaseModel):
    files: list[FileChange]
    total: int = Field(description="How many files changed, whatever `limit` left out.")
    left_out: int = Field(default=0, description="How many more `all` would show.")
    folders: list[str] = Field(default=[], description="The attached folders that have changes.")
    since: int = 0
    step: int = 0


class File(BaseModel):
    path: str = Field(description="Bytes that are not UTF-8 are shown as `\\xNN`.")
    quoted: str = Field(description="The exact path, percent-encoded for a query.")
    kind: str = Field(description="Such as `file`, `dir` or `symlink`. Only a `file` can be downloaded.")
    size: int
    target: str | None = Field(description="Where a symlink points.")


class Files(BaseModel):
    files: list[File]
    total: int
    step: int


class SessionKey(BaseModel):
    key: str = Field(description="Good as a bearer token until it expires.")


class Ticket(BaseModel):
    url: str = Field(description="Downloads that one thing, for a minute, with no other token.")


class About(BaseModel):
    name: str = Field(description="The name of the request's token.")
    role: Role
    temporal_ui: str | None = Field(description="A task's page is at this address plus `/` and its id.")
    max_upload_bytes: int
    currency: str


class Workers(BaseModel):
    polling: bool


class Attention(BaseModel):
    waiting: int = Field(description="How many approvals and questions are open.")
    has_worker: bool


def edit_json(decision: Decided | None) -> str | None:
    is_edited = decision and decision.approved and decision.arguments is not None
    return _json(decision.arguments) if decision and is_edited else None


def kept_attempt(kind: str, summary: str) -> str | None:
    """The id of the winning attempt, which only the summary of an `attempts` step records."""
    return summary.removeprefix("kept ") if kind == "attempts" else None


def _json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _clipped_arguments(arguments: str, limit: int) -> str:
    """Clip the strings inside the JSON if that is enough, so that the desk can still parse the arguments."""
    if len(arguments) <= limit:
        return arguments
    with suppress(ValueError, AttributeError):
        pairs = from_json(arguments).items()
        arguments = json.dumps(
            {name: clip(v, limit) if isinstance(v, str) else v for name, v in pairs}, ensure_ascii=False
        )
    return clip(arguments, 4 * limit)


def _clipped(message: Message, limit: int) -> Message:
    changes: dict[str, object] = {"text": clip(message.text, limit)}
    if isinstance(message, Reply):
        changes["calls"] = tuple(
            call.model_copy(update={"arguments": _clipped_arguments(call.arguments, limit)})
            for call in message.calls
        )
    if isinstance(message, ToolResult):
        changes["images"] = ()
    if isinstance(message, UserMessage):
        changes["media"] = tuple(file.model_copy(update={"base64": ""}) for file in message.media)
    return message.model_copy(update=changes)
