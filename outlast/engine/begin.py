"""The first step of a run: the task's first checkpoint, or the one that resumes or forks it."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

from outlast.agents import prompts
from outlast.agents.agent import Agent
from outlast.core.contracts import Usage
from outlast.core.conversation import UserMessage
from outlast.core.errors import OutlastError
from outlast.core.projects import Project
from outlast.core.protocol import Begin, StepInput
from outlast.engine import ceilings, signals, transitions
from outlast.engine.context import StepContext
from outlast.engine.effects import Effects
from outlast.engine.first import (
    first_checkpoint,
    limits_for,
    ready_agent,
    stored_request,
    with_attempts,
)
from outlast.engine.runtime import Runtime
from outlast.engine.session import Session
from outlast.engine.steps.calls import call_of
from outlast.engine.steps.handoff import add_manifest
from outlast.engine.steps.messages import Closed, close_calls, unread
from outlast.engine.steps.prepare import prepare_if_built
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.loaded import LoadedCheckpoint
from outlast.storage.checkpoints.records import Request, Upgrade
from outlast.storage.checkpoints.state import PARENTS_EVENT
from outlast.storage.checkpoints.uses import Use


async def begin(
    runtime: Runtime, session: Session, start: Begin, effects: Effects
) -> tuple[LoadedCheckpoint, Upgrade | None]:
    """Returns the checkpoint to go on from, and what an older release's run has left for this one."""
    task_store, given, run = session.task_store, start.input, start.run
    _, request, latest = await asyncio.gather(
        asyncio.to_thread(task_store.uses.add, Use(kind="run", of=run)),
        asyncio.to_thread(task_store.request),
        asyncio.to_thread(task_store.latest),
    )
    request = await asyncio.to_thread(stored_request, runtime, task_store, request, given)
    upgrade = await asyncio.to_thread(task_store.upgrade, run) if latest else None
    if given.say and not upgrade:
        await asyncio.to_thread(signals.store_first_message, task_store, given.say, run)

    def context(head: LoadedCheckpoint) -> StepContext:
        return session.context(head, StepInput(task=start.task, after=head.checkpoint.step), effects)

    if latest:
        head, _ = await asyncio.gather(session.load(latest.step), session.charges.load(latest.step))
    elif request.forked_from:
        ctx = context(await session.load(request.forked_from.step))
        head = await session.commit(ctx, await _fork(runtime, ctx, request, start))
    else:
        first = await asyncio.to_thread(first_checkpoint, runtime, request, given, run)
        ctx = context(LoadedCheckpoint(first, request, task_store))
        await _screen_prompt(ctx, ctx.agent)
        head = await session.commit(ctx, first)
        if prepared := await prepare_if_built(ctx := context(head)):
            head = await session.commit(ctx, prepared)

    # A late worker of an earlier run may write the next step first, so we try again. Once our checkpoint is
    # stored, that run can write no more.
    while head.checkpoint.run != run or (upgrade and not head.checkpoint.state.resumed_at):
        ctx = context(head)
        resumed = _upgraded(runtime, ctx, run) if upgrade else await _resume(runtime, ctx, request, start)
        if resumed is None:
            break
        head = await effects.perform(session.commit, ctx, resumed)
    return head, upgrade


async def _screen_prompt(ctx: StepContext, agent: Agent) -> None:
    """Raise if an input guardrail refuses the prompt.

    Nothing is committed, so `resume` cannot get past it.
    """
    if not (agent.input_guardrails and (prompt := ctx.head.request.prompt).strip()):
        return
    tool_ctx = replace(ctx.tool_context(), agent=agent.name, deps=agent.deps)
    if refused := await ctx.app.registry(agent.name).screen_input(prompt, tool_ctx):
        raise OutlastError(
            "input_refused", ctx.app.preview(f"A guardrail refused the prompt: {refused.reason}", 1000)
        )


async def _fork(runtime: Runtime, ctx: StepContext, request: Request, start: Begin) -> Checkpoint:
    """A fork's first checkpoint.

    It has its origin's conversation and files, but its own usage and messages.
    """
    given, state = start.input, ctx.state
    name = given.agent or request.agent or state.agent
    models = {**(state.models or {}), name: request.model} if request.model else state.models
    agent = ready_agent(runtime, name, models)
    inherited = state.limits.updated(request.limits).updated(given.limits)
    parents_events = {PARENTS_EVENT + name: number for name, number in state.events_read.items()}
    fresh = {
        "usage": Usage(),
        "ceilings": ceilings.for_child(state) if request.parent else ceilings.for_fork(state),
        "models": models,
        "turns_before": 0,
        "limits": inherited if agent.name == state.agent else limits_for(agent, request, given),
        "messages_read": 0,
        "answers": (),
        "events_read": parents_events if request.parent else {},
        "handoffs": 0,
        "usage_at_handoff": None,
        "warnings": (),
    }
    summary = f"forked from {ctx.parent.task} at step {ctx.parent.step}"
    interrupts = bool(given.say and given.say.text.strip())
    forked = await _go_on(runtime, ctx, agent, interrupts, start.run, summary, fresh, request.verify)
    return forked.but(state=with_attempts(ceilings.refreshed(runtime.app.agents, forked.state), request))


