"""Calls that wait: for an answer, a time or an event. The workflow waits, and the step then runs again."""

import asyncio

from outlast.agents import prompts
from outlast.agents.tools.waits import AskUser, Sleep, WaitForEvent
from outlast.core.contracts import Question
from outlast.core.protocol import Wait
from outlast.core.text import clip, mask
from outlast.engine.context import StepContext
from outlast.engine.steps.messages import refusal_of, unread
from outlast.storage.checkpoints.checkpoint import CallResult
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.state import PARENTS_EVENT
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import MAX_QUESTION_CHARACTERS, question_id

MAX_EVENT_CHARACTERS = 100_000


async def poll(ctx: StepContext, key: str, wanted: AskUser | Sleep | WaitForEvent) -> CallResult | Wait:
    if isinstance(wanted, AskUser):
        return await _ask(ctx, key, wanted)
    if isinstance(wanted, WaitForEvent) and (event := await asyncio.to_thread(_next_event, ctx, wanted.name)):
        return event

    if ctx.input.timed_out:
        return CallResult(
            text=prompts.slept(wanted.seconds) if isinstance(wanted, Sleep) else prompts.NO_EVENT
        )
    if any(message.text.strip() for message in (await unread(ctx)).values()):
        return CallResult(text=prompts.WAIT_INTERRUPTED)
    return Wait(call=key, seconds=wanted.seconds, event=None if isinstance(wanted, Sleep) else wanted.name)


def _next_event(ctx: StepContext, name: str) -> CallResult | None:
    """The next unread event of that name. An attempt also gets the events sent to its parent. Blocking."""
    request, sources = ctx.head.request, {name: ctx.head.task_store}
    if request.parent and request.forked_from:
        sources[PARENTS_EVENT + name] = TaskStore(ctx.store, request.parent)
    for key, task_store in sources.items():
        for number, event in MessageLog(task_store, name).after(ctx.state.events_read.get(key, 0)):
            return CallResult(text=clip(event.text, MAX_EVENT_CHARACTERS), event=(key, number))
    return None


async def _ask(ctx: StepContext, key: str, wanted: AskUser) -> CallResult | Wait:
    asked = question_id(ctx.task, key)
    for number, message in (await unread(ctx)).items():
        # A result cannot hold a PDF or changes to merge, so such an answer stays a message.
        if message.reply_to == asked and (message.media or message.merge):
            return CallResult(text=prompts.ANSWER_FOLLOWS)
        if message.reply_to == asked and message.text.strip() and (warning := await refusal_of(ctx, message)):
            return CallResult(text=prompts.MESSAGE_REFUSED, is_error=True, answer=number, warnings=(warning,))
        if message.reply_to == asked:
            return CallResult(text=message.text if message.text.strip() else prompts.NO_ANSWER, answer=number)
    secrets = ctx.app.secret_values()
    text = clip(mask(wanted.question, secrets), MAX_QUESTION_CHARACTERS)
    choices = [mask(choice, secrets) for choice in wanted.choices]
    return Wait(call=key, question=Question(id=asked, task=ctx.task, text=text, choices=choices))
