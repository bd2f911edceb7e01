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
"""In `TaskState.events_read`, this prefix marks the events that were sent to an attempt's parent."""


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


class Pending(Record):
    """A call of the last reply that has no result yet."""

    source: Literal["call", "code", "verify", "harness"]
    index: int
    """The call's place among the reply's tool calls, its code blocks, or the task's verify commands.

    If `source` is "harness", this is the number of the step that planned the harness's turn.
    """
    summary: str
    # The fields below say how the call looked when the reply came. They are only used for planning, because
    # the call is screened again when it runs.
    in_sandbox: bool = False
    parallel: bool = False
    gated: bool = False
    """Whether the call needs a person's approval."""
    known: bool = False
    """The worker that got the reply had the tool, so a worker without it must pass the step on."""
    from_server: bool = False
    """The tool came from an MCP server's list, so by now it may be gone for every worker."""


class Check(Record):
    """A `verify` command, which must pass before the task completes."""

    command: str
    timeout_s: float
    rounds: int
    """How many failed checks the task may have before it fails."""
    agent: str | None = None
    """The agent in whose sandbox the command runs. None means the agent that is at work."""
    is_the_tasks: bool = False
    """Whether the command was given with the task, and not by an agent's `verify`."""


class EnvelopeRef(Record):
    """Where to find a model request's instructions, tools and options."""

    step: int
    digest: str


class Transfer(Record):
    """A handoff to `agent`, with the note that this agent is given."""

    agent: str
    note: str


class Ceiling(Record):
    """An agent's `ceiling`, as it binds one task."""

    limits: Limits
    whole_task: bool = False
    """Whether the ceiling applies whichever agent is at work, and not only to the agent that has it."""
    used_before: Usage = Usage()
    """What the task had used when the ceiling's agent first took over. This usage does not count."""
    used_by_parents: Usage = Usage()
    """In a sub-agent or an attempt, what its ancestors had used of the ceiling when it began."""


class HarnessState(Record):
    """How far a harness has come. A harness is a program, such as Codex, that runs the agent's loop."""

    name: str
    phase: Literal["idle", "asking", "answered"] = "idle"
    """An "idle" harness needs a prompt. An "asking" one waits for a reply to its stored model request.

    It is "answered" once that reply is stored too.
    """
    session: str | None = None
    """The harness's own id for its conversation, by which it can be resumed."""
    version: str | None = None
    model: str | None = None
    """The model that the agent had when the harness was last started."""
    seen: int = 0
    """How many messages of the model's context the harness already has in its own conversation."""
    starts: int = 0
    """How often the harness was started, or failed to start, since the model's last reply."""
    approved: dict[int, Decided] = {}
    """The decisions on the last reply's built-in calls, by each call's place in the reply."""
    approved_at: int = 0
    """The step that last added to `approved`. Decisions from before a resume or a fork do not count."""


