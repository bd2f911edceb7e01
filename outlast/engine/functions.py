"""Calls a function tool on the worker, and turns whatever happens into a result for the model."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from outlast.agents import prompts
from outlast.agents.registry import Allowed, describe_error
from outlast.agents.tools import network
from outlast.agents.tools.callbacks import invoke
from outlast.agents.tools.context import ToolContext
from outlast.agents.tools.definition import Handoff, OutcomeUnknown, ToolError
from outlast.agents.tools.files import Stored
from outlast.agents.tools.threads import in_own_thread
from outlast.core.conversation import Image
from outlast.core.errors import Outage, OutlastError
from outlast.core.secrets import without_secrets
from outlast.core.text import well_formed
from outlast.engine.workspace import StoredWorkspace
from outlast.storage.checkpoints.checkpoint import CallResult
from outlast.storage.checkpoints.state import Transfer
from outlast.storage.snapshots import Snapshot

logger = logging.getLogger(__name__)

MAX_RESULT_CHARACTERS = 64_000_000


async def call_function(
    call: Allowed,
    workspace: StoredWorkspace,
    deadline: asyncio.Timeout,
    tool_context: Callable[[Stored], ToolContext],
) -> CallResult:
    tool, tool_ctx = call.tool, tool_context(workspace)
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
    return result


async def wait_for_turn(turn: "asyncio.Future[Snapshot]", deadline: asyncio.Timeout) -> Snapshot:
    """Wait for the workspace that the earlier calls leave. The call's timeout does not run meanwhile."""
    loop, ends_at = asyncio.get_running_loop(), deadline.when()
    left_s = None if ends_at is None else ends_at - loop.time()
    with suppress(RuntimeError):  # The deadline has passed, or the call has ended.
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
