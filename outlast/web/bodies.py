"""The JSON of requests and responses, beyond the contracts and the client's own types."""

import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, StrictBool, field_validator

from outlast.client import LogEntry, OpenApproval
from outlast.core.contracts import Arguments, Decided, Failure, Input, Limits, Name
from outlast.core.conversation import Message, Reply, ToolResult
from outlast.core.text import clip
from outlast.storage.checkpoints.records import Origin
from outlast.storage.snapshots import FileDiff


class Start(Input):
    prompt: str
    agent: Name | None = None
    id: str | None = Field(default=None, description="An id that was used before starts nothing new.")
    limits: Limits | None = None
    verify: str | None = Field(default=None, description="A command that must pass before it may complete.")


class Fork(Input):
    step: NonNegativeInt
    say: str | None = None
    agent: Name | None = None
    id: str | None = Field(default=None, description="The new task's id.")
    limits: Limits | None = None


class Resume(Input):
    message: str | None = None
    agent: Name | None = None
    limits: Limits | None = None


class Text(Input):
    text: str = Field(description="Empty text lets a task that waits for input go on as it would have.")


class Verdict(Input):
    """A decision. Who made it is the name of the request's token."""

    approval: Name
    approved: StrictBool
    reason: Annotated[str, Field(max_length=4000)] | None = None
    arguments: Arguments | None = Field(default=None, description="To run in place of the model's.")

    @field_validator("arguments")
    @classmethod
    def _is_json(cls, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
        json.dumps(arguments, allow_nan=False)  # Python reads 1e999 as infinity, which would run as null.
        return arguments


class Started(BaseModel):
    id: str


class DecisionOutcome(BaseModel):
    decision: Decided | None = Field(description="Null if no worker has taken it up yet.")


class AlreadyDecided(Failure):
    decision: Decided = Field(description="The decision that stands.")


class Question(OpenApproval):
    """An open approval."""

    arguments_json: dict[str, str] = Field(
        description="Each argument as JSON text, for readers that would round a large number."
    )

    @classmethod
    def of(cls, approval: OpenApproval) -> Self:
        exact = {name: _json(value) for name, value in approval.arguments.items()}
        return cls(**dict(approval), arguments_json=exact)


class StepBody(LogEntry):
    clipped: bool = Field(default=False, description="Text or images were left out, as `clip` asked.")
    edit_json: str | None = Field(default=None, description="The approver's arguments, as JSON text.")

    @classmethod
    def of(cls, entry: LogEntry, limit: int | None) -> Self:
        messages = [_clipped(message, limit) for message in entry.messages] if limit else entry.messages
        edit = entry.call.decision.arguments if entry.call and entry.call.decision else None
        return cls(
            **dict(entry) | {"messages": messages},
            clipped=messages != entry.messages,
            edit_json=None if edit is None else _json(edit),
        )


class Handoff(BaseModel):
    step: int
    giver: str
    taker: str


class Outline(BaseModel):
    title: str = Field(description="The start of its prompt.")
    forked_from: Origin | None
    handoffs: list[Handoff] = Field(description="Its own, without those from before a fork.")


class Changes(BaseModel):
    files: list[FileDiff]
    total: int = Field(description="How many files changed, whatever `limit` left out.")


class File(BaseModel):
    path: str = Field(description="Bytes that are not UTF-8 are shown as `\\xNN`.")
    quoted: str = Field(description="The exact path, percent-encoded for a query.")
    kind: str = Field(description="Such as `file`, `dir` or `symlink`. Only a `file` can be downloaded.")
    size: int
    target: str | None = Field(description="Where a symlink points.")


class Files(BaseModel):
    files: list[File]
    total: int


class Session(BaseModel):
    key: str = Field(description="Good as a bearer token until it expires.")


class Ticket(BaseModel):
    url: str = Field(description="Downloads that one file, for a minute, with no other token.")


class About(BaseModel):
    name: str = Field(description="The name of the request's token.")
    temporal_ui: str | None = Field(description="A task's page is at this address plus `/` and its id.")
    max_upload_bytes: int


class Workers(BaseModel):
    polling: bool


def _json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _clipped(message: Message, limit: int) -> Message:
    changes: dict[str, object] = {"text": clip(message.text, limit)}
    if isinstance(message, Reply):
        changes["calls"] = tuple(
            call.model_copy(update={"arguments": clip(call.arguments, limit)}) for call in message.calls
        )
    if isinstance(message, ToolResult):
        changes["images"] = ()
    return message.model_copy(update=changes)
