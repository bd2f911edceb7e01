"""What people say to a task: kept in the store as it arrives, and added to the conversation as a step."""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple

from outlast.agents import prompts
from outlast.core.contracts import Say
from outlast.core.conversation import Message, ToolResult, UserMessage
from outlast.core.faults import fault_point
from outlast.core.protocol import StepResult
from outlast.core.text import mask, preview
from outlast.engine import transitions
from outlast.engine.runtime import StepContext
from outlast.engine.steps import approvals
from outlast.storage.checkpoints.records import CallRecord, CallResult, StoredMessage, TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import call_key, result_at

ARRIVAL_POLL_S = 0.05
ARRIVAL_TIMEOUT_S = 30


class Closed(NamedTuple):
    state: TaskState
    messages: tuple[Message, ...] = ()
    call: CallRecord | None = None
    """The approved call that had been started, if one had."""


def keep(task_store: TaskStore, first: int, messages: Sequence[Say]) -> None:
    for number, say in enumerate(messages, first):
        whole = task_store.text(say.stored) if say.stored else None
        task_store.add_message(number, StoredMessage(text=whole or say.text, by=say.by))
        fault_point("message.stored")


async def hear(ctx: StepContext, said: int) -> StepResult:
    # The workflow counts a message at once, so that no model call overtakes it on its way to the store.
    task_store, deadline = ctx.head.task_store, time.monotonic() + ARRIVAL_TIMEOUT_S
    while not await asyncio.to_thread(task_store.message, said):
        if time.monotonic() > deadline:
            return result_at(ctx.parent)
        await asyncio.sleep(ARRIVAL_POLL_S)
    stored = await asyncio.to_thread(
        lambda: [task_store.message(n) for n in range(ctx.state.messages_read + 1, said + 1)]
    )
    messages = [UserMessage(text=s.text, source="person", by=s.by) for s in stored if s and s.text.strip()]

    state, closing, call = await close_calls(ctx) if messages else Closed(ctx.state)
    state, added = transitions.after_messages(state.but(messages_read=said), messages)
    summary = messages[-1].text if messages else "go on"
    head = await ctx.commit("message", summary, state, messages=(*closing, *added), call=call)
    return result_at(head.checkpoint)


async def close_calls(ctx: StepContext) -> Closed:
    """Give each pending call a result without running it, since a person has changed course."""
    results: list[Message] = []
    warnings, decided = list(ctx.state.warnings), None
    for pending in ctx.state.pending:
        key = call_key(ctx.state, pending)
        earlier = await ctx.runtime.in_flight.earlier(ctx.head, key)
        result = approvals.with_decision(earlier or CallResult(text=prompts.NOT_RUN, is_error=True), None)
        text = mask(result.text, ctx.runtime.app.secret_values())
        if result.outcome == "unknown":
            warnings.append(f"Step {ctx.step}: outcome unknown: {pending.summary}")
        call = ctx.head.reply.calls[pending.index] if pending.source == "call" else None
        if result.decision:
            tool = preview(call.name) if call else "shell"
            decided = CallRecord(key=key, tool=tool, outcome=result.outcome, decision=result.decision)
        message = ToolResult(
            call_id=call.id if call else "",
            text=text,
            is_error=result.is_error,
            images=result.images,
            notices=result.notices,
        )
        if call:
            results.append(message)
        elif earlier:
            results.append(UserMessage(text=message.full_text))
    state = ctx.state.but(pending=(), transfer=None, warnings=tuple(warnings[-transitions.MAX_WARNINGS :]))
    return Closed(state, tuple(results), decided)
