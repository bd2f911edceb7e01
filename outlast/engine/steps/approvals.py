"""Asking for approval, and vetting an approver's edit."""

import json
import secrets
from datetime import timedelta
from typing import Any

from pydantic_core import to_json

from outlast.agents import prompts
from outlast.agents.tools.registry import Allowed, Refused
from outlast.core.contracts import Approval, Decided
from outlast.core.conversation import ToolCall
from outlast.core.text import clip, mask
from outlast.engine.runtime import StepContext
from outlast.engine.steps.calls import call_of
from outlast.storage.checkpoints.records import CallResult, now
from outlast.storage.checkpoints.views import call_key

MAX_ASKED_AT_ONCE = 32
MAX_INLINE_ARGUMENT_BYTES = 1000
"""Arguments stand in history twice, so only short ones go whole."""


async def ask_for(ctx: StepContext, first: Allowed) -> list[Approval]:
    """Approvals for the next call and the reply's later gated ones, to be decided together."""
    approvals = [_approval(ctx, call_key(ctx.state, ctx.state.pending[0]), first)]
    for pending in [pending for pending in ctx.state.pending[1:] if pending.gated][: MAX_ASKED_AT_ONCE - 1]:
        key = call_key(ctx.state, pending)
        screened = await ctx.registry.screen(call_of(ctx, ctx.head.reply, pending), ctx.context(key))
        if isinstance(screened, Allowed) and screened.gated:
            approvals.append(_approval(ctx, key, screened))
    return approvals


async def vet_edit(ctx: StepContext, key: str, arguments: dict[str, Any]) -> str | None:
    """Why the call could not run with these arguments, if it could not."""
    pending = next((pending for pending in ctx.state.pending if call_key(ctx.state, pending) == key), None)
    if pending is None:
        return "The call is no longer pending."
    call = edit(call_of(ctx, ctx.head.reply, pending), arguments)
    screened = await ctx.registry.screen(call, ctx.context(key))
    if isinstance(screened, Refused):
        return clip(mask(screened.reason, ctx.runtime.app.secret_values()), 1000)
    return None


def edit(call: ToolCall, arguments: dict[str, Any]) -> ToolCall:
    return call.model_copy(update={"arguments": json.dumps(arguments)})


def with_decision(result: CallResult, decision: Decided | None) -> CallResult:
    """The result under the decision that its call was started by, and with that decision's edit told."""
    decision = result.decision or decision
    edited = (prompts.edited(decision),) if decision and decision.arguments is not None else ()
    return result.but(decision=decision, notices=(*edited, *result.notices))


def _approval(ctx: StepContext, key: str, call: Allowed) -> Approval:
    timeout_s = call.tool.approval_timeout_s or ctx.agent.approval_timeout_s
    arguments = _shortened(call.given, ctx.runtime.app.secret_values())
    return Approval(
        id=secrets.token_hex(8),
        tool=call.tool.name,
        arguments=arguments,
        truncated=arguments != call.given,
        agent=ctx.state.agent,
        call=key,
        opened_at=now(),
        expires_at=now() + timedelta(seconds=timeout_s) if timeout_s else None,
    )


def _shortened(arguments: dict[str, Any], secret_values: list[str]) -> dict[str, Any]:
    whole = to_json(arguments)
    if len(whole) <= MAX_INLINE_ARGUMENT_BYTES and mask(whole.decode(), secret_values) == whole.decode():
        return arguments
    shown = dict(list(arguments.items())[:8])
    for name, value in shown.items():
        text = value if isinstance(value, str) else to_json(value).decode()
        short = clip(mask(text, secret_values), MAX_INLINE_ARGUMENT_BYTES // len(shown))
        shown[name] = value if short == text else short
    return {name[:64]: value for name, value in shown.items()}
