"""The steps that call the model: for a reply, and for a compaction."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile

from outlast.agents import prompts
from outlast.core.contracts import Usage
from outlast.core.conversation import Reply
from outlast.core.errors import Outage, OutlastError
from outlast.core.faults import fault_point
from outlast.engine import transitions
from outlast.engine.context import StepContext, StepOutcome
from outlast.engine.steps import calls, limits
from outlast.models import compaction
from outlast.models.base import Completion, CompletionRequest, ContextOverflow
from outlast.storage.checkpoints.live import LiveOutput
from outlast.storage.checkpoints.loaded import LoadedCheckpoint

COMPACT_AT = 0.8
"""The share of the context window at which the conversation is compacted."""
MAX_COMPACTIONS_IN_A_ROW = 10
MAX_BACKOFF_S = 30


async def call_model(ctx: StepContext) -> StepOutcome:
    agent, model = ctx.agent, ctx.agent.model_config
    limits.check_before_model(agent, ctx.state)
    if _estimated_tokens(ctx.head) > COMPACT_AT * model.context_window and _can_compact(ctx):
        return ctx.unfinished(next="compact")

    try:
        completion, refused_images = await _complete(ctx)
    except ContextOverflow:
        if ctx.state.compactions >= MAX_COMPACTIONS_IN_A_ROW:
            raise
        return ctx.unfinished(next="compact", overflowed=True)
    fault_point("model.replied", ctx.step)

    reply, tokens = completion.reply, completion.tokens
    ctx.session.charge(limits.spend(Usage(), tokens, model.prices, turns=0))
    state = ctx.state.but(
        usage=ctx.state.usage + Usage(turns=1),
        reply_step=ctx.step,
        context_tokens=tokens.input + tokens.output,
        compactions=0,
        refused_images=refused_images,
    )
    state, follow_up = transitions.after_reply(agent, state, reply, await calls.plan(ctx, reply))
    summary = reply.text.strip() or ", ".join(call.name for call in reply.calls) or "(empty reply)"
    return ctx.checkpoint("model", summary, state, messages=(reply, *follow_up))


async def compact(ctx: StepContext) -> StepOutcome:
    model, request = ctx.agent.model_config, await _request(ctx, ctx.state.refused_images)
    with _counting_attempts(ctx):
        compacted = await compaction.compact(ctx.runtime.models, model, request, refused=ctx.input.overflowed)
    ctx.session.charge(limits.spend(Usage(), compacted.tokens, model.prices, turns=0))
    state = ctx.state.but(
        context_from=ctx.step,
        context_tokens=0,
        compactions=ctx.state.compactions + 1,
    )
    summary = f"compacted {len(request.messages)} messages to {len(compacted.messages)}"
    return ctx.checkpoint("compaction", summary, state, messages=compacted.messages)


async def _complete(ctx: StepContext) -> tuple[Completion, tuple[str, ...]]:
    """An image that the server cannot take would stop the task for good, so it is then left out."""
    refused = ctx.state.refused_images
    with _counting_attempts(ctx), LiveOutput(ctx.head.task_store, ctx.step) as live:
        complete = partial(ctx.runtime.models.complete, ctx.agent.model_config, on_text=live.write)
        try:
            return await complete(await _request(ctx, refused)), refused
        except OutlastError as error:
            with_images = tuple(m.call_id for m in ctx.head.context if m.role == "tool" and m.images)
            if error.kind != "request_refused" or set(with_images) <= set(refused):
                raise
            return await complete(await _request(ctx, with_images)), with_images


async def _request(ctx: StepContext, refused_images: tuple[str, ...]) -> CompletionRequest:
    agent, messages = ctx.agent, ctx.head.context
    if refused_images:
        blind = {"images": (), "notices": (prompts.IMAGE_REFUSED,)}
        messages = tuple(
            m.model_copy(update=blind) if m.role == "tool" and m.call_id in refused_images else m
            for m in messages
        )
    return CompletionRequest(
        instructions=prompts.instructions(agent),
        messages=messages,
        tools=[] if agent.code else await ctx.registry.offered(ctx.tool_context()),
        cache_key=hashlib.sha256(ctx.parent.task.encode()).hexdigest()[:32],
    )


def _estimated_tokens(head: LoadedCheckpoint) -> int:
    """The server's own count at the last reply, and a guess at what came since."""
    since_reply = takewhile(lambda message: not isinstance(message, Reply), reversed(head.context))
    return head.checkpoint.state.context_tokens + sum(len(message.text) for message in since_reply) // 3


def _can_compact(ctx: StepContext) -> bool:
    return ctx.state.compactions == 0 and compaction.worth_compacting(ctx.head.context)


@contextmanager
def _counting_attempts(ctx: StepContext) -> Iterator[None]:
    try:
        yield
    except Outage as outage:
        attempts = ctx.agent.model_config.attempts or ctx.runtime.settings.model_attempts
        if attempts and ctx.attempt >= attempts:
            raise OutlastError(
                "model_unavailable", f"{outage} (gave up after {ctx.attempt} attempts)"
            ) from None
        if outage.retry_after is None:
            outage.retry_after = min(MAX_BACKOFF_S, 0.5 * 2 ** min(ctx.attempt - 1, 10))
        raise
