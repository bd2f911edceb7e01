"""The JSON that other services exchange with a task through Temporal."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    ValidationError,
)
from pydantic_core import to_json

TASK_WORKFLOW = "AgentTask"
AGENT_ATTRIBUTE = "OutlastAgent"
STATE_ATTRIBUTE = "OutlastState"
STATUS_MEMO = "status"
TITLE_MEMO = "title"

MAX_NESTING = 64
MAX_EDIT_BYTES = 30_000

State = Literal["running", "waiting", "paused", "completed", "failed", "cancelled"]


def check_nesting(arguments: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [arguments]
    for _ in range(MAX_NESTING):
        values = (value.values() if isinstance(value, dict) else value for value in level)
        level = [child for children in values for child in children if isinstance(child, dict | list)]
        if not level:
            return arguments
    raise ValueError(f"nested more than {MAX_NESTING} levels deep")


def check_edit(arguments: dict[str, Any]) -> dict[str, Any]:
    if len(to_json(check_nesting(arguments))) > MAX_EDIT_BYTES:
        raise ValueError(
            f"over the limit of {MAX_EDIT_BYTES:,} bytes; reject the call and say what to change"
        )
    return arguments


def explain(error: ValidationError) -> str:
    """What is wrong, in one line that does not repeat the input."""
    problems = error.errors(include_input=False)[:10]
    return "; ".join(f"{'.'.join(map(str, p['loc']))[:100] or 'body'}: {p['msg']}" for p in problems)


Arguments = Annotated[dict[str, Any], AfterValidator(check_edit)]
Name = Annotated[str, Field(max_length=200)]


class Input(BaseModel):
    """Unknown fields are refused: a misspelt `arguments` must not approve the unedited call."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Limits(Input):
    """What a task may use, over its whole chain of handoffs. Each is checked between steps."""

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


class TaskInput(Input):
    """The input of the workflow `AgentTask`."""

    prompt: str
    agent: Name | None = None
    files: dict[str, str] = {}
    """Text files for the workspace, by path."""
    limits: Limits = Limits()
    verify: str | None = None
    """A command that must pass before the task may complete."""

    stored: bool = False
    """Set by `Client`: the whole request is in the store, and `prompt` is only its preview."""
    say: Say | None = None
    """A message for a task that is resumed or forked."""


class Decision(Input):
    """The signal `decide`, and the update `submit_decision`."""

    approval: Name
    approved: StrictBool
    by: Name | None = None
    reason: Annotated[str, Field(max_length=4000)] | None = None
    arguments: Arguments | None = None
    """Arguments to run the call with, in place of the model's."""


class Decided(BaseModel):
    """The decision that stands."""

    approval: str
    approved: bool
    by: str | None = None
    reason: str | None = None
    arguments: dict[str, Any] | None = None
    at: datetime
    expired: bool = False


class Approval(BaseModel):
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


class Usage(BaseModel):
    turns: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0
    cost: float = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class Failure(BaseModel):
    kind: str
    message: str


class SandboxStatus(BaseModel):
    provider: str
    name: str
    started_at: datetime
    state: Literal["running", "released"] = "running"


class Retrying(BaseModel):
    what: str
    why: str
    attempt: int


class Status(BaseModel):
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


class Event(BaseModel):
    """The body of a webhook."""

    type: Literal["approval.opened", "approval.closed", "task.ended"]
    timestamp: datetime
    task: str
    approval: Approval | None = None
    decision: Decided | None = None
    """None for an approval that closed because its task ended."""
    status: Status | None = None
