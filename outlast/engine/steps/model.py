"""The steps that call the model: for a reply, and for a compaction."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile

from outlast.agents import prompts
from outlast.core.conversation import Reply
from outlast.core.errors import Outage, OutlastError
from outlast.core.faults import fault_point
from outlast.core.protocol import Position
from outlast.engine import transitions
from outlast.engine.runtime import Frame
from outlast.engine.steps import calls, limits
from outlast.models import compaction
from outlast.models.base import Completion, ContextOverflow, Request
from outlast.storage.checkpoints.cache import Head
from outlast.storage.checkpoints.live import LiveOutput
from outlast.storage.checkpoints.views import position_at

COMPACT_AT = 0.8
"""The share of the context window at which the conversation is compacted."""
MAX_COMPACTIONS_IN_A_ROW = 10
MAX_BACKOFF_S = 30


async def call_model(frame: Frame) -> Position:
    agent, model = frame.agent, frame.agent.model_config
    limits.check_before_model(agent, frame.state)
    if _estimated_tokens(frame.head) > COMPACT_AT * model.context_window and _can_compact(frame):
        return position_at(frame.parent).model_copy(update={"next": "compact"})

    try:
        completion, refused_images = await frame.paid_once("model", partial(_complete, frame))
    except ContextOverflow:
        if frame.state.compactions >= MAX_COMPACTIONS_IN_A_ROW:
            raise
        return position_at(frame.parent).model_copy(update={"next": "compact", "overflowed": True})
    fault_point("model.replied", frame.step)

    reply, tokens = completion.reply, completion.tokens
    state = frame.state.but(
        usage=limits.spend(frame.state.usage, tokens, model.prices, turns=1),
        reply_step=frame.step,
        context_tokens=tokens.input + tokens.output,
        compactions=0,
        refused_images=refused_images,
    )
    state, follow_up = transitions.after_reply(agent, state, reply, await calls.plan(frame, reply))
    summary = reply.text.strip() or ", ".join(call.name for call in reply.calls) or "(empty reply)"
    head = await frame.commit("model", summary, state, messages=(reply, *follow_up))
    return position_at(head.checkpoint)


async def compact(frame: Frame, overflowed: bool) -> Position:
    model, request = frame.agent.model_config, await _request(frame, frame.state.refused_images)
    with _counting_attempts(frame):
        ask = partial(compaction.compact, frame.runtime.models, model, request, refused=overflowed)
        compacted = await frame.paid_once("compaction", ask)
    state = frame.state.but(
        usage=limits.spend(frame.state.usage, compacted.tokens, model.prices, turns=0),
        context_from=frame.step,
        context_tokens=0,
        compactions=frame.state.compactions + 1,
    )
    summary = f"compacted {len(request.messages)} messages to {len(compacted.messages)}"
    head = await frame.commit("compaction", summary, state, messages=compacted.messages)
    return position_at(head.checkpoint)


async def _complete(frame: Frame) -> tuple[Completion, tuple[str, ...]]:
    """An image that the server cannot take would stop the task for good, so it is then left out."""
    refused = frame.state.refused_images
    with _counting_attempts(frame), LiveOutput(frame.head.archive, frame.step) as live:
        complete = partial(frame.runtime.models.complete, frame.agent.model_config, on_text=live.write)
        try:
            return await complete(await _request(frame, refused)), refused
        except OutlastError as error:
            with_images = tuple(m.call_id for m in frame.head.context if m.role == "tool" and m.images)
            if error.kind != "request_refused" or set(with_images) <= set(refused):
                raise
            return await complete(await _request(frame, with_images)), with_images


async def _request(frame: Frame, refused_images: tuple[str, ...]) -> Request:
    agent, messages = frame.agent, frame.head.context
    if refused_images:
        blind = {"images": (), "notices": (prompts.IMAGE_REFUSED,)}
        messages = tuple(
            m.model_copy(update=blind) if m.role == "tool" and m.call_id in refused_images else m
            for m in messages
        )
    return Request(
        instructions=prompts.instructions(agent),
        messages=messages,
        tools=[] if agent.code else await frame.registry.offered(frame.context()),
        cache_key=hashlib.sha256(frame.parent.task.encode()).hexdigest()[:32],
    )


def _estimated_tokens(head: Head) -> int:
    """The server's own count at the last reply, and a guess at what came since."""
    since_reply = takewhile(lambda message: not isinstance(message, Reply), reversed(head.context))
    return head.checkpoint.state.context_tokens + sum(len(message.text) for message in since_reply) // 3


def _can_compact(frame: Frame) -> bool:
    return frame.state.compactions == 0 and compaction.worth_compacting(frame.head.context)


@contextmanager
def _counting_attempts(frame: Frame) -> Iterator[None]:
    try:
        yield
    except Outage as outage:
        attempts = frame.agent.model_config.attempts or frame.runtime.settings.model_attempts
        if attempts and frame.attempt >= attempts:
            raise OutlastError(
                "model_unavailable", f"{outage} (gave up after {frame.attempt} attempts)"
            ) from None
        if outage.retry_after is None:
            outage.retry_after = min(MAX_BACKOFF_S, 0.5 * 2 ** min(frame.attempt - 1, 10))
        raise
