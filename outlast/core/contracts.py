"""The JSON that other services exchange with a task through Temporal."""

import json
import operator
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticSerializationError, from_json, to_json

TASK_WORKFLOW = "AgentTask"
AGENT_ATTRIBUTE = "OutlastAgent"
STATE_ATTRIBUTE = "OutlastState"
STATUS_MEMO = "status"
TITLE_MEMO = "title"
LABELS_MEMO = "labels"
PARENT_MEMO = "parent"

MAX_NESTING = 64
MAX_EDIT_BYTES = 30_000
MAX_CONTEXT_BYTES = 32_000
MAX_ID_BYTES = 200
MAX_ATTEMPTS = 16
TOO_DEEP = "[JSON that is nested too deeply to be read]"

State = Literal["running", "waiting", "paused", "completed", "failed", "cancelled"]


def check_nesting(arguments: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [arguments]
    for _ in range(MAX_NESTING):
        values = (value.values() if isinstance(value, dict) else value for value in level)
        level = [child for children in values for child in children if isinstance(child, dict | list)]
        if not level:
            return arguments
    raise ValueError(f"nested more than {MAX_NESTING} levels deep")


def as_received(body: Any) -> Any:
    """What a task makes of the JSON that another service sent it through Temporal.

    A lone surrogate becomes `?`. JavaScript and Java send one when they cut a text inside an emoji.
    A body that is nested too deeply to be passed on becomes `TOO_DEEP`, which no contract accepts.
    """
    try:
        return from_json(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
    except (RecursionError, ValueError):
        return TOO_DEEP
    except TypeError:  # The body was not JSON at all, which validating it will say.
        return body


def plain_json(value: Any) -> Any:
    """`value` as its receiver will get it. NaN and infinity are refused, since they would arrive as null."""
    check_nesting({"value": value})
    try:
        return from_json(to_json(value), allow_inf_nan=False)
    except (PydanticSerializationError, ValueError) as error:
        raise ValueError(f"not JSON ({error})") from None


def check_edit(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(plain_json(arguments))
    if len(to_json(arguments)) > MAX_EDIT_BYTES:
        raise ValueError(
            f"over the limit of {MAX_EDIT_BYTES:,} bytes; reject the call and say what to change"
        )
    return arguments


def check_context(context: Any) -> Any:
    context = plain_json(context)
    if len(to_json(context)) > MAX_CONTEXT_BYTES:
        raise ValueError(f"over the limit of {MAX_CONTEXT_BYTES:,} bytes; attach it as a file")
    return context


def is_task_id(text: str) -> bool:
    return bool(text) and text.isprintable() and len(text.encode()) <= MAX_ID_BYTES


def explain(error: ValidationError) -> str:
    """What is wrong, in one line that does not repeat the input."""
    problems = error.errors(include_input=False)[:10]
    return "; ".join(f"{'.'.join(map(str, p['loc']))[:100] or 'body'}: {p['msg']}" for p in problems)


Arguments = Annotated[dict[str, Any], AfterValidator(check_edit)]
Name = Annotated[str, Field(max_length=200)]
Id = Annotated[str, Field(min_length=1, max_length=200)]
Labels = Annotated[dict[Annotated[str, Field(pattern=r"^[\w./-]{1,64}$")], Name], Field(max_length=32)]


class Input(BaseModel):
    """Unknown fields are refused: a misspelt `arguments` must not approve the unedited call."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Reported(BaseModel):
    """Keeps unknown fields, so that what a newer release reports passes through an older one whole."""

    model_config = ConfigDict(extra="allow")


class Limits(Input):
    """What a task may use, with its handoffs and sub-agents.

    Each limit is checked between steps, and also cuts short a reply that would run past it.
    """

    turns: PositiveInt | None = None
    """Model replies."""
    tokens: PositiveInt | None = None
    """Input and output together."""
    seconds: PositiveFloat | None = None
    """Time spent in steps. Waiting is free."""
    cost: PositiveFloat | None = None
    """Money, by the models' `prices`."""

    def updated(self, other: "Limits") -> "Limits":
        return self.model_copy(update=other.model_dump(exclude_none=True))


class Say(Input):
    """The signal `say`."""

    text: str
    """Empty text lets a task that waits for input go on as it would have."""
    by: Name | None = None
    stored: str | None = Field(default=None, pattern=r"^[0-9a-f]{64}$")
    """Set by `Client` when the whole text is in the store, under this hash."""
    id: Id | None = None
    """A message that is sent again with the same id is read once."""
    reply_to: Id | None = None
    """The question that this answers. By default, the one that is open when Temporal takes the signal."""
    interrupt: Annotated[StrictBool, Field(exclude_if=operator.not_)] = False
    """Stop the reply or the command under way. With empty text, the task then waits for a message."""


class SentEvent(Input):
    """The signal `event`, for the tool `wait_for_event`."""

    name: Id
    data: Any = None
    id: Id | None = None


class WorkspaceRef(Input):
    """The files of a task at a step. By default, at its last."""

    task: Id
    step: NonNegativeInt | None = None


class GitSource(Input):
    """A repository for the worker to clone. The agent must list it as `cloneable`."""

    url: Annotated[str, Field(min_length=1, max_length=2000)]
    ref: Name | None = None
    """A branch, a tag or a commit."""


class TaskInput(Input):
    """The input of the workflow `AgentTask`."""

    prompt: str
    agent: Name | None = None
    files: dict[str, str] = {}
    """Text files for the workspace, by path."""
    git: GitSource | None = None
    limits: Limits = Limits()
    verify: str | None = None
    """A command that must pass before the task may complete."""
    workspace: WorkspaceRef | Annotated[list[WorkspaceRef], Field(max_length=64)] | None = None
    """The files to start from. Several are merged; with an empty prompt, that is all that the task does."""
    context: Annotated[Any, AfterValidator(check_context)] = None
    """JSON that tools read as `ctx.context`."""
    labels: Labels = {}
    attempts: int = Field(default=1, ge=1, le=MAX_ATTEMPTS)
    """How many ways to try side by side. The first that passes `verify` is kept."""

    stored: bool = False
    """Set by `Client`: the whole request is in the store, and `prompt` is only its preview."""
    say: Say | None = None
    """A message for a task that is resumed or forked."""

    @property
    def workspaces(self) -> list[WorkspaceRef]:
        return [self.workspace] if isinstance(self.workspace, WorkspaceRef) else self.workspace or []


class Decision(Input):
    """The signal `decide`, and the update `submit_decision`."""

    approval: Name
    approved: StrictBool
    by: Name | None = None
    reason: Annotated[str, Field(max_length=4000)] | None = None
    arguments: Arguments | None = None
    """Arguments to run the call with, in place of the model's."""
    id: Id | None = None
    """Lets the sender ask what became of this very decision."""


class Decided(Reported):
    """The decision that stands."""

    approval: str
    approved: bool
    by: str | None = None
    reason: str | None = None
    arguments: dict[str, Any] | None = None
    at: datetime
    expired: bool = False


class Review(Reported):
    """A change that has been made, and is kept only if a person approves it."""

    step: int
    before: str
    after: str
    """The ids of the two snapshots."""
    paths: list[str]
    """The changed paths that need the review."""
    diff: str
    """Those paths first, and then the step's other changes. A binary or very large file is only named."""
    wrote_outside: bool = False
    """The step may have written outside the workspace, which a rejection does not undo."""


class Approval(Reported):
    id: str
    tool: str
    arguments: dict[str, Any]
    truncated: bool = False
    """Long arguments are cut short in Temporal. `Client` and `outlast approvals` give them whole."""
    agent: str
    call: str
    """The one call that this approval is for: `<step of its reply>.<its place in that reply>`."""
    opened_at: datetime
    expires_at: datetime | None = None
    task: str | None = None
    """The task that asks, which may be a sub-agent of the task that shows the approval."""
    notice: str | None = None
    """What the approver should know first, such as that background processes have been stopped."""
    tool_version: str | None = None
    """A hash of the tool as it was shown. If the tool has changed by the time it runs, it is asked again."""
    review: Annotated[Review | None, Field(exclude_if=operator.not_)] = None
    """Set if the approval is for a change, and not for a call. With `truncated`, it is cut short too."""


class Question(Reported):
    """What a task waits for a person to `say`."""

    id: str
    task: str
    kind: Literal["question", "go_on", "accept"] = "question"
    """The agent used `ask_user`, or its `human_input` holds back a reply or an answer."""
    text: str
    choices: list[str] = []


class Usage(Reported):
    turns: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0
    cost: float | None = 0
    """Null once a model with unknown prices has been used."""
    partial_cost: float = 0
    """While `cost` is null, the cost of the models whose prices are known."""

    @model_validator(mode="before")
    @classmethod
    def _tokens_are_not_free(cls, fields: Any) -> Any:
        """Stored records leave nulls out, so tokens without a `cost` mean an unknown cost, and not 0."""
        return {"cost": None} | fields if isinstance(fields, dict) and fields.get("input_tokens") else fields

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def towards(self, limit: str) -> float:
        """The amount that counts towards the field of `Limits` with this name."""
        amount: float | None = getattr(self, limit, 0)
        return self.partial_cost if amount is None else amount

    def __add__(self, other: "Usage") -> "Usage":
        sums = {name: round(self.towards(name) + other.towards(name), 9) for name, _ in (*self, *other)}
        if None in (self.cost, other.cost):
            return Usage.model_validate(sums | {"cost": None, "partial_cost": sums["cost"]})
        return Usage.model_validate(sums)

    def __sub__(self, earlier: "Usage") -> "Usage":
        """What has been used since an earlier total."""
        rest = {name: round(self.towards(name) - earlier.towards(name), 9) for name in Usage.model_fields}
        unpriced = {"cost": None, "partial_cost": rest["cost"]} if None in (self.cost, earlier.cost) else {}
        return Usage.model_validate(rest | unpriced)


class Failure(Reported):
    kind: str
    message: str


class Verdict(BaseModel):
    """The query `decision`. With neither field, the decision is still being checked."""

    decided: Decided | None = None
    refusal: Failure | None = None


class SandboxStatus(Reported):
    provider: str
    name: str
    started_at: datetime
    state: Literal["running", "released"] = "running"


class Retrying(BaseModel):
    what: str
    why: str
    attempt: int


class Child(Reported):
    """A sub-agent or an attempt. It is a task of its own."""

    id: str
    agent: str
    title: str
    kind: Literal["subagent", "attempt"] = "subagent"
    state: State = "running"
    error: Failure | None = None
    step: int | None = None
    """The step at which it completed."""

    def after_parents_end(self) -> "Child":
        is_open = self.state in ("running", "waiting", "paused")
        return self.model_copy(update={"state": "cancelled"}) if is_open else self


class Status(Reported):
    """The query `status`, and the workflow's result."""

    id: str
    state: State
    agent: str | None = None
    step: int = 0
    result: Any = None
    """The final answer: text, or JSON for an agent with a typed `output`."""
    result_truncated: bool = False
    """A long result is cut short in Temporal. `Client` and `outlast status` give it whole."""
    error: Failure | None = None
    approvals: list[Approval] = []
    awaiting_input: bool = False
    question: Question | None = None
    answer: Any = None
    """The answer that a person is asked to accept."""
    waiting_for: str | None = None
    """The time or the event that the agent waits for."""
    children: list[Child] = []
    """The latest hundred sub-agents and attempts."""
    root: str | None = None
    """For a sub-agent or an attempt at work, the task that takes its decisions."""
    workspace: WorkspaceRef | None = None
    """The task's files at `step`, in the form that another task takes as its `workspace`."""
    labels: dict[str, str] = {}
    usage: Usage = Usage()
    sandbox: SandboxStatus | None = None
    warnings: list[str] = []
    """The latest things that a person should know of, such as a call whose outcome is unknown."""
    doing: str | None = None
    retrying: Retrying | None = None
    """Filled in by `Client`, from Temporal's record of the pending activity."""

    @property
    def ended(self) -> bool:
        return self.state in ("completed", "failed", "cancelled")


class Event(Reported):
    """The body of a webhook."""

    type: Literal["approval.opened", "approval.closed", "question.opened", "question.closed", "task.ended"]
    timestamp: datetime
    task: str
    approval: Approval | None = None
    decision: Decided | None = None
    """None for an approval that closed because its task ended."""
    question: Question | None = None
    status: Status | None = None
