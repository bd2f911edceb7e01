"""The steps that call the model: for a reply, and for a compaction."""

from itertools import takewhile

from outlast.agents import prompts
from outlast.core.contracts import Usage
from outlast.core.conversation import Workarounds, media_of
from outlast.core.faults import fault_point
from outlast.core.text import digest
from outlast.engine import transitions
from outlast.engine.context import StepContext, cancelled_by_interrupt
from outlast.engine.outcomes import NeedsCompaction, StepOutcome
from outlast.engine.steps import calls, required_tools
from outlast.engine.steps.harness.model import forward
from outlast.engine.steps.spending import check_limits, spending
from outlast.models import clipping, compaction, wire
from outlast.models.base import CompletionRequest, ContextOverflow, RequestRefused
from outlast.models.envelope import Envelope
from outlast.models.outgoing import Outgoing
from outlast.models.workarounds import after_compaction
from outlast.storage.checkpoints.live import LiveOutput
from outlast.storage.checkpoints.state import EnvelopeRef, TaskState

MAX_COMPACTIONS_IN_A_ROW = 10


@cancelled_by_interrupt
async def call_model(ctx: StepContext) -> StepOutcome:
    models, model = ctx.models, ctx.agent.model_config
    await required_tools.for_model(ctx)
    if ctx.agent.harness:
        return await forward(ctx, ctx.agent.harness)
    check_limits(ctx, model)
    if _needs_compaction(ctx):
        return NeedsCompaction()

    endpoint, request = models.endpoint(model), await _request(ctx)
    try:
        async with spending(ctx, model) as (budget, span):
            with LiveOutput(ctx.head.task_store, ctx.step) as live:
                completion = await models.complete(model, request, live.write, budget)
            span.replied(request, completion.reply)
    except (ContextOverflow, RequestRefused) as refusal:
        if not _compaction_may_help(ctx, refusal):
            raise
        return NeedsCompaction(overflowed=True)
    fault_point("model.replied", ctx.step)

    reply = completion.reply
    state = ctx.state.but(
        usage=ctx.state.usage + Usage(turns=1),
        reply_step=ctx.step,
        context_tokens=completion.context_tokens,
        compactions=0,
    )
    if completion.workarounds != request.workarounds:
        state = _remembering(state, endpoint.origin, request, completion.workarounds)
    state, follow_up = transitions.after_reply(ctx.agent, state, reply, await calls.plan(ctx, reply))
    sent = Outgoing(request, endpoint, model.options).with_workarounds(completion.workarounds)
    state, envelope = _recording(ctx, state, sent)
    return ctx.checkpoint(
        "model",
        calls.reply_summary(reply),
        state,
        messages=(reply, *follow_up),
        model=endpoint.model,
        envelope=envelope,
    )


@cancelled_by_interrupt
async def compact(ctx: StepContext) -> StepOutcome:
    models, model = ctx.models, ctx.agent.model_config
    check_limits(ctx, model)
    request, sent = await _request(ctx), list[Outgoing]()
    async with spending(ctx, model) as (budget, _):
        context = await compaction.compact(
            models, model, request, refused=ctx.input.overflowed, budget=budget, on_answered=sent.append
        )
    state = ctx.state.but(
        context_from=ctx.step,
        context_tokens=0,
        compactions=ctx.state.compactions + 1,
        workarounds={origin: after_compaction(known) for origin, known in ctx.state.workarounds.items()},
    )
    summary = f"compacted {len(request.messages)} messages to {len(context)}"
    envelope = Envelope.of(sent[-1], prompt=sent[-1].request.messages[0].text) if sent else None
    return ctx.checkpoint(
        "compaction",
        summary,
        state,
        messages=context,
        model=models.endpoint(model).model,
        envelope=envelope and wire.encode(envelope.model_dump()).decode(),
    )


async def _request(ctx: StepContext) -> CompletionRequest:
    agent = ctx.agent
    origin = ctx.models.endpoint(agent.model_config).origin
    programs = ctx.sandbox.programs(agent)
    instructions = await ctx.registry.instructions(ctx.tool_context())
    return CompletionRequest(
        instructions=prompts.instructions(instructions, agent, programs, ctx.state.protected),
        messages=ctx.head.context,
        tools=[] if agent.code else await ctx.registry.offered(ctx.tool_context()),
        cache_key=digest(ctx.parent.task, 32),
        web_search=agent.web_search,
        workarounds=ctx.state.workarounds.get(origin) or Workarounds(),
    )


def _recording(ctx: StepContext, state: TaskState, sent: Outgoing) -> tuple[TaskState, str | None]:
    """The state with a reference to the request's envelope, and the envelope itself if it has changed."""
    envelope = wire.encode(Envelope.of(sent).model_dump()).decode()
    ref = EnvelopeRef(step=ctx.step, digest=digest(envelope, 24))
    if state.envelope and state.envelope.digest == ref.digest:
        return state, None
    return state.but(envelope=ref), envelope


def _remembering(
    state: TaskState, origin: str, request: CompletionRequest, learned: Workarounds
) -> TaskState:
    """The state with the learned workarounds, and a warning for each file that the server refused."""
    hidden = (request.messages[i] for i in learned.hidden_media if i not in request.workarounds.hidden_media)
    names = [file.name for message in hidden if message.role == "user" for file in message.media]
    warnings = [f"The model's server refused {name}, so the model has not seen it" for name in names]
    return transitions.with_warnings(state.but(workarounds=state.workarounds | {origin: learned}), warnings)


def _needs_compaction(ctx: StepContext) -> bool:
    """Whether the context is too full, by the last reply's token count and an estimate of the rest."""
    context, state = ctx.head.context, ctx.state
    since_reply = takewhile(lambda message: message.role != "assistant", reversed(context))
    added = sum(len(m.text) + sum(map(clipping.media_size, media_of(m))) for m in since_reply) // 3
    is_full = state.context_tokens + added > ctx.models.listing(ctx.agent.model_config).compact_at
    return is_full and state.compactions == 0 and compaction.worth_compacting(context)


def _compaction_may_help(ctx: StepContext, refusal: ContextOverflow | RequestRefused) -> bool:
    if isinstance(refusal, ContextOverflow):
        return ctx.state.compactions < MAX_COMPACTIONS_IN_A_ROW
    # The refusal may mean "too long" in words that we do not know, so one compaction is tried.
    is_unexplained = refusal.status in (400, 422) and refusal.may_be_about_messages
    return is_unexplained and ctx.state.compactions == 0 and compaction.may_be_too_long(ctx.head.context)