class Relayed(Record):
    """What passed between a harness and its model. A checkpoint holds only what its step changed of this."""

    request: ProgramRequest | None = None
    """The last request of the harness's conversation."""
    kept: int | None = None
    """If set, `request` is stored as a change to the previous request.

    Its conversation follows the first `kept` items of the previous one, and its null fields are unchanged.
    """
    aside: ProgramRequest | None = None
    """A later request that is not part of the conversation, such as one that a command has sent."""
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
    """A random value, so that a task id that is used again, in any store, has other idempotency keys."""
    pending: tuple[Pending, ...] = ()
    reply_step: int = 0
    """The step of the model's last reply. The keys of that reply's calls begin with this number."""
    transfer: Transfer | None = None
    """A handoff that takes effect once the reply's other calls have their results."""
    handoffs: int = 0
    messages_read: int = Field(default=0, alias="heard")
    """The number of the last message from a person that the model has been given."""
    answers: tuple[int, ...] = ()
    """The numbers of later messages that `ask_user` has returned. They are not read a second time."""
    synced: dict[str, int] | None = None
    """For each source of `Incoming` changes, the number of the last change that the workspace has."""
    events_read: dict[str, int] = {}
    """The number of the last event that was read, by the event's name.

    In an attempt, the names of its parent's events begin with `PARENTS_EVENT`.
    """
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
    """The ceilings that the task has come under, by the name of the agent that has each."""
    turns_before: int = 0
    """The turns used before the latest follow-up, which gets the whole turn limit again."""
    usage_at_handoff: Usage | None = None
    """What the task had used when the current agent took over. That agent's limits count from here."""
    checks: tuple[Check, ...] = ()
    tools: tuple[str, ...] = ()
    """The tools that any worker's app has listed for the agent at work, since it took over or was resumed."""
    protected: tuple[tuple[str, ...], ...] = ()
    """The `protect` globs of each agent that has worked on the task."""
    reviewers: tuple[str, ...] | None = None
    """The agents with a `review` that have worked on the task."""
    reviewed: tuple[tuple[str, ...], ...] | None = None
    """Their `review` globs, for `apply`, which has no app. A predicate counts as a glob for all paths."""
    notices: tuple[str, ...] = ()
    """Notes on what happened between two calls. The model reads them with the next call's result."""
    failed_checks: int = 0
    auto_replies: int = 0
    """How many replies in a row were answered without a person. Only code mode limits this."""

    stopped_at: int | None = None
    """The step at which an interrupt with no text stopped the task. It is part of the question's id."""

    harness: HarnessState | None = None
    envelope: EnvelopeRef | None = None
    """Where to find the instructions, tools and options of the request that gave the last reply."""
    context_from: int = 0
    """The model's context is the messages of this step and all later ones."""
    context_tokens: int = 0
    """The size of the model's context up to the last reply, as the model's server counted it."""
    compactions: int = 0
    """How often the context has been compacted since the last reply."""
    workarounds: dict[str, Workarounds] = {}
    """What a model's server has refused, so that later requests avoid it.

    The key names API, server and model.
    """
    refused_images: tuple[str, ...] = ()
    """Format 1 stored this in place of `workarounds`.

    Nothing reads it; the server refuses the images again.
    """
    failing_calls: dict[str, int] = {}
    """How often each call has failed since any call last worked, by a hash of its name and arguments."""

    mounts: tuple[StoredMount, ...] = ()
    manifests_added: tuple[str, ...] | None = None
    """The agents, after the first, whose manifests have been added to the workspace."""
    granted_hosts: tuple[str, ...] = ()
    """The hosts that people have approved through `request_network`."""
    answer: tuple[Any] | None = None
    """The final result. It is wrapped in a tuple because the result itself may be null."""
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
    """The sandbox's name. A fork has an empty one until it gets a sandbox of its own."""
    profile: str
    """A hash of the sandbox's configuration. An agent with another profile gets a new sandbox."""
    started_at: datetime
    guest_id: str = Field(alias="boot")
    workspace_token: str | None = Field(default=None, alias="stamp")
    """The value by which the guest proves that it has this checkpoint's files.

    None if the sandbox is retired.
    """
    step: int
    """The last step that used the sandbox."""
    workspace: str
    """The id of the snapshot that the sandbox's workspace matched after `step`."""
    is_new: bool = False
    """Whether `step` was the first step to use this sandbox."""
    set_up: tuple[str, ...] = ()
    """Names each `setup` whose changes to the workspace are already in a checkpoint.

    A later sandbox runs such a setup again, and then undoes what it changed in the workspace.
    """
    processes_alive: bool = False
    temporary_files: bool = False
    """Whether the temporary directories may differ from `temporary`."""
    temporary: dict[str, Snapshot] = {}
    """The temporary directories as they were last saved, by path."""
    home_key: str | None = None
    """Says whose home directory the checkpoint has: agents with the same secrets share one key and one home.

    It is None in format 1, which stored no home.
    """
    other_homes: dict[str, Snapshot] = {}
    """The home directories of earlier agents that had other secrets, by their `home_key`."""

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
    """The decision on the call. It has `arguments` only if the approver edited the model's arguments."""
    child: str | None = None
    """For a `delegate` call, the id of the sub-agent's task."""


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
    """For a harness's turn, how the program stopped: at a model request, or by exiting."""
    request: Relayed | None = None
    """The model request at which a harness stopped, stored as a change to its previous request."""
    transfer: Transfer | None = None
    granted_hosts: tuple[str, ...] = ()
    decision: Decided | None = None
    warnings: tuple[str, ...] = ()
    child: str | None = None
    """For a `delegate` call, the id of the sub-agent's task."""
    usage: Usage | None = None
    """For a `delegate` call, what the sub-agent used."""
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
    """Whether the step may also have written outside the workspace, which a rejection cannot undo."""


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
    split_chunks: bool | None = None
    """Stored if one of the snapshots has it, so that a worker of release 0.2.0 passes the task on.

    That worker would undo any step that moves such a file.
    """
    state: TaskState
    pending_from: PendingFrom | None = None
    """The store has this in place of a long `state.pending`. `TaskStore` puts the list back when it reads."""
    sandbox: SandboxRecord | None = None
    call: CallRecord | None = None
    relayed: Relayed | None = None
    envelope: str | None = None
    """The step's model request without its conversation, as JSON. None if it is the same as the last one."""
    model: str | None = None
    """The model that wrote this step's reply, or its notes for a compaction."""
    spent: Usage | None = None
    """What model requests have used since the last checkpoint, including those that did not finish."""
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
    def snapshots(self) -> list[Snapshot]:
        return [
            self.workspace,
            self.newest_workspace,
            self.home,
            *(self.sandbox.snapshots if self.sandbox else ()),
        ]

    @property
    def sandbox_generation(self) -> int:
        """The number in the next new sandbox's name.

        Model steps do not change it, so a sandbox that starts during one has the name that the next call
        expects.
        """
        return 1 + max(self.sandbox.step if self.sandbox else 0, self.state.resumed_at)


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
