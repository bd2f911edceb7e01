"""What is stored of a task. Every release must read all that an earlier one wrote."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from outlast.core.contracts import Approval, Child, Decided, Failure, GitSource, Limits, State, Usage
from outlast.core.conversation import Image, Message, ProgramRequest, RelayOutcome, Workarounds
from outlast.core.media import Media
from outlast.core.protocol import Next
from outlast.storage.checkpoints.manifest import Resolved, StoredMount
from outlast.storage.snapshots import Snapshot

StepKind = Literal[
    "start", "resume", "model", "tool", "message", "compaction", "sandbox", "attempts", "usage"
]
PARENTS_EVENT = "\0"


def now() -> datetime:
    return datetime.now(UTC)


class Record(BaseModel):
    """A field with an alias is stored under the name that format 1 gave it.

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
    """The steps up to this one are that task's, and are read from there."""
    workspaces: tuple[Origin, ...] = ()
    """The files that it starts from, merged if they are several."""
    context: Any = None
    labels: dict[str, str] = {}
    attempts: int = 1
    parent: str | None = None
    """For a sub-agent or an attempt, the task that started it."""
    root: str | None = None
    """The first of its ancestors."""
    depth: int = 0
    task_queue: str | None = None
    first_message: str | None = None
    """A hash of the message that a fork was made with."""
    model: str | None = None
    """The model that a fork's agent uses in place of its own."""
    at: datetime = Field(default_factory=now)


class Pending(Record):
    """A call of the last reply that has no result yet."""

    source: Literal["call", "code", "verify", "harness"]
    index: int
    """Its place among the reply's tool calls, its code blocks, or the task's verify commands.
    For a harness's turn to run, the step that planned it."""
    summary: str
    # How the call looked when the reply came. These only plan the work: it is screened again when it runs.
    in_sandbox: bool = False
    parallel: bool = False
    gated: bool = False
    known: bool = False
    """The worker that got the reply had the tool, so a worker without it must pass the step on."""
    from_server: bool = False
    """The tool was on a server's list, so it may be gone by now for every worker."""


class Check(Record):
    command: str
    timeout_s: float
    rounds: int
    agent: str | None = None
    """The agent in whose sandbox it runs. By default, the one at work."""
    is_the_tasks: bool = False
    """It came with the task, and not with an agent."""


class EnvelopeRef(Record):
    """Where to find a model request's instructions, tools and options."""

    step: int
    digest: str


class Transfer(Record):
    agent: str
    note: str


class Ceiling(Record):
    """An agent's `ceiling`, as it binds one task."""

    limits: Limits
    whole_task: bool = False
    """It binds whichever agent is at work. Otherwise it binds only its own agent."""
    used_before: Usage = Usage()
    """What the task had used when that agent first took over, which does not count."""
    used_by_parents: Usage = Usage()
    """What had counted against it when this sub-agent or attempt began."""


class HarnessState(Record):
    """Where the program that runs an agent's loop has got to."""

    name: str
    phase: Literal["idle", "asking", "answered"] = "idle"
    """It has to be given a prompt; it waits on the stored request; or the reply to that is stored too."""
    session: str | None = None
    version: str | None = None
    model: str | None = None
    """The agent's, when the program was last started."""
    seen: int = 0
    """How many of the context's messages its session has."""
    starts: int = 0
    """How often it was started, or could not be, since the last reply."""
    approved: dict[int, Decided] = {}
    """The decisions on the last reply's built-in calls, by their place in it."""
    approved_at: int = 0


