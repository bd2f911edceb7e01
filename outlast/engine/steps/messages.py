"""What people say to a task: kept in the store as it arrives, and added to the conversation as a step."""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple

from outlast.agents import prompts
from outlast.core.contracts import Say
from outlast.core.conversation import Message, ToolResult, UserMessage
from outlast.core.faults import fault_point
from outlast.core.protocol import Position
from outlast.core.text import mask, preview
from outlast.engine import transitions
from outlast.engine.runtime import Frame
from outlast.engine.steps import approvals
from outlast.storage.checkpoints.records import CallRecord, Returned, Said, TaskState
from outlast.storage.checkpoints.task_store import Archive
from outlast.storage.checkpoints.views import call_key, position_at

ARRIVAL_POLL_S = 0.05
ARRIVAL_TIMEOUT_S = 30


class Closed(NamedTuple):
    state: TaskState
    messages: tuple[Message, ...] = ()
    call: CallRecord | None = None
    """The approved call that had been started, if one had."""


def keep(archive: Archive, first: int, messages: Sequence[Say]) -> None:
    for number, say in enumerate(messages, first):
        whole = archive.text(say.stored) if say.stored else None
        archive.add_said(number, Said(text=whole or say.text, by=say.by))
        fault_point("message.stored")


async def hear(frame: Frame, said: int) -> Position:
    # The workflow counts a message at once, so that no model call overtakes it on its way to the store.
    archive, deadline = frame.head.archive, time.monotonic() + ARRIVAL_TIMEOUT_S
    while not await asyncio.to_thread(archive.said, said):
        if time.monotonic() > deadline:
            return position_at(frame.parent)
        await asyncio.sleep(ARRIVAL_POLL_S)
    stored = await asyncio.to_thread(
        lambda: [archive.said(n) for n in range(frame.state.heard + 1, said + 1)]
    )
    messages = [UserMessage(text=s.text, source="person", by=s.by) for s in stored if s and s.text.strip()]

    state, closing, call = await close_calls(frame) if messages else Closed(frame.state)
    state, added = transitions.after_messages(state.but(heard=said), messages)
    summary = messages[-1].text if messages else "go on"
    head = await frame.commit("message", summary, state, messages=(*closing, *added), call=call)
    return position_at(head.checkpoint)


async def close_calls(frame: Frame) -> Closed:
    """Give each pending call a result without running it, since a person has changed course."""
    results: list[Message] = []
    warnings, decided = list(frame.state.warnings), None
    for pending in frame.state.pending:
        key = call_key(frame.state, pending)
        earlier = await frame.runtime.ledger.earlier(frame.head, key)
        returned = approvals.with_decision(earlier or Returned(text=prompts.NOT_RUN, is_error=True), None)
        text = mask(returned.text, frame.runtime.app.secret_values())
        if returned.outcome == "unknown":
            warnings.append(f"Step {frame.step}: outcome unknown: {pending.summary}")
        call = frame.head.reply.calls[pending.index] if pending.source == "call" else None
        if returned.decision:
            tool = preview(call.name) if call else "shell"
            decided = CallRecord(key=key, tool=tool, outcome=returned.outcome, decision=returned.decision)
        result = ToolResult(
            call_id=call.id if call else "",
            text=text,
            is_error=returned.is_error,
            images=returned.images,
            notices=returned.notices,
        )
        if call:
            results.append(result)
        elif earlier:
            results.append(UserMessage(text=result.full_text))
    state = frame.state.but(pending=(), transfer=None, warnings=tuple(warnings[-transitions.MAX_WARNINGS :]))
    return Closed(state, tuple(results), decided)
