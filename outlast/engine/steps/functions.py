"""Running a function tool on the worker."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_core import to_json

from outlast.agents import prompts
from outlast.agents.tools import network
from outlast.agents.tools.callbacks import invoke
from outlast.agents.tools.context import ToolContext
from outlast.agents.tools.definition import Handoff, OutcomeUnknown, ToolError
from outlast.agents.tools.registry import Allowed, describe_error
from outlast.agents.tools.threads import in_own_thread
from outlast.core.conversation import Image
from outlast.core.errors import Outage, OutlastError
from outlast.core.faults import fault_point
from outlast.core.secrets import without_secrets
from outlast.core.text import well_formed
from outlast.engine.context import StepContext
from outlast.engine.steps import hooks
from outlast.engine.workspace import StoredWorkspace
from outlast.storage.checkpoints.records import CallResult, Transfer
from outlast.storage.snapshots import Snapshot

logger = logging.getLogger(__name__)

MAX_RESULT_CHARACTERS = 64_000_000


async def run_function(ctx: StepContext, key: str, ahead: int, call: Allowed) -> CallResult:
    """Run the call, or join it. `ahead` calls of the same reply come before it and may still be running."""
    start = partial(_run, ctx, key, ahead, call)
    await ctx.confirmed()
    return await ctx.session.calls.run(key, ctx.step + ahead, call, ctx.decision, start)


async def earlier_result(ctx: StepContext, key: str, tool_ctx: ToolContext) -> CallResult | None:
    """What an earlier attempt made of a call that is not to run now, fit for the model to read."""
    result, call = await ctx.session.calls.earlier(key), ctx.session.calls.started_as(key)
    return await hooks.after(ctx, call, tool_ctx, result) if result and call else result


async def _run(ctx: StepContext, key: str, ahead: int, call: Allowed) -> CallResult:
    tool, deadline = call.tool, asyncio.timeout(call.tool.timeout_s)
    base = partial(_wait_for_turn, ctx.session.calls[key].turn, deadline) if ahead else ctx.parent.workspace
    workspace = StoredWorkspace(ctx.runtime.snapshots, ctx.task, base)
    tool_ctx = ctx.tool_context(key, workspace)
    keywords = (
        {**call.arguments, tool.context_parameter: tool_ctx} if tool.context_parameter else call.arguments
    )
    try:
        async with deadline:
            result = _result_of(await invoke(tool.function, keywords))
        if tool_ctx.files.written:
            try:
                result = result.but(workspace=await in_own_thread(workspace.write, tool_ctx.files.written))
            except OutlastError as error:
                result = result.but(is_error=True, notices=(prompts.workspace_refused(error.message),))
    except Exception as error:
        if isinstance(error, Outage) and tool.idempotent:
            raise Outage(error.kind, without_secrets(error.message), error.retry_after) from None
        if not isinstance(error, ToolError):
            logger.warning("The tool %s failed: %s", tool.name, type(error).__name__)
        text = f"Timed out after {tool.timeout_s:g} s." if deadline.expired() else describe_error(error)
        result = CallResult(text=well_formed(text), is_error=True)
        if (deadline.expired() or isinstance(error, OutcomeUnknown)) and not tool.idempotent:
            result = result.but(text=f"{result.text} {prompts.OUTCOME_UNKNOWN}", outcome="unknown")
    finally:
        workspace.closed = True
    fault_point("call.returned", ctx.step + ahead)
    return result


async def _wait_for_turn(turn: "asyncio.Future[Snapshot]", deadline: asyncio.Timeout) -> Snapshot:
    """The call's own time stands still while it waits for the calls before it."""
    loop, ends_at = asyncio.get_running_loop(), deadline.when()
    left_s = None if ends_at is None else ends_at - loop.time()
    with suppress(RuntimeError):  # It has expired or ended.
        deadline.reschedule(None)
    try:
        return await asyncio.shield(turn)
    finally:
        if left_s is not None:
            with suppress(RuntimeError):
                deadline.reschedule(loop.time() + left_s)


def _result_of(value: Any) -> CallResult:
    if isinstance(value, network.Grant):
        return CallResult(text=network.granted(value), granted_hosts=value.hosts)
    if isinstance(value, Handoff):
        transfer = Transfer(agent=value.agent, note=well_formed(value.note))
        return CallResult(text=f"Handing off to {value.agent}.", transfer=transfer)
    parts = value if isinstance(value, list | tuple) and any(isinstance(v, Image) for v in value) else [value]
    images = tuple(part for part in parts if isinstance(part, Image))
    text = "\n".join(_text(part) for part in parts if not isinstance(part, Image))
    if len(text) > MAX_RESULT_CHARACTERS:
        raise ToolError(
            f"The tool ran, but its result is over the limit of {MAX_RESULT_CHARACTERS:,} characters."
        )
    return CallResult(text=well_formed(text), images=images)


def _text(value: Any) -> str:
    if value is None:
        return "Done."
    return value if isinstance(value, str) else to_json(value, fallback=str, bytes_mode="base64").decode()