class Relayed(Record):
    """What passed between a harness and its model. A checkpoint holds only what its step changed of this."""

    request: ProgramRequest | None = None
    """The last request of the harness's conversation."""
    kept: int | None = None
    """If set, the request begins with so many items of the one before, and its null fields are that one's."""
    aside: ProgramRequest | None = None
    """A later request that is no part of the conversation, such as a command's."""
    reply: dict[str, Any] | None = None
    """The last reply, as its server sends it without streaming."""

    def then(self, change: "Relayed") -> "Relayed":
        request, earlier = change.request, self.request
        if request and earlier and change.kept is not None:
            fields = {k: earlier.fields[k] if each is None else each for k, each in request.fields.items()}
            conversation = earlier.conversation[: change.kept] + request.conversation
            request = request.model_copy(update={"fields": fields, "conversation": conversation})
        aside = change.aside or (None if request else self.aside)
        return Relayed(request=request or earlier, aside=aside, reply=change.reply or self.reply)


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
    answers: tuple[int, ...] = ()
    """The unread messages that `ask_user` has returned, which are not read a second time."""
    synced: dict[str, int] | None = None
    """For each source of `Incoming` changes, the number of the last that the workspace has."""
    events_read: dict[str, int] = {}
    """By the events' name. In an attempt, those of its parent have `PARENTS_EVENT` before the name."""
    attempts: int = 0
    """If set, this many forks try the rest of the task, and the first to complete is adopted."""
    attempt_round: int = 0
    """How often the attempts were given up, because a person had changed course."""
    resumed_at: int = 0
    """The step of the last resume or fork."""
    agent_since: datetime | None = None
    """The time of the last resume, fork or handoff."""
    project: str | None = None
    """On the embedded server, the project whose workers run the task."""

    models: dict[str, str] | None = None
    """By agent, the model that a fork has given it in place of its own."""

    usage: Usage = Usage()
    limits: Limits = Limits()
    ceilings: dict[str, Ceiling] | None = None
    """By the name of the agent."""
    turns_before: int = 0
    """The turns used before the latest follow-up, which gets the whole turn limit again."""
    usage_at_handoff: Usage | None = None
    checks: tuple[Check, ...] = ()
    tools: tuple[str, ...] = ()
    """The tools that any worker's app has listed for the agent at work, since it took over or was resumed."""
    protected: tuple[tuple[str, ...], ...] = ()
    """The `protect` globs of each agent that has held the task."""
    reviewers: tuple[str, ...] | None = None
    """The agents with a `review` that have held the task."""
    notices: tuple[str, ...] = ()
    """What happened between two calls. The model reads it with its next result."""
    failed_checks: int = 0
    auto_replies: int = 0

    harness: HarnessState | None = None
    envelope: EnvelopeRef | None = None
    """That of the last reply's request."""
    context_from: int = 0
    """The model's context is the messages of this step and all later ones."""
    context_tokens: int = 0
    """Its size up to the last reply, as the server counted it."""
    compactions: int = 0
    """Since the last reply."""
    workarounds: dict[str, Workarounds] = {}
    """By API, server and model."""
    refused_images: tuple[str, ...] = ()
    """Format 1's forerunner of `workarounds`. Unused: the server just refuses those images once more."""
    failing_calls: dict[str, int] = {}
    """How often each call, by a hash, has failed since the last one that worked."""

    mounts: tuple[StoredMount, ...] = ()
    manifests_added: tuple[str, ...] | None = None
    """The agents, after the first, whose manifests have been added to the workspace."""
    granted_hosts: tuple[str, ...] = ()
    """What people have approved through `request_network`."""
    answer: tuple[Any] | None = None
    """The final result, boxed, since it may itself be null."""
    failure: Failure | None = None
    warnings: tuple[str, ...] = ()

    @property
    def sandbox_agent(self) -> str:
        """The agent whose sandbox the next call needs, so that a check gets no later agent's secrets."""
        if self.pending and self.pending[0].source == "verify":
            return self.checks[self.pending[0].index].agent or self.agent
        return self.agent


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
    """The proof that the guest must give. None if the sandbox is retired."""
    step: int
    """The step whose workspace it holds."""
    workspace: str
    """That workspace's id."""
    is_new: bool = False
    """That step was its first."""
    set_up: tuple[str, ...] = ()
    """The setups whose changes to the workspace are in a checkpoint, so that later sandboxes undo them."""
    processes_alive: bool = False
    temporary_files: bool = False
    """Whether the temporary directories may differ from `temporary`."""
    temporary: dict[str, Snapshot] = {}
    """The temporary directories as they were last saved, by path."""
    home_key: str | None = None
    """Names the secrets of the agent whose home the checkpoint has. None in format 1, which kept no home."""
    other_homes: dict[str, Snapshot] = {}
    """Those of earlier agents with other secrets, by their keys."""

    @property
    def snapshots(self) -> list[Snapshot]:
        return [*self.temporary.values(), *self.other_homes.values()]

    def with_snapshots(self, convert: Callable[[Snapshot], Snapshot]) -> Self:
        return self.but(
            temporary={path: convert(snapshot) for path, snapshot in self.temporary.items()},
            other_homes={key: convert(snapshot) for key, snapshot in self.other_homes.items()},
        )

    def retired(self, **changes: Any) -> Self:
        """The record of a sandbox that no step may use again. The next command gets a new one."""
        return self.but(workspace_token=None, **changes)

    @property
    def is_retired(self) -> bool:
        return self.workspace_token is None

    @property
    def has_unsaved_state(self) -> bool:
        """Whether the sandbox may hold more than the checkpoint does."""
        return not self.is_retired and (self.processes_alive or self.temporary_files)


class CallRecord(Record):
    """What became of a call."""

    key: str
    tool: str
    outcome: Literal["ran", "refused", "rejected", "unknown"]
    decision: Decided | None = None
    """With `arguments` if the approver edited them. Otherwise the reply's own ran."""
    child: str | None = None
    """The sub-agent's task."""


