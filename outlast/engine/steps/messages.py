"""The step that adds people's messages to the conversation."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from outlast.agents import prompts
from outlast.core.conversation import Message, UserMessage
from outlast.core.text import mask, preview
from outlast.engine import transitions
from outlast.engine.context import StepContext
from outlast.engine.outcomes import NothingToRead, StepOutcome
from outlast.engine.steps import approvals, child_tasks, review
from outlast.engine.steps.incoming import merge_incoming
from outlast.storage.checkpoints.checkpoint import CallRecord, CallResult
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.records import StoredMessage
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.checkpoints.views import call_key, input_question


class Closed(NamedTuple):
    """What comes of closing the pending calls without running them."""

    state: TaskState
    messages: tuple[Message, ...] = ()
    call: CallRecord | None = None
    """The approved call that had been started, if one had."""
    files: Mapping[str, object] = MappingProxyType({})
    """The checkpoint's fields that take back a change under review, if there was one."""


async def unread(ctx: StepContext) -> dict[int, StoredMessage]:
    """The messages that the model has not read yet, by their number."""
    stored = MessageLog(ctx.head.task_store).after(ctx.state.messages_read)
    return await asyncio.to_thread(lambda: {n: each for n, each in stored if n not in ctx.state.answers})


async def refusal_of(ctx: StepContext, message: StoredMessage) -> str | None:
    """The warning for the task's status, if an input guardrail keeps this message from the model.

    The first agent's guardrails hold after a handoff too, since people still write to the same task.
    """
    guarded = {name: agent for name, agent in ctx.app.agents.items() if agent.input_guardrails}
    if not guarded:
        return None
    first = await asyncio.to_thread(ctx.head.task_store.at, 0)
    for agent in filter(None, map(guarded.get, dict.fromkeys((first.agent, ctx.state.agent)))):
        tool_ctx = replace(ctx.tool_context(), agent=agent.name, deps=agent.deps)
        if refused := await ctx.app.registry(agent.name).screen_input(message.text, tool_ctx):
            return ctx.app.preview(f"Step {ctx.step}: a guardrail refused a message: {refused.reason}", 160)
    return None


async def read_messages(ctx: StepContext) -> StepOutcome:
    stored, question = await unread(ctx), input_question(ctx.parent)
    messages, warnings = [], []
    for each in (each for each in stored.values() if each.text.strip()):
        if warning := await refusal_of(ctx, each):
            messages.append(UserMessage(text=prompts.MESSAGE_REFUSED))
            warnings.append(warning)
        else:
            messages.append(UserMessage(text=each.text, media=each.media, source="person", by=each.by))
    # An empty message lets the task go on only if it replies to the open question. Format 1's messages have
    # no id and no `reply_to`, so they always do.
    goes_on = question and any(each.reply_to == question.id or not each.id for each in stored.values())
    # An interrupt with no text stops the task until its sender says how to go on.
    has_work = ctx.state.next == "model" or bool(ctx.state.attempts and not ctx.state.answer)
    stops = ctx.input.interrupt and bool(stored) and not messages and has_work
    if not (messages or goes_on or stops):
        return NothingToRead()

    state, closing, call, _ = await close_calls(ctx) if messages or stops else Closed(ctx.state)
    state = state.but(messages_read=max([*stored, *state.answers]), answers=())
    state = transitions.with_warnings(state, warnings)
    workspace = ctx.parent.workspace
    if incoming := [changes for each in stored.values() for changes in each.merge or ()]:
        workspace, state, notices = await asyncio.to_thread(
            merge_incoming, ctx.snapshots, ctx.task, ctx.parent, state, incoming
        )
        closing += tuple(UserMessage(text=notice) for notice in notices if messages)
        state = state if messages else state.but(notices=(*state.notices, *notices))
    state, added = transitions.after_messages(state, messages)
    state = state.but(next="input", stopped_at=ctx.step) if stops else state.but(stopped_at=None)
    summary = messages[-1].text if messages else "interrupted" if stops else "go on"
    return ctx.checkpoint(
        "message", summary, state, messages=(*closing, *added), call=call, workspace=workspace
    )


async def close_calls(ctx: StepContext) -> Closed:
    """Give each pending call a result without running it, since a person has changed course."""
    results: list[Message] = []
    warnings, decided, of_harness = [], None, None
    state, cut_off = await asyncio.to_thread(child_tasks.abandon, ctx)
    candidate = ctx.parent.candidate
    undone = await review.decided(ctx, candidate) if candidate else None
    for pending in ctx.state.pending:
        key = call_key(ctx.state, pending)
        is_under_review = candidate and candidate.result and pending is ctx.state.pending[0]
        earlier = undone if is_under_review else await ctx.calls.earlier(key)
        why = prompts.child_failed(cut_off[key], prompts.STEPPED_IN) if key in cut_off else prompts.NOT_RUN
        result = approvals.with_decision(earlier or CallResult(text=why, is_error=True), None)
        if result.outcome == "unknown":
            warnings.append(f"Step {ctx.step}: outcome unknown: {pending.summary}")
        call = ctx.head.reply.calls[pending.index] if pending.source == "call" else None
        if result.decision:
            tool = preview(call.name) if call else "shell"
            decided = CallRecord(key=key, tool=tool, outcome=result.outcome, decision=result.decision)
        masked = result.but(text=mask(result.text, ctx.app.secret_values()))
        message = transitions.as_message(call.id if call else "", masked)
        if call:
            results.append(message)
        elif (
            earlier and pending.source == "harness" and transitions.open_calls([*ctx.head.context, *results])
        ):
            of_harness = masked.but(text=masked.text or prompts.NO_RESULT, is_error=True)
        elif earlier:
            results.append(UserMessage(text=message.full_text))
    if harness := state.harness:  # A harness runs some calls by itself, and those are not in `pending`.
        why = prompts.HARNESS_STOPPED if harness.seen == len(ctx.head.context) else prompts.NOT_RUN
        others = transitions.open_calls([*ctx.head.context, *results])
        result = of_harness or CallResult(text=why, is_error=True)
        closed = (transitions.as_message(call, result) for call in others)
        results = sorted([*closed, *results], key=lambda message: message.role != "tool")
    state = transitions.with_warnings(state.but(pending=(), transfer=None), warnings)
    if not (candidate and undone):
        return Closed(state, tuple(results), decided)
    results += [UserMessage(text=notice) for notice in undone.notices if not candidate.result]
    return Closed(state, tuple(results), decided, {"candidate": None, "home": undone.home or ctx.parent.home})
