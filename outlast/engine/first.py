"""A new task's request and first checkpoint. Blocking."""

import secrets
from collections.abc import Mapping

from outlast.agents import prompts
from outlast.agents.agent import DEFAULT_MAX_TURNS, Agent
from outlast.agents.project import Briefing
from outlast.agents.protection import Protection
from outlast.core.contracts import Failure, Limits, TaskInput
from outlast.core.conversation import Message, UserMessage
from outlast.core.error_kinds import BAD_INPUT, WRONG_STORE
from outlast.core.errors import OutlastError
from outlast.core.faults import fault_point
from outlast.core.text import preview, warning_line
from outlast.engine import ceilings, lineage, transitions
from outlast.engine.runtime import Runtime
from outlast.engine.sandboxes.profile import secrets_of
from outlast.engine.task_request import check_same_request, request_from_input
from outlast.manifests.cloneable import allowed_clone
from outlast.manifests.resolve import combine, describe, fill_in, overlay, resolve
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.manifest import Resolved
from outlast.storage.checkpoints.records import Request
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.checkpoints.task_store import TaskStore

_MAY_CHANGE_AT_RESUME = {"agent", "limits", "say"}


def stored_request(
    runtime: Runtime, task_store: TaskStore, stored: Request | None, given: TaskInput
) -> Request:
    if given.stored and stored is None:
        message = f"{runtime.store.url} lacks this task; give its starter and the workers one OUTLAST_STORE"
        raise OutlastError(WRONG_STORE, message)
    if given.stored and stored:
        return stored
    request = request_from_input(task_store, runtime.snapshots, given, runtime.settings.task_queue)
    if stored is None:
        stored = task_store.add_request(request)
        fault_point("request.stored")
    # Starting an id again resumes its task. The input must then repeat the whole request, or only the prompt.
    fields = TaskInput.model_fields.keys() - _MAY_CHANGE_AT_RESUME
    is_prompt_alone = given.model_dump(include=fields, exclude_defaults=True).keys() == {"prompt"}
    check_same_request(runtime.snapshots, stored, request, given, {"prompt"} if is_prompt_alone else fields)
    return stored


def first_checkpoint(runtime: Runtime, request: Request, given: TaskInput, run: str) -> Checkpoint:
    only_merges = bool(request.workspaces) and not request.prompt.strip()
    if only_merges and (request.verify or request.attempts > 1):
        raise OutlastError(
            BAD_INPUT, "`verify` and `attempts` need a prompt; without one, a task only merges"
        )
    name = given.agent or request.agent
    agent = runtime.app.agent(name) if only_merges else ready_agent(runtime, name)
    first = Checkpoint(
        task=request.task,
        step=0,
        kind="start",
        agent=agent.name,
        summary=preview(request.prompt, 200) or "merge",
        state=TaskState(
            agent=agent.name,
            next="model",
            nonce=secrets.token_hex(8),
            project=runtime.settings.project,
            limits=limits_for(agent, request, given),
        ),
        run=run,
    )
    conflicts: list[str] = []
    if request.parent:
        first, manifest = _from_parent(runtime, request, agent, first)
    else:
        manifest, conflicts = _own_files(runtime, request, agent)

    messages: list[Message] = [
        UserMessage(text=prompts.MERGE_ONLY, source="prompt") if only_merges else _prompt(runtime, request)
    ]
    if manifest.snapshot.files or manifest.mounts or manifest.descriptions:
        messages.append(UserMessage(text=describe(manifest, runtime.snapshots)))
    briefing = Briefing(runtime.snapshots, manifest.snapshot, (), runtime.app.secret_values(), agent.harness)
    messages += briefing.at_start()
    if conflicts:
        messages.append(UserMessage(text=prompts.merge_conflicts(conflicts)))
    state = transitions.take_over(agent, first.state.but(mounts=manifest.mounts))
    state = with_attempts(transitions.with_check(agent, state, request.verify), request)
    for option, globs in (("protect", agent.protect), ("review", agent.review_globs)):
        if globs and Protection(runtime.snapshots, [globs]).covers_nothing_in(manifest.snapshot):
            # The warning stays for the whole task, so it must remain true once such a path exists.
            warning = (
                f"`{option}` matches no path that the task began with. "
                "Its globs start at /workspace, as in 'repo/tests/**'"
            )
            state = transitions.with_warnings(state, [warning])
    # Whoever started the task has already seen the notices about their own attachments.
    notices = [warning_line(line) for line in manifest.notices if line not in request.manifest.notices]
    state = transitions.with_warnings(state, notices)
    if only_merges and conflicts:
        failure = Failure(kind="merge_conflict", message=preview("; ".join(conflicts), 1000))
        state = state.but(next="failed", failure=failure)
    elif only_merges:
        state = state.but(next="done", answer=(f"Merged {len(request.workspaces)} workspaces.",))
    elif conflicts:
        state = transitions.with_warnings(state, [warning_line(f"Merge conflict: {'; '.join(conflicts)}")])
    state = transitions.with_prompt_for_harness(agent, state, len(messages), 0)
    return first.but(messages=tuple(messages), workspace=manifest.snapshot, state=state)


