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
from outlast.engine.runtime import Frame, Runtime
from outlast.engine.sandboxes.profile import secrets_of
from outlast.engine.steps.messages import Closed, close_calls
from outlast.manifests import File, Manifest
from outlast.manifests.resolve import Resolved, combine, describe, resolve
from outlast.storage.checkpoints.cache import Head
from outlast.storage.checkpoints.records import Checkpoint, Request, TaskState
from outlast.storage.checkpoints.task_store import Archive
from outlast.storage.checkpoints.uses import Use


async def begin(runtime: Runtime, task: str, given: TaskInput, run: str) -> tuple[Checkpoint, str]:
    """Returns the checkpoint to go on from, and a title for the task."""
    archive = Archive(runtime.store, task)
    await asyncio.to_thread(archive.uses.add, Use(kind="run", of=run))
    request, latest = await asyncio.gather(
        asyncio.to_thread(_request, runtime, archive, given), asyncio.to_thread(archive.latest)
    )
    if latest is None and request.forked_from:
        origin = await runtime.journal.load(task, request.forked_from.step)
        latest = await _fork(Frame(runtime, origin), request, given, run)
    elif latest is None:
        first = await asyncio.to_thread(_first_checkpoint, runtime, request, given, run)
        latest = (await runtime.journal.commit(Head(first, (), archive), first)).checkpoint

    # A late worker of an earlier run may take the next step first. Once ours stands, that run is fenced off.
    while latest.run != run:
        if latest.state.next == "done" and not given.say:
            break
        await ensure_current()
        runtime.ledger.abandon(task)  # A terminated run had no chance to.
        latest = await _resume(Frame(runtime, await runtime.journal.load(task, latest.step)), given, run)
    return latest, runtime.app.preview(request.prompt, 120)


def _request(runtime: Runtime, archive: Archive, given: TaskInput) -> Request:
    request = archive.request()
    if given.stored and request is None:
        message = f"{runtime.store.url} lacks this task; give its starter and the workers one OUTLAST_STORE"
        raise OutlastError("wrong_store", message)
    if request is None:
        files = Manifest({path: File(text) for path, text in given.files.items()})
        request = archive.add_request(
            Request(
                task=archive.task,
                prompt=given.prompt,
                agent=given.agent,
                limits=given.limits,
                verify=given.verify,
                manifest=resolve(files, archive.task, runtime.snapshots, runtime.store)
                if given.files
                else Resolved(),
            )
        )
        fault_point("request.stored")
    if not given.stored and request.prompt != given.prompt:
        raise OutlastError("task_exists", f"Task {archive.task} exists, with another prompt; choose a new id")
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


async def _fork(frame: Frame, request: Request, given: TaskInput, run: str) -> Checkpoint:
    """A fork has its origin's conversation and files, and nothing of what that one used or was told."""
    name = given.agent or request.agent or frame.state.agent
    agent = _ready(frame.runtime, name)
    same = name == frame.state.agent
    limits = (
        frame.state.limits.updated(request.limits).updated(given.limits)
        if same
        else _limits(agent, request, given)
    )
    fresh = {
        "usage": Usage(),
        "limits": limits,
        "heard": 0,
        "handoffs": 0,
        "usage_at_handoff": None,
        "warnings": (),
    }
    summary = f"forked from {frame.parent.task} at step {frame.parent.step}"
    return await _go_on(frame, agent, given, run, summary, fresh)


async def _resume(frame: Frame, given: TaskInput, run: str) -> Checkpoint:
    state = frame.state
    agent = _ready(frame.runtime, given.agent or state.agent)
    raised = {
        "limits": state.limits.updated(given.limits),
        "usage_at_handoff": state.usage if state.usage_at_handoff or agent.name != state.agent else None,
    }
    return await _go_on(frame, agent, given, run, "resumed", raised)


async def _go_on(
    frame: Frame, agent: Agent, given: TaskInput, run: str, summary: str, changes: Mapping[str, object]
) -> Checkpoint:
    state, messages, call = Closed(frame.state)
    other_agent = agent.name != state.agent
    if other_agent or (given.say and given.say.text.strip()):
        state, messages, call = await close_calls(frame)
        state = transitions.take_over(agent, state).but(next="model")
    if other_agent:
        messages += (UserMessage(text=prompts.handed_off(frame.state.agent, agent.name, "")),)
    if state.next == "failed":
        state = state.but(next="tool" if state.pending else "model")
    state = state.but(failure=None, failed_checks=0, auto_replies=0, compactions=0, **changes)
    sandbox = frame.parent.sandbox and frame.parent.sandbox.but(stamp=None)
    if sandbox and frame.parent.task != frame.head.archive.task:
        sandbox = sandbox.but(name="")  # It is the origin's, which may still be at work in it.
    head = await frame.commit(
        "resume", summary, state, messages=messages, sandbox=sandbox, call=call, run=run
    )
    return head.checkpoint


def _ready(runtime: Runtime, name: str | None) -> Agent:
    """The agent, once it is clear that the worker has its keys."""
    agent = runtime.app.agent(name)
    runtime.models.check(agent.model_config)
    secrets_of(agent)
    return agent


def _limits(agent: Agent, request: Request, given: TaskInput) -> Limits:
    return Limits(turns=DEFAULT_MAX_TURNS).updated(agent.limits).updated(request.limits).updated(given.limits)
