"""Calling an app's functions: tools, predicates, guardrails and hooks, sync or async."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from outlast.agents.tools.threads import in_own_thread
from outlast.core.errors import OutlastError

Callback = Callable[..., Any]
"""Names what it wants by its parameters: any of the call's arguments, `arguments` for all of them as a
dict, `ctx`, `tool` for the tool's name, and in an `after` hook `result`."""

CALLBACK_TIMEOUT_S = 60
ABOUT_A_CALL = frozenset({"arguments", "ctx", "tool"})
"""What every predicate, guardrail and hook of a tool may take."""


def check_callback(
    callback: Callback, role: str, ours: Collection[str], declared: Collection[str] = ()
) -> None:
    """Refuse a misspelt or ambiguous parameter when the app loads, and not when a call depends on it."""
    for name, parameter in inspect.signature(callback).parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            continue
        if parameter.kind == parameter.POSITIONAL_ONLY and parameter.default is parameter.empty:
            raise OutlastError("bad_tool", f"{role} must take `{name}` by name")
        if name in ours and name in declared:
            raise OutlastError(
                "bad_tool", f"{role} takes `{name}`, which is also an argument; take `**kwargs`"
            )
        if name not in ours and name not in declared and parameter.default is parameter.empty:
            names = ", ".join(sorted({*ours, *declared}))
            raise OutlastError("bad_tool", f"{role} takes `{name}`, but can only be given: {names}")


async def ask(callback: Callback, arguments: Mapping[str, Any], **extras: Any) -> Any:
    """Call `callback` with what its parameters name. No argument of the model's can pose as one of ours."""
    available = {**arguments, "arguments": dict(arguments), **extras}
    wanted: dict[str, Any] = {}
    for name, parameter in inspect.signature(callback).parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            wanted = {**arguments, **wanted}
        elif name in available:
            wanted[name] = available[name]
    async with asyncio.timeout(CALLBACK_TIMEOUT_S):
        return await invoke(callback, wanted)


async def invoke(function: Callback, keywords: Mapping[str, Any]) -> Any:
    is_async = inspect.iscoroutinefunction(function)
    try:
        value = function(**keywords) if is_async else in_own_thread(function, **keywords)
        while inspect.isawaitable(value):
            value = await value
        return value
    except SystemExit as stop:
        # Tools often wrap command-line code, which must not take the worker with it.
        raise RuntimeError(f"exited with status {stop.code}") from None
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("something that it waited for was cancelled") from None