def _prompt(runtime: Runtime, request: Request) -> UserMessage:
    stored = TaskStore(runtime.store, request.task).text(request.media) if request.media else None
    return UserMessage(text=request.prompt, media=stored.media if stored else (), source="prompt")


def with_attempts(state: TaskState, request: Request) -> TaskState:
    if request.attempts > 1 and not state.checks:
        raise OutlastError(
            "needs_verify", "Several attempts need a `verify` command, to tell which one passes"
        )
    return state.but(attempts=request.attempts if request.attempts > 1 else 0)


def ready_agent(runtime: Runtime, name: str | None, models: Mapping[str, str] | None = None) -> Agent:
    """The named agent. Raises if this worker lacks its model's API key or one of its secrets."""
    agent = runtime.app.agent_with(name, models)
    runtime.models.check(agent.model_config)
    secrets_of(agent)
    return agent


def limits_for(agent: Agent, request: Request, given: TaskInput) -> Limits:
    return Limits(turns=DEFAULT_MAX_TURNS).updated(agent.limits).updated(request.limits).updated(given.limits)


def _own_files(runtime: Runtime, request: Request, agent: Agent) -> tuple[Resolved, list[str]]:
    """A task's first files, and any merge conflicts among them.

    Other tasks' workspaces replace the agent's manifest, because those tasks already began with a manifest.
    """
    task, snapshots, store = request.task, runtime.snapshots, runtime.store
    own, conflicts = Resolved(), list[str]()
    if request.workspaces:
        merged, conflicts = lineage.merge(snapshots, task, request.workspaces)
        own = Resolved(snapshot=merged)
    elif agent.manifest:
        own = resolve(agent.manifest, task, snapshots, store)
    if request.git:
        cloned = resolve(allowed_clone(request.git, agent.cloneable), task, snapshots, store)
        own = overlay(task, snapshots, own, cloned)
    return combine(task, snapshots, store, own, request.manifest, agent.mountable), conflicts


def _from_parent(
    runtime: Runtime, request: Request, agent: Agent, first: Checkpoint
) -> tuple[Checkpoint, Resolved]:
    """A sub-agent points at its parent's workspace and home. Nothing is copied."""
    [origin] = request.workspaces
    parent = TaskStore(runtime.store, origin.task).at(origin.step)
    # The child gets a sandbox of its own. The record tells it which setups have changed the workspace.
    sandbox = parent.sandbox and parent.sandbox.retired(name="", guest_id="", step=0, is_new=False)
    state = first.state.but(protected=parent.state.protected, ceilings=ceilings.for_child(parent.state))
    files = Resolved(snapshot=parent.workspace, mounts=parent.state.mounts)
    lead = runtime.app.agents.get(parent.state.agent)
    if agent.manifest and (own := agent.manifest.without(lead.manifest if lead else None)):
        files = fill_in(files, own, request.task, runtime.snapshots, runtime.store)
    return first.but(home=parent.home, sandbox=sandbox, state=state), files