class CallResult(Record):
    """A call's outcome, on its way into a checkpoint."""

    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()
    notices: tuple[str, ...] = ()
    outcome: Literal["ran", "refused", "rejected", "unknown"] = "ran"
    workspace: Snapshot | None = None
    home: Snapshot | None = None
    sandbox: SandboxRecord | None = None
    relayed: RelayOutcome | None = None
    request: Relayed | None = None
    """The request that the harness stopped at, as a change to the one before."""
    transfer: Transfer | None = None
    granted_hosts: tuple[str, ...] = ()
    decision: Decided | None = None
    warnings: tuple[str, ...] = ()
    child: str | None = None
    usage: Usage | None = None
    """The sub-agent's."""
    answer: int | None = None
    """The number of the message that answered a question."""
    event: tuple[str, int] | None = None
    """The name and the number of the event that ended a wait."""
    final: bool = False
    """The `after` hooks have run; do not run them again."""


class Candidate(Record):
    """Changed files that a person has yet to review. The checkpoint's `workspace` does not have them."""

    step: int
    """The step that last changed the paths under review."""
    since: int
    """The last step before the review."""
    workspace: Snapshot
    paths: tuple[str, ...]
    """The changed paths that need the review."""
    result: CallResult | None = None
    """What the first pending call returned. None if background jobs made the change."""
    wrote_outside: bool = False


class PendingFrom(Record):
    """The last `count` of the calls that were pending at an earlier step."""

    step: int
    count: int


class Checkpoint(Record):
    task: str
    step: int
    kind: StepKind
    agent: str
    """The agent that made this step."""
    summary: str
    messages: tuple[Message, ...] = ()
    """What the step adds to the conversation. For a compaction, the whole new context."""
    workspace: Snapshot = Snapshot()
    home: Snapshot = Snapshot()
    candidate: Candidate | None = None
    layers: dict[str, str] | None = None
    """The small layers that this step added to its snapshots, by their hash. See `snapshots/embedded.py`."""
    state: TaskState
    pending_from: PendingFrom | None = None
    """Only as stored, in place of a long `state.pending`. `TaskStore` puts the list back."""
    sandbox: SandboxRecord | None = None
    call: CallRecord | None = None
    relayed: Relayed | None = None
    envelope: str | None = None
    """The step's model request without its conversation, as JSON, if it differs from the one before."""
    model: str | None = None
    """The one that wrote this step's reply or notes."""
    spent: Usage | None = None
    """On model requests since the last checkpoint, unfinished ones included."""
    run: str | None = None
    """The workflow run that last started or resumed the task."""
    at: datetime = Field(default_factory=now)

    @property
    def has_processes(self) -> bool:
        """Whether background processes may be running in the task's sandbox."""
        return bool(self.sandbox and self.sandbox.workspace_token and self.sandbox.processes_alive)

    @property
    def newest_workspace(self) -> Snapshot:
        """The files as the last step left them, whether or not a person has reviewed them."""
        return self.candidate.workspace if self.candidate else self.workspace

    @property
    def sandbox_generation(self) -> int:
        """Names the next new sandbox. It changes only when a step uses one, so one can start early."""
        return 1 + max(self.sandbox.step if self.sandbox else 0, self.state.resumed_at)


class StoredCharges(Record):
    """Model requests after a checkpoint that gave no checkpoint of their own."""

    usage: Usage = Usage()
    broken_replies: int = 0


class CallStarted(Record):
    """Says that a call with effects outside the workspace is about to start."""

    owner: str
    """Who alone may start it, unless it is idempotent."""
    decision: Decided | None = None
    """Kept here too, since the run may end before the call's checkpoint is written."""


class Incoming(Record):
    """Changes to files that were made outside a task. They are merged in when its message is read."""

    base: Snapshot
    files: Snapshot
    """`base` with the changes. The task, or one that it was forked from, has stored both."""
    at: str = ""
    """Only changes at this path of the workspace count, and none in a `.git`."""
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
    merge: tuple[Incoming, ...] | None = None
    interrupts: bool = False
    """It came with an interrupt, a resume or a fork, so the calls that had not run are not run."""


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
    """How a run of the task ended. A later checkpoint, from `resume`, makes it history."""

    state: State
    error: Failure | None = None
    warnings: tuple[str, ...] = ()
    children: tuple[Child, ...] = ()
    children_usage: Usage = Usage()
    """Of the children that the end cut off. A resume counts it when it merges them."""
    at: datetime = Field(default_factory=now)


class Live(Record):
    """The latest output of a step that is under way."""

    step: int
    attempt: str
    offset: int
    """How many characters of this attempt's output came before `text`."""
    text: str
