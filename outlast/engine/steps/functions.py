"""Running a function tool on the worker."""

import asyncio
import logging
from functools import partial
from typing import Any

from pydantic_core import to_json

from outlast.agents import prompts
from outlast.agents.tools.callbacks import invoke
from outlast.agents.tools.context import ToolContext
from outlast.agents.tools.definition import Handoff, OutcomeUnknown, ToolError
from outlast.agents.tools.registry import Allowed, describe_error
from outlast.agents.tools.threads import in_own_thread
from outlast.core.conversation import Image
from outlast.core.errors import OutlastError
from outlast.core.faults import fault_point
from outlast.core.text import well_formed
from outlast.engine.runtime import Frame
from outlast.engine.steps import hooks
from outlast.storage.checkpoints.records import Returned, Transfer

logger = logging.getLogger(__name__)

MAX_RESULT_CHARACTERS = 64_000_000


async def run_function(frame: Frame, key: str, ahead: int, call: Allowed) -> Returned:
    """Run the call, or join it. `ahead` calls of the same reply come before it and may still be running."""
    start = partial(_run, frame, key, ahead, call)
    return await frame.runtime.ledger.run(frame.head, key, frame.step + ahead, call, frame.decision, start)


async def earlier_result(frame: Frame, key: str, ctx: ToolContext) -> Returned | None:
    """What an earlier attempt made of a call that is not to run now, fit for the model to read."""
    ledger = frame.runtime.ledger
    returned = await ledger.earlier(frame.head, key)
    call = ledger.started(frame.head.archive.task, key)
    return await hooks.after(frame, call, ctx, returned) if returned and call else returned


async def _run(frame: Frame, key: str, ahead: int, call: Allowed) -> Returned:
    tool, workspace = call.tool, frame.workspace(ahead)
    ctx = frame.context(key, workspace)
    keywords = {**call.arguments, tool.context_parameter: ctx} if tool.context_parameter else call.arguments
    deadline = asyncio.timeout(tool.timeout_s)
    try:
        async with deadline:
            returned = _returned(await invoke(tool.function, keywords))
        if ctx.files.written:
            try:
                returned = returned.but(workspace=await in_own_thread(workspace.write, ctx.files.written))
            except OutlastError as error:
                returned = returned.but(is_error=True, notices=(prompts.workspace_refused(error.message),))
    except Exception as error:
        if not isinstance(error, ToolError):
            logger.warning("The tool %s failed: %s", tool.name, type(error).__name__)
        text = f"Timed out after {tool.timeout_s:g} s." if deadline.expired() else describe_error(error)
        returned = Returned(text=well_formed(text), is_error=True)
        if (deadline.expired() or isinstance(error, OutcomeUnknown)) and not tool.idempotent:
            returned = returned.but(text=f"{returned.text} {prompts.OUTCOME_UNKNOWN}", outcome="unknown")
    finally:
        workspace.closed = True
    fault_point("call.returned", frame.step + ahead)
    return returned


def _returned(value: Any) -> Returned:
    if isinstance(value, Handoff):
        transfer = Transfer(agent=value.agent, note=well_formed(value.note))
        return Returned(text=f"Handing off to {value.agent}.", transfer=transfer)
    parts = value if isinstance(value, list | tuple) and any(isinstance(v, Image) for v in value) else [value]
    images = tuple(part for part in parts if isinstance(part, Image))
    text = "\n".join(_text(part) for part in parts if not isinstance(part, Image))
    if len(text) > MAX_RESULT_CHARACTERS:
        raise ToolError(
            f"The tool ran, but its result is over the limit of {MAX_RESULT_CHARACTERS:,} characters."
        )
    return Returned(text=well_formed(text), images=images)


def _text(value: Any) -> str:
    if value is None:
        return "Done."
    return value if isinstance(value, str) else to_json(value, fallback=str, bytes_mode="base64").decode()
