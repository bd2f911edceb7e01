"""A step's record, and a call's result. Every release must read all that an earlier one wrote."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field

from outlast.core.contracts import Decided, Usage
from outlast.core.conversation import Image, Message, ProgramRequest, RelayOutcome
from outlast.storage.checkpoints.records import Record, now
from outlast.storage.checkpoints.state import TaskState, Transfer
from outlast.storage.snapshots import Snapshot

StepKind = Literal[
    "start", "resume", "model", "tool", "message", "compaction", "sandbox", "attempts", "usage"
]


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
    temporary: dict[str, Snapshot] = Field(default_factory=dict)
    """The temporary directories as they were last saved, by path."""
    home_key: str | None = None
    """Says whose home directory the checkpoint has: agents with the same secrets share one key and one home.

    It is None in format 1, which stored no home.
    """
    other_homes: dict[str, Snapshot] = Field(default_factory=dict)
    """The home directories of earlier agents that had other secrets, by their `home_key`."""
    prepared_homes: dict[str, Snapshot] | None = None
    """What `prepare` left in each home, by `home_key`. A home's own snapshot holds only the changes to it."""

    @property
    def snapshots(self) -> list[Snapshot]:
        return [*self.temporary.values(), *self.other_homes.values(), *(self.prepared_homes or {}).values()]

    def with_snapshots(self, convert: Callable[[Snapshot], Snapshot]) -> Self:
        return self.but(
            temporary={path: convert(snapshot) for path, snapshot in self.temporary.items()},
            other_homes={key: convert(snapshot) for key, snapshot in self.other_homes.items()},
            prepared_homes=self.prepared_homes
            and {key: convert(snapshot) for key, snapshot in self.prepared_homes.items()},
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
