"""Asking for approval, and vetting an approver's edit."""

import asyncio
import json
import secrets
from datetime import timedelta
from typing import Any

from pydantic_core import to_json

from outlast.agents import prompts
from outlast.agents.registry import Allowed, Refused
from outlast.agents.tools.definition import AnyTool
from outlast.core.contracts import Approval, Decided
from outlast.core.conversation import ToolCall
from outlast.core.text import clip, digest, mask
from outlast.engine.context import StepContext
from outlast.engine.outcomes import NeedsApproval
from outlast.engine.steps.calls import call_of, screen
from outlast.storage.checkpoints.actions import ActionLog
from outlast.storage.checkpoints.checkpoint import CallResult
from outlast.storage.checkpoints.records import now
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import call_key, review_key

MAX_ASKED_AT_ONCE = 32
MAX_INLINE_ARGUMENT_BYTES = 1000
"""An approval's arguments are written to workflow history twice, so long ones are cut short."""


async def ask_for(ctx: StepContext, first: Allowed) -> NeedsApproval:
    """Ask for approval of the next call, and of the reply's later calls that need it, all at once."""
    approvals = [_approval(ctx, call_key(ctx.state, ctx.state.pending[0]), first)]
    if ctx.decision:
        approvals[0].notice = _what_changed(ctx, first)
        return NeedsApproval(approvals)
    for pending in [pending for pending in ctx.state.pending[1:] if pending.gated][: MAX_ASKED_AT_ONCE - 1]:
        key = call_key(ctx.state, pending)
        screened = await screen(ctx, call_of(ctx, ctx.head.reply, pending), ctx.tool_context(key))
        if isinstance(screened, Allowed) and screened.gated:
            approvals.append(_approval(ctx, key, screened))
    return NeedsApproval(approvals)


async def vet_edit(ctx: StepContext, key: str, arguments: dict[str, Any]) -> str | None:
    """Why the call could not run with these arguments, if it could not."""
    pending = next((pending for pending in ctx.state.pending if call_key(ctx.state, pending) == key), None)
    if ctx.parent.candidate and key == review_key(ctx.state, ctx.parent.candidate):
        return "A review keeps or undoes the change as it is. Reject it, and say what should be different."
    if pending is None:
        return "The call is no longer pending."
    call = edit(call_of(ctx, ctx.head.reply, pending), arguments)
    screened = await screen(ctx, call, ctx.tool_context(key))
    if isinstance(screened, Refused):
        return clip(mask(screened.reason, ctx.app.secret_values()), 1000)
    return None


def must_ask(ctx: StepContext, call: Allowed) -> bool:
    """An approval covers the call as it was shown, so a tool that has changed since is asked again."""
    if not ctx.decision:
        return call.gated
    return ctx.input.tool_version not in (None, _version(call.tool))


async def store_decision(ctx: StepContext, decision: Decided) -> None:
    """Store the decision with the root task, where a later decider finds it even after the run has ended."""
    root = TaskStore(ctx.store, ctx.head.request.root or ctx.task)
    await asyncio.gather(
        asyncio.to_thread(root.add_decision, decision),
        asyncio.to_thread(ActionLog(root).add_decision, decision),
    )


def edit(call: ToolCall, arguments: dict[str, Any]) -> ToolCall:
    return call.model_copy(update={"arguments": json.dumps(arguments)})


def with_decision(result: CallResult, decision: Decided | None) -> CallResult:
    """Add the decision that started the call to its result, and tell the model if the approver edited it."""
    decision = result.decision or decision
    edited = (prompts.edited(decision),) if decision and decision.arguments is not None else ()
    return result.but(decision=decision, notices=(*edited, *result.notices))


def new(
    ctx: StepContext, key: str, tool: str, arguments: dict[str, Any], timeout_s: float | None = None
) -> Approval:
    timeout_s = timeout_s or ctx.agent.approval_timeout_s
    shown = _shortened(arguments, ctx.app.secret_values())
    return Approval(
        id=secrets.token_hex(8),
        tool=tool,
        arguments=shown,
        truncated=shown != arguments,
        agent=ctx.state.agent,
        call=key,
        opened_at=now(),
        expires_at=now() + timedelta(seconds=timeout_s) if timeout_s else None,
        task=ctx.task,
    )


def _approval(ctx: StepContext, key: str, call: Allowed) -> Approval:
    approval = new(ctx, key, call.tool.name, call.given, call.tool.approval_timeout_s)
    approval.tool_version = _version(call.tool)
    return approval


def _version(tool: AnyTool) -> str:
    return digest(json.dumps([tool.name, tool.parameters], sort_keys=True))[:12]


def _what_changed(ctx: StepContext, call: Allowed) -> str:
    properties = call.tool.parameters.get("properties", {})
    defaults = {
        name: schema["default"]
        for name, schema in properties.items()
        if name not in call.given and isinstance(schema, dict) and "default" in schema
    }
    also = f" It now also runs with {json.dumps(defaults, ensure_ascii=False)}." if defaults else ""
    edited = " The edit of its arguments is not kept." if ctx.decision and ctx.decision.arguments else ""
    return ctx.app.preview(f"The tool has changed since this call was approved.{edited}{also}", 1000)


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
