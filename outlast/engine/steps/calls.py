"""The calls in a reply: planning them, and turning a pending one back into a name and arguments."""

import json
from contextlib import suppress

from outlast.agents.code_blocks import code_blocks
from outlast.agents.registry import Allowed, Refused, parse_arguments
from outlast.agents.tools.context import ToolContext
from outlast.agents.tools.network import request_network
from outlast.core.conversation import Reply, ToolCall
from outlast.core.errors import Error, OutlastError
from outlast.engine.context import StepContext
from outlast.storage.checkpoints.state import Pending

_MAIN_ARGUMENTS = ("command", "cmd", "path", "file_path")


async def plan(ctx: StepContext, reply: Reply) -> list[Pending]:
    """Tell the workflow which calls need a sandbox or a person, and which can run side by side."""
    if ctx.agent.code and not reply.calls:
        blocks = [] if reply.cut_off else code_blocks(reply.text)
        drafts = [
            Pending(source="code", index=i, summary=f"{b.language}: {b.code}") for i, b in enumerate(blocks)
        ]
    else:
        drafts = [
            Pending(source="call", index=i, summary=_summary(call)) for i, call in enumerate(reply.calls)
        ]

    planned = []
    for draft in drafts:
        draft = draft.but(summary=ctx.app.preview(draft.summary))
        screened = None
        # An error here must not lose a reply that is paid for. The call's own step screens it again.
        with suppress(Error):
            screened = await screen(ctx, call_of(ctx, reply, draft), ctx.tool_context())
        if isinstance(screened, Allowed):
            tool = screened.tool
            draft = draft.but(
                in_sandbox=tool.in_sandbox,
                gated=screened.gated,
                parallel=tool.parallel and not tool.in_sandbox and not screened.gated,
                known=True,
                from_server=not ctx.registry.is_own(tool.name),
            )
        planned.append(draft)
    return planned


async def screen(ctx: StepContext, call: ToolCall, tool_ctx: ToolContext) -> Allowed | Refused:
    """Check the call's arguments and guardrails.

    A request for a host that cannot be granted is refused here.
    """
    screened = await ctx.registry.screen(call, tool_ctx)
    if isinstance(screened, Allowed) and screened.tool.function is request_network.function:
        try:
            ctx.sandbox.check_hosts(ctx.agent, screened.arguments["hosts"])
        except OutlastError as error:
            return Refused(f"This cannot be granted. {error}")
    return screened


def call_of(ctx: StepContext, reply: Reply, pending: Pending) -> ToolCall:
    if pending.source == "call":
        return reply.calls[pending.index]
    if pending.source == "code":
        command = code_blocks(reply.text)[pending.index].command
        return ToolCall(id="code", name=ctx.registry.shell, arguments=json.dumps({"command": command}))
    return ToolCall(id=pending.source, name=pending.source, arguments="{}")


def reply_summary(reply: Reply) -> str:
    if reply.rejection:
        return "(the server rejected a call)"
    return reply.text.strip() or ", ".join(call.name for call in reply.calls) or "(empty reply)"


def _summary(call: ToolCall) -> str:
    """The tool and its first argument, as in "shell: pytest -x"."""
    with suppress(ValueError, StopIteration):
        arguments = parse_arguments(call.arguments)
        first = next(filter(None, map(arguments.get, _MAIN_ARGUMENTS)), None) or next(
            iter(arguments.values())
        )
        return f"{call.name}: {first if isinstance(first, str) else json.dumps(first, ensure_ascii=False)}"
    return call.name
