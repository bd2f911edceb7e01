"""The agent's and the tool's own hooks around a call."""

from outlast.agents.registry import Allowed, Refused, describe_error
from outlast.agents.tools.context import ToolContext
from outlast.core.errors import Outage
from outlast.core.text import well_formed
from outlast.engine.context import StepContext
from outlast.storage.checkpoints.checkpoint import CallResult


async def before(ctx: StepContext, call: Allowed, tool_ctx: ToolContext) -> Allowed | Refused:
    for hook in filter(None, (ctx.agent.before_tool, call.tool.before)):
        try:
            await ctx.effects.call_hook(hook, call.arguments, ctx=tool_ctx, tool=call.tool.name)
        except Outage:
            raise
        except Exception as error:
            return Refused(f"Not run, because a hook failed: {describe_error(error)}")
    return call


async def after(ctx: StepContext, call: Allowed, tool_ctx: ToolContext, result: CallResult) -> CallResult:
    if result.final:
        return result
    for hook in filter(None, (call.tool.after, ctx.agent.after_tool)):
        try:
            text = await ctx.effects.call_hook(
                hook, call.arguments, ctx=tool_ctx, tool=call.tool.name, result=result.text
            )
        except Outage:
            raise
        except Exception as error:
            # The hook may have been there to redact the result.
            text = f"The call ran, but its result is withheld because a hook failed: {describe_error(error)}"
            return result.but(text=well_formed(text), images=(), is_error=True)
        if isinstance(text, str):
            result = result.but(text=well_formed(text))
    return result
