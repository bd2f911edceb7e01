"""`@tool`: a typed function, and the rules under which a model may call it."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import (
    Any,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
    runtime_checkable,
)

from outlast.agents.field_types import wrong_type
from outlast.agents.tools.callbacks import ABOUT_A_CALL, Callback, check_callback
from outlast.agents.tools.schema import Signature
from outlast.core.errors import OutlastError

P = ParamSpec("P")
R = TypeVar("R")


class ToolError(Exception):
    """Raise it to give the model just this message as the call's error."""


class OutcomeUnknown(ToolError):
    """Raise it when the call may or may not have had its effect, such as after a lost connection."""


@dataclass(frozen=True)
class Handoff:
    """Return it from a tool to pass the task to one of the agent's `handoffs`."""

    agent: str
    note: str = ""


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    needs_approval: bool | Callback
    approval_timeout_s: float | None
    guardrails: Sequence[Callback]
    before: Callback | None
    after: Callback | None
    timeout_s: float
    enabled: bool | Callback
    idempotent: bool
    parallel: bool


@dataclass(frozen=True, eq=False)
class Tool(Generic[P, R]):
    function: Callable[P, R]
    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON schema that the model is shown."""
    validate: Callable[[dict[str, Any]], dict[str, Any]]
    """From the model's JSON to keyword arguments. Raises ValueError."""
    context_parameter: str | None = None
    in_sandbox: bool = False
    """The function only describes an operation, which the sandbox carries out."""
    waits: bool = False
    """The function only says what to wait for, and the task's workflow waits."""

    needs_approval: bool | Callback = False
    approval_timeout_s: float | None = None
    """An approval that stays open this long is rejected. By default, the agent's."""
    guardrails: Sequence[Callback] = ()
    """Each refuses a call by returning the reason or False, before anyone is asked to approve it."""
    before: Callback | None = None
    after: Callback | None = None
    """May return text to replace the result."""
    timeout_s: float = 600
    enabled: bool | Callback = True
    idempotent: bool = False
    """Safe to run again with the same `ctx.idempotency_key`. Any other tool is started at most once."""
    parallel: bool = True
    """May run beside other function calls of the same reply."""

    def __post_init__(self) -> None:
        if problem := wrong_type(self):
            raise OutlastError("bad_tool", f"{self.name}: {problem}")
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise OutlastError("bad_tool", f"Tool name {self.name!r} must be 1 to 64 letters, digits, _ or -")
        expiry = self.approval_timeout_s
        if not (self.timeout_s > 0 and (expiry is None or 0 < expiry < math.inf)):
            raise OutlastError(
                "bad_tool", f"{self.name}: a timeout must be above 0, and an approval's finite"
            )
        given = ABOUT_A_CALL
        for role, callback, available in [
            ("needs_approval", self.needs_approval, given),
            ("before", self.before, given),
            ("after", self.after, {*given, "result"}),
            ("enabled", self.enabled, given),
            *(("a guardrail", guardrail, given) for guardrail in self.guardrails),
        ]:
            if callable(callback):
                declared = () if role == "enabled" else self.parameters.get("properties", ())
                check_callback(callback, f"{self.name}: {role}", available, declared)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def with_options(self, **options: Unpack[ToolOptions]) -> Self:
        """A copy with other rules, such as `shell.with_options(needs_approval=True)`."""
        return replace(self, **options)


AnyTool = Tool[..., Any]


@runtime_checkable
class Toolset(Protocol):
    """Tools that are only known at run time, such as an MCP server's."""

    async def tools(self) -> Sequence[AnyTool]:
        """Raises `Outage` or `OutlastError` if they cannot be listed."""

    async def close(self) -> None: ...


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a function a tool. The model is shown its signature and docstring."""
    if function is None:
        return lambda function: tool(function, **options)
    signature = Signature(function)
    named: ToolOptions = {"name": signature.name, "description": signature.description, **options}
    return Tool(
        function,
        parameters=signature.parameters,
        validate=signature.validate,
        context_parameter=signature.context_parameter,
        **named,
    )
