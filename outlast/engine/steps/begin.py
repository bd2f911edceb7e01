"""The first step of a run: the task's first checkpoint, or the one that resumes or forks it."""

import asyncio
import secrets
from collections.abc import Mapping

from outlast.agents import prompts
from outlast.agents.agent import DEFAULT_MAX_TURNS, Agent
from outlast.core.contracts import Limits, TaskInput, Usage
from outlast.core.conversation import Message, UserMessage
from outlast.core.errors import OutlastError
from outlast.core.faults import fault_point
from outlast.core.text import preview
from outlast.engine import transitions
from outlast.engine.attempts import ensure_current
from outlast.engine.runtime import Runtime, StepContext
from outlast.engine.sandboxes.profile import secrets_of
from outlast.engine.steps.messages import Closed, close_calls
from outlast.manifests import File, Manifest
from outlast.manifests.resolve import Resolved, combine, describe, resolve
from outlast.storage.checkpoints.cache import LoadedCheckpoint
from outlast.storage.checkpoints.records import Checkpoint, Request, TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Use


async def begin(runtime: Runtime, task: str, given: TaskInput, run: str) -> tuple[Checkpoint, str]:
    """Returns the checkpoint to go on from, and a title for the task."""
    task_store = TaskStore(runtime.store, task)
    await asyncio.to_thread(task_store.uses.add, Use(kind="run", of=run))
    request, latest = await asyncio.gather(
        asyncio.to_thread(_request, runtime, task_store, given), asyncio.to_thread(task_store.latest)
    )
    if latest is None and request.forked_from:
        origin = await runtime.checkpoints.load(task, request.forked_from.step)
        latest = await _fork(StepContext(runtime, origin), request, given, run)
    elif latest is None:
        first = await asyncio.to_thread(_first_checkpoint, runtime, request, given, run)
        latest = (await runtime.checkpoints.commit(LoadedCheckpoint(first, (), task_store), first)).checkpoint

    # A late worker of an earlier run may take the next step first. Once ours stands, that run is fenced off.
    while latest.run != run:
        if latest.state.next == "done" and not given.say:
            break
        await ensure_current()
        runtime.in_flight.abandon(task)  # A terminated run had no chance to.
        latest = await _resume(
            StepContext(runtime, await runtime.checkpoints.load(task, latest.step)), given, run
        )
    return latest, runtime.app.preview(request.prompt, 120)


def _request(runtime: Runtime, task_store: TaskStore, given: TaskInput) -> Request:
    request = task_store.request()
    if given.stored and request is None:
        message = f"{runtime.store.url} lacks this task; give its starter and the workers one OUTLAST_STORE"
        raise OutlastError("wrong_store", message)
    if request is None:
        files = Manifest({path: File(text) for path, text in given.files.items()})
        request = task_store.add_request(
            Request(
                task=task_store.task,
                prompt=given.prompt,
                agent=given.agent,
                limits=given.limits,
                verify=given.verify,
                manifest=resolve(files, task_store.task, runtime.snapshots, runtime.store)
                if given.files
                else Resolved(),
            )
        )
        fault_point("request.stored")
    if not given.stored and request.prompt != given.prompt:
        raise OutlastError(
            "task_exists", f"Task {task_store.task} exists, with another prompt; choose a new id"
        )
    return request


def _first_checkpoint(runtime: Runtime, request: Request, given: TaskInput, run: str) -> Checkpoint:
    agent = _ready(runtime, given.agent or request.agent)
    task, snapshots, store = request.task, runtime.snapshots, runtime.store
    own = resolve(agent.manifest, task, snapshots, store) if agent.manifest else Resolved()
    manifest = combine(task, snapshots, store, own, request.manifest, agent.mountable)

    messages: list[Message] = [UserMessage(text=request.prompt, source="prompt")]
    if manifest.snapshot.files or manifest.mounts or manifest.descriptions:
        messages.append(UserMessage(text=describe(manifest, snapshots)))
    state = TaskState(
        agent=agent.name,
        next="model",
        nonce=secrets.token_hex(8),
        limits=_limits(agent, request, given),
        mounts=manifest.mounts,
    )
    return Checkpoint(
        task=task,
        step=0,
        kind="start",
        agent=agent.name,
        summary=preview(request.prompt, 200),
        messages=tuple(messages),
        workspace=manifest.snapshot,
        state=transitions.with_check(agent, transitions.take_over(agent, state), request.verify),
        run=run,
    )


async def _fork(ctx: StepContext, request: Request, given: TaskInput, run: str) -> Checkpoint:
    """A fork has its origin's conversation and files, and nothing of what that one used or was told."""
    name = given.agent or request.agent or ctx.state.agent
    agent = _ready(ctx.runtime, name)
    same = name == ctx.state.agent
    limits = (
        ctx.state.limits.updated(request.limits).updated(given.limits)
        if same
        else _limits(agent, request, given)
    )
    fresh = {
        "usage": Usage(),
        "limits": limits,
        "messages_read": 0,
        "handoffs": 0,
        "usage_at_handoff": None,
        "warnings": (),
    }
    summary = f"forked from {ctx.parent.task} at step {ctx.parent.step}"
    return await _go_on(ctx, agent, given, run, summary, fresh)


async def _resume(ctx: StepContext, given: TaskInput, run: str) -> Checkpoint:
    state = ctx.state
    agent = _ready(ctx.runtime, given.agent or state.agent)
    raised = {
        "limits": state.limits.updated(given.limits),
        "usage_at_handoff": state.usage if state.usage_at_handoff or agent.name != state.agent else None,
    }
    return await _go_on(ctx, agent, given, run, "resumed", raised)


async def _go_on(
    ctx: StepContext, agent: Agent, given: TaskInput, run: str, summary: str, changes: Mapping[str, object]
) -> Checkpoint:
    state, messages, call = Closed(ctx.state)
    other_agent = agent.name != state.agent
    if other_agent or (given.say and given.say.text.strip()):
        state, messages, call = await close_calls(ctx)
        state = transitions.take_over(agent, state).but(next="model")
    if other_agent:
        messages += (UserMessage(text=prompts.handed_off(ctx.state.agent, agent.name, "")),)
    if state.next == "failed":
        state = state.but(next="tool" if state.pending else "model")
    state = state.but(failure=None, failed_checks=0, auto_replies=0, compactions=0, **changes)
    sandbox = ctx.parent.sandbox and ctx.parent.sandbox.but(workspace_token=None)
    if sandbox and ctx.parent.task != ctx.head.task_store.task:
        sandbox = sandbox.but(name="")  # It is the origin's, which may still be at work in it.
    head = await ctx.commit("resume", summary, state, messages=messages, sandbox=sandbox, call=call, run=run)
    return head.checkpoint


def _ready(runtime: Runtime, name: str | None) -> Agent:
    """The agent, once it is clear that the worker has its keys."""
    agent = runtime.app.agent(name)
    runtime.models.check(agent.model_config)
    secrets_of(agent)
    return agent


def _limits(agent: Agent, request: Request, given: TaskInput) -> Limits:
    return Limits(turns=DEFAULT_MAX_TURNS).updated(agent.limits).updated(request.limits).updated(given.limits)
