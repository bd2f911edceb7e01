"""The part of a checkpoint that decides the next step. Every release must read what an earlier one wrote."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from outlast.core.contracts import Decided, Failure, Limits, Usage
from outlast.core.conversation import Workarounds
from outlast.core.protocol import Next
from outlast.storage.checkpoints.manifest import StoredMount
from outlast.storage.checkpoints.records import Record

PARENTS_EVENT = "\0"
"""In `TaskState.events_read`, this prefix marks the events that were sent to an attempt's parent."""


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
    approved: dict[int, Decided] = Field(default_factory=dict)
    """The decisions on the last reply's built-in calls, by each call's place in the reply."""
    approved_at: int = 0
    """The step that last added to `approved`. Decisions from before a resume or a fork do not count."""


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
    events_read: dict[str, int] = Field(default_factory=dict)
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
    workarounds: dict[str, Workarounds] = Field(default_factory=dict)
    """What a model's server has refused, so that later requests avoid it.

    The key names API, server and model.
    """
    refused_images: tuple[str, ...] = ()
    """Format 1 stored this in place of `workarounds`.

    Nothing reads it; the server refuses the images again.
    """
    failing_calls: dict[str, int] = Field(default_factory=dict)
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
