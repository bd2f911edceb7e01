"""One agent's tools: which the model is offered, and whether a call may run."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from outlast.agents.agent import Agent
from outlast.agents.tools import builtin, waits
from outlast.agents.tools.callbacks import Callback, ask
from outlast.agents.tools.context import ToolContext
from outlast.agents.tools.definition import AnyTool, Tool, ToolError
from outlast.core.contracts import check_nesting, explain
from outlast.core.conversation import ToolCall
from outlast.core.errors import Outage, OutlastError
from outlast.core.secrets import without_secrets
from outlast.core.text import preview, well_formed
from outlast.models.base import ToolSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Allowed:
    tool: AnyTool
    given: dict[str, Any]
    """The arguments as JSON."""
    arguments: dict[str, Any]
    """The arguments as the function takes them."""
    gated: bool


@dataclass(frozen=True)
class Refused:
    reason: str


def parse_arguments(text: str) -> dict[str, Any]:
    arguments = from_json(text.strip() or "{}", allow_inf_nan=False)
    if not isinstance(arguments, dict):
        raise ValueError("expected a JSON object")
    return check_nesting(arguments)


def describe_error(error: BaseException) -> str:
    return without_secrets(str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}")


async def _refusal(guardrails: Iterable[Callback], arguments: Mapping[str, Any], **extras: Any) -> str | None:
    """The reason of the first guardrail that refuses. One that raises an error refuses too."""
    for guardrail in guardrails:
        try:
            verdict = await ask(guardrail, arguments, **extras)
        except Outage:
            raise
        except Exception as error:
            return describe_error(error) or "not allowed"
        if verdict not in (None, True, ""):
            return str(verdict or "not allowed")
    return None


class Registry:
    def __init__(self, agent: Agent, colleagues: Mapping[str, str], subagents: Mapping[str, str]) -> None:
        """The agents that this one can hand off to and delegate to, with their descriptions."""
        self._agent = agent
        self._toolsets = [item for item in agent.tools if not isinstance(item, Tool)]
        defaults = [
            *(builtin.SANDBOX_TOOLS if agent.sandbox_tools and not agent.harness else ()),
            *([builtin.handoff] if colleagues else ()),
            *([waits.delegate] if subagents else ()),
        ]
        own = [item for item in agent.tools if isinstance(item, Tool)]
        # A built-in tool that is listed under a new name must not stay on offer, ungated, under its old one.
        listed = {tool.function for tool in own}
        # Nor may a patch get around the approval or the hooks that an agent gave to the other file tools.
        if listed & {builtin.write_file.function, builtin.edit_file.function}:
            listed.add(builtin.apply_patch.function)
        targets: dict[object, Mapping[str, str]] = {
            builtin.handoff.function: colleagues,
            waits.delegate.function: subagents,
        }
        self._tools = {
            tool.name: builtin.offering(tool, targets[tool.function]) if tool.function in targets else tool
            for tool in [*(tool for tool in defaults if tool.function not in listed), *own]
        }

    @property
    def shell(self) -> str:
        """The name under which this agent has the shell."""
        names = (name for name, tool in self._tools.items() if tool.function is builtin.shell.function)
        return next(names, builtin.shell.name)

    @property
    def has_toolsets(self) -> bool:
        return bool(self._toolsets)

    def is_own(self, name: str) -> bool:
        """Whether the tool is built in or defined by the app, and does not come from an MCP server."""
        return name in self._tools

    def waits(self, name: str) -> bool:
        return name in self._tools and self._tools[name].waits

    async def has(self, name: str) -> bool:
        return self.is_own(name) or name in await self._all()

    async def instructions(self, ctx: ToolContext) -> str:
        """The agent's own instructions, without what Outlast adds."""
        agent = self._agent
        if not callable(agent.instructions):
            return agent.instructions or ""
        try:
            text = await ask(agent.instructions, {}, ctx=ctx, agent=agent)
            if not isinstance(text, str):
                raise ToolError(f"it returned {type(text).__name__}, not text")
        except Outage:
            raise
        except Exception as error:
            message = f"The function in {agent.name}'s `instructions` failed: {describe_error(error)}"
            raise OutlastError("bad_instructions", preview(message, 1000)) from None
        return well_formed(text)

    async def screen_input(self, text: str, ctx: ToolContext) -> Refused | None:
        """Whether the model may read a prompt, or what a person has sent."""
        reason = await _refusal(self._agent.input_guardrails, {}, ctx=ctx, text=text)
        return Refused(reason) if reason else None

    async def offered(self, ctx: ToolContext) -> list[ToolSpec]:
        tools = (await self._all()).values()
        return [ToolSpec(t.name, t.description, t.parameters) for t in tools if await _is_enabled(t, ctx)]

    async def screen(self, call: ToolCall, ctx: ToolContext) -> Allowed | Refused:
        """Look the call up, validate it, guard it, and see whether it needs approval. Runs nothing."""
        tool: AnyTool | None
        if call.built_in and self._agent.harness:
            tool = builtin.of_harness(call.name, self._agent.harness.needs_approval)
        else:
            tool = self._tools.get(call.name) or (await self._all()).get(call.name)
        if tool is None or not await _is_enabled(tool, ctx):
            names = ", ".join(spec.name for spec in await self.offered(ctx)) or "none"
            return Refused(f"There is no tool named {preview(call.name)!r}. The tools are: {names}.")
        try:
            given = parse_arguments(call.arguments)
            arguments = tool.validate(given)
        except ValidationError as error:
            return Refused(f"Invalid arguments for {tool.name}: {explain(error)}")
        except Exception as error:
            return Refused(f"Invalid arguments for {tool.name}: {error}")

        guardrails = (*self._agent.guardrails, *tool.guardrails)
        if reason := await _refusal(guardrails, arguments, ctx=ctx, tool=tool.name):
            return Refused(f"A guardrail refused this call: {reason}")
        return Allowed(tool, given, arguments, await _is_gated(tool, arguments, ctx))

    async def _all(self) -> dict[str, AnyTool]:
        tools = dict(self._tools)
        for toolset in self._toolsets:
            for tool in await toolset.tools():
                if tools.setdefault(tool.name, tool) is not tool:
                    message = (
                        f"{self._agent.name} has two tools named {tool.name!r}; give the server a prefix"
                    )
                    raise OutlastError("bad_tool", message)
        return tools


async def _is_enabled(tool: AnyTool, ctx: ToolContext) -> bool:
    return await _holds(tool.enabled, tool, {}, ctx, if_broken=False)


async def _is_gated(tool: AnyTool, arguments: dict[str, Any], ctx: ToolContext) -> bool:
    return await _holds(tool.needs_approval, tool, arguments, ctx, if_broken=True)


async def _holds(
    rule: Any, tool: AnyTool, arguments: dict[str, Any], ctx: ToolContext, if_broken: bool
) -> bool:
    if not callable(rule):
        return bool(rule)
    try:
        return bool(await ask(rule, arguments, ctx=ctx, tool=tool.name))
    except Outage:
        raise
    except Exception:
        logger.exception("A predicate of the tool %s failed, so the safe answer is taken", tool.name)
        return if_broken
