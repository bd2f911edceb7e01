"""A harness's model step: forward the request that the program waits on, with the worker's key."""

from typing import Any

from outlast.core.contracts import Usage
from outlast.core.conversation import ProgramRequest, Reply
from outlast.core.faults import fault_point
from outlast.engine import transitions
from outlast.engine.context import StepContext
from outlast.engine.steps import calls
from outlast.engine.steps.spending import check_limits, spending
from outlast.harnesses import Harness
from outlast.harnesses.apis import APIS
from outlast.models import wire
from outlast.models.base import CompletionRequest, ContextOverflow, RequestRefused
from outlast.models.config import Model
from outlast.storage.checkpoints.checkpoint import Checkpoint, Relayed
from outlast.storage.checkpoints.live import LiveOutput
from outlast.storage.checkpoints.state import Pending


class _Refused(Exception):
    """A model request is refused. The program gets an API error, and may go on with another request."""


async def forward(ctx: StepContext, harness: Harness) -> Checkpoint:
    program, relayed = transitions.harness_state(harness, ctx.state), ctx.head.relayed
    request = relayed.aside or relayed.request
    model = ctx.agent.model_config
    is_behind = program.phase != "asking" or program.seen < len(ctx.head.context)
    # A fork or a new app may have given the agent another model than the one that the request names.
    if request is None or is_behind or (program.model != model.name and not relayed.aside):
        state = ctx.state.but(harness=program.but(phase="idle"))
        return ctx.checkpoint("sandbox", f"{harness.title} has to be started", state)
    name, purpose = request.fields.get("model"), harness.purpose(request)
    # A command in the sandbox may ask for any model, and the agent's prices apply only to the agent's model.
    prices = model.prices if purpose != "other" or name == model.name else None
    model = model.model_copy(update={"name": name if isinstance(name, str) else None, "prices": prices})
    check_limits(ctx, ctx.agent.model_config if purpose == "other" else model)

    state = ctx.state.but(
        usage=ctx.state.usage + Usage(turns=1),
        reply_step=ctx.step,
        harness=program.but(phase="answered", starts=0, approved={}),
    )
    reply: Reply | None = None
    try:
        body, reply = await _ask(ctx, harness, model, request, live=purpose == "turn")
        if reply.calls and purpose != "turn":
            raise _Refused("Outlast lets only the replies in the conversation call tools.")
        summary = "compacted the conversation" if purpose == "compaction" else "a request from the sandbox"
    except _Refused as refusal:
        error = {"type": "invalid_request_error", "message": str(refusal)}
        body, reply, summary = {"type": "error", "error": error}, None, f"refused: {refusal}"
    fault_point("model.replied", ctx.step)

    fields: dict[str, Any] = {"relayed": Relayed(reply=body), "model": model.name}
    if not (reply and purpose == "turn" and reply.calls):
        pending = transitions.to_harness(ctx.step, f"{harness.title}: go on")
        state = state.but(next="tool", pending=(pending,))
    else:
        state, _ = transitions.after_reply(ctx.agent, state, reply, await _plan(ctx, harness, reply))
    if not (reply and purpose == "turn"):
        return ctx.checkpoint(
            "compaction" if reply and purpose != "other" else "model", summary, state, **fields
        )
    return ctx.checkpoint("model", calls.reply_summary(reply), state, messages=(reply,), **fields)


async def _ask(
    ctx: StepContext, harness: Harness, model: Model, request: ProgramRequest, live: bool
) -> tuple[wire.Json, Reply]:
    """The reply as its server sent it, and a copy in our own form."""
    api, events = APIS[harness.api], list[wire.Json]()
    if not (request.conversation and model.name):
        raise _Refused("Outlast cannot read this request.")
    if ctx.state.limits.cost and not ctx.models.listing(model).has_prices:
        raise _Refused("The task has a cost limit, and the prices of this model are not known.")
    if hosted := api.hosted(request, web_search=ctx.agent.web_search):
        raise _Refused(f"The agent does not allow what the model's server would do by itself here: {hosted}.")
    body = wire.encode(request.body | model.options)
    try:
        async with spending(ctx, model) as (budget, span):
            with LiveOutput(ctx.head.task_store, ctx.step) as output:
                on_text = output.write if live else lambda _: None
                copy = await ctx.models.forward(model, request.headers, body, on_text, events.append, budget)
            if copy.rejection:
                raise _Refused(copy.rejection)
            whole = api.body(events, copy)
            reply = Reply(
                text=copy.text,
                calls=tuple(api.calls(whole)),
                cut_off=copy.cut_off,
                unfinished=copy.unfinished,
            )
            span.replied(CompletionRequest("", ctx.head.context, (), ""), reply)
    except (ContextOverflow, RequestRefused) as refusal:
        raise _Refused(refusal.message) from None
    return whole, reply


async def _plan(ctx: StepContext, harness: Harness, reply: Reply) -> list[Pending]:
    """The agent's own tools and the approvals come first, each in a step. The program then runs the rest.

    A call of the agent's own tool after a built-in call would run out of order, so it is not planned.
    """
    planned = await calls.plan(ctx, reply)
    first_built_in = next((i for i, call in enumerate(reply.calls) if call.built_in), len(planned))
    built_in = [
        each.but(summary=ctx.app.preview(harness.summary(call) or each.summary))
        for each, call in zip(planned, reply.calls, strict=True)
        if call.built_in
    ]
    summary = "; ".join(each.summary for each in built_in) or f"{harness.title}: go on"
    return [
        *planned[:first_built_in],
        *(each for each in built_in if each.gated),
        transitions.to_harness(ctx.step, ctx.app.preview(summary)),
    ]
