"""The agent's and the tool's own hooks around a call."""

from outlast.agents.tools.callbacks import ask
from outlast.agents.tools.context import ToolContext
from outlast.agents.tools.registry import Allowed, Refused, describe_error
from outlast.core.errors import Outage
from outlast.core.text import well_formed
from outlast.engine.runtime import Frame
from outlast.storage.checkpoints.records import Returned


async def before(frame: Frame, call: Allowed, ctx: ToolContext) -> Allowed | Refused:
    for hook in filter(None, (frame.agent.before_tool, call.tool.before)):
        try:
            await ask(hook, call.arguments, ctx=ctx, tool=call.tool.name)
        except Outage:
            raise
        except Exception as error:
            return Refused(f"Not run, because a hook failed: {describe_error(error)}")
    return call


async def after(frame: Frame, call: Allowed, ctx: ToolContext, returned: Returned) -> Returned:
    if returned.final:
        return returned
    for hook in filter(None, (call.tool.after, frame.agent.after_tool)):
        try:
            text = await ask(hook, call.arguments, ctx=ctx, tool=call.tool.name, result=returned.text)
        except Outage:
            raise
        except Exception as error:
            # The hook may have been there to redact the result.
            text = f"The call ran, but its result is withheld because a hook failed: {describe_error(error)}"
            return returned.but(text=well_formed(text), images=(), is_error=True)
        if isinstance(text, str):
            returned = returned.but(text=well_formed(text))
    return returned