async def _resume(runtime: Runtime, ctx: StepContext, request: Request, start: Begin) -> Checkpoint | None:
    """The checkpoint that resumes a task. None for a completed task that has been given nothing new to do."""
    given, state = start.input, ctx.state
    # A service that sends its first input again does not mean to undo the handoffs since.
    named = None if given.agent == request.agent and not given.stored else given.agent
    waiting = [message for message in (await unread(ctx)).values() if message.text.strip()]
    if state.next == "done" and not waiting and named in (None, state.agent):
        return None
    agent = ready_agent(runtime, named or state.agent, state.models)
    follows_up = state.answer and (waiting or agent.name != state.agent)
    raised = {
        "limits": state.limits.updated(given.limits),
        "usage_at_handoff": state.usage if state.usage_at_handoff or agent.name != state.agent else None,
        "turns_before": state.usage.turns if follows_up else state.turns_before,
    }
    interrupts = any(message.interrupts for message in waiting) or (bool(waiting) and _acts_next(ctx))
    resumed = await _go_on(runtime, ctx, agent, interrupts, start.run, "resumed", raised)
    return resumed.but(state=ceilings.refreshed(runtime.app.agents, resumed.state))


def _acts_next(ctx: StepContext) -> bool:
    """Whether the next call would run something before the model has read the waiting messages.

    A call that only waits looks for messages by itself, and an approval or a review is asked for anew.
    """
    state = ctx.state
    if not state.pending or state.agent not in ctx.app.agents:
        return False
    if state.pending[0].gated or ctx.parent.candidate:
        return False
    if state.pending[0].source == "harness":
        return bool(transitions.open_calls(ctx.head.context))  # Those are the calls that the program runs.
    return not ctx.registry.waits(call_of(ctx, ctx.head.reply, state.pending[0]).name)


def _upgraded(runtime: Runtime, ctx: StepContext, run: str) -> Checkpoint:
    """The checkpoint after an upgrade. It retires the sandbox, whose guest speaks an older protocol."""
    sandbox = ctx.parent.sandbox and ctx.parent.sandbox.retired()
    state = ctx.state.but(resumed_at=ctx.step, project=_project_after_upgrade(runtime, ctx))
    return ctx.checkpoint("resume", "moved to a newer release", state, sandbox=sandbox, run=run)


def _project_after_upgrade(runtime: Runtime, ctx: StepContext) -> str | None:
    """The project of an upgraded task. Any project's worker may upgrade it, but keeps only its own app's."""
    settings = runtime.settings
    if settings.project and (noted := Project.noted_by_first_release(settings.home, ctx.task)) and noted.file:
        if not Project.load(settings.home, noted.name):
            noted.save(settings.home)
        return noted.name
    return settings.project if ctx.state.agent in ctx.app.agents else None


async def _go_on(
    runtime: Runtime,
    ctx: StepContext,
    agent: Agent,
    interrupts: bool,
    run: str,
    summary: str,
    changes: Mapping[str, object],
    verify: str | None = None,
) -> Checkpoint:
    """The checkpoint that a resume or a fork begins with. `changes` are made to its state."""
    state, messages, call, files = Closed(ctx.state)
    other_agent = agent.name != state.agent
    if other_agent:
        await _screen_prompt(ctx, agent)
    if other_agent or interrupts:
        state, messages, call, files = await close_calls(ctx)
        state = transitions.take_over(agent, state).but(next="model")
    if other_agent:
        messages += (UserMessage(text=prompts.handed_off(ctx.state.agent, agent.name, "")),)
    if state.next == "failed":
        state = state.but(next="tool" if state.pending else "model")
    state = transitions.with_check(agent, state, verify).but(
        failure=None, failed_checks=0, auto_replies=0, compactions=0, resumed_at=ctx.step, **changes
    )
    state = state.but(project=runtime.settings.project, tools=agent.tool_names)
    sandbox = ctx.parent.sandbox and ctx.parent.sandbox.retired()
    if sandbox and ctx.parent.task != ctx.task:
        sandbox = sandbox.but(name="")  # The task that was forked may still be at work in that sandbox.
    state, workspace, described = await add_manifest(ctx, state, ctx.parent.workspace)
    messages += described
    files = {**files, "workspace": workspace, "sandbox": sandbox}
    return ctx.checkpoint(
        "resume", summary, state, message_waits=interrupts, messages=messages, call=call, run=run, **files
    )
