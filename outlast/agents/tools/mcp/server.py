"""`MCPServer`: an MCP server's tools as ordinary tools, under the same rules as any other."""

import asyncio
import hashlib
import logging
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from outlast.agents.tools.callbacks import ABOUT_A_CALL, Callback, check_callback
from outlast.agents.tools.definition import AnyTool, Tool, ToolError, ToolOptions
from outlast.agents.tools.mcp.target import Target
from outlast.core.errors import Outage, OutlastError
from outlast.core.text import preview
from outlast.models.schemas import portable

if TYPE_CHECKING:
    import mcp_types

    from outlast.agents.tools.mcp.connection import Link

logger = logging.getLogger(__name__)

MAX_NAME = 64


class MCPServer:
    """Goes in `Agent(tools=[…])`. A worker connects when an agent first needs the tools.

    `allow`, `needs_approval` and `idempotent` take the server's names or the names that the model sees.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        prefix: str = "",
        allow: Collection[str] | None = None,
        needs_approval: bool | Collection[str] | Callback = False,
        approval_timeout_s: float | None = None,
        idempotent: bool | Collection[str] = False,
        guardrails: Sequence[Callback] = (),
        before: Callback | None = None,
        after: Callback | None = None,
        enabled: bool | Callback = True,
        parallel: bool = True,
        timeout_s: float = 600,
        connect_timeout_s: float = 60,
        refresh_s: float = 30,
    ) -> None:
        """
        Args:
            server: A URL for streamable HTTP or SSE, or a command as a list for stdio.
            prefix: With "docs", the model sees the tool `search` as `docs_search`.
            allow: The only tools to offer.
            idempotent: Which tools may be run again. The server's own hints are never believed.
            connect_timeout_s: For connecting, and for listing the tools.
            refresh_s: How long the list of tools is kept.
        """
        self._target = Target.checked(server, headers or {}, env or {}, cwd, connect_timeout_s)
        if not re.fullmatch(r"[A-Za-z0-9_-]{0,32}", prefix):
            raise self._invalid("`prefix` is at most 32 letters, digits, _ or -")
        if min(timeout_s, connect_timeout_s, 1 if approval_timeout_s is None else approval_timeout_s) <= 0:
            raise self._invalid("a timeout must be above 0")
        callbacks = {"needs_approval": needs_approval, "before": before, "after": after, "enabled": enabled}
        for role, callback in [*callbacks.items(), *(("a guardrail", g) for g in guardrails)]:
            if callable(callback):
                available = {*ABOUT_A_CALL, "result"} if role == "after" else ABOUT_A_CALL
                check_callback(callback, f"{self._target}: {role}", available)

        self._prefix = f"{prefix.removesuffix('_')}_" if prefix else ""
        self._allow = self._selection("allow", True if allow is None else allow)
        self._idempotent = self._selection("idempotent", idempotent)
        self._gated = (
            needs_approval if callable(needs_approval) else self._selection("needs_approval", needs_approval)
        )
        self._options = ToolOptions(
            approval_timeout_s=approval_timeout_s,
            guardrails=guardrails,
            before=before,
            after=after,
            enabled=enabled,
            parallel=parallel,
            timeout_s=timeout_s,
        )
        # The server's tools are made later, so this one shows a mistake in their options now.
        Tool(print, "MCPServer", "", {}, dict).with_options(**self._options)
        self._refresh_s = refresh_s
        self._link: Link | None = None
        self._listing: asyncio.Task[Sequence[AnyTool]] | None = None
        self._fresh_until = 0.0
        self._warned: set[str] = set()

    def __repr__(self) -> str:
        return f"<{self._target}>"

    async def tools(self) -> Sequence[AnyTool]:
        """The tools, sorted by name, so that a change in the server's order cannot spoil the prompt cache."""
        if self._listing is None or (self._listing.done() and time.monotonic() >= self._fresh_until):
            self._fresh_until = time.monotonic() + self._refresh_s
            self._listing = asyncio.create_task(self._list())
            self._listing.add_done_callback(self._forget_failure)
        return await asyncio.shield(self._listing)

    async def close(self) -> None:
        listing, link = self._listing, self._link
        self._listing = self._link = None
        if listing:
            listing.cancel()
        if link:
            await link.close()

    async def _list(self) -> Sequence[AnyTool]:
        if self._link is None:
            # The SDK takes seconds to import, and the worker must go on with its heartbeats.
            module = await asyncio.to_thread(import_module, "outlast.agents.tools.mcp.connection")
            self._link = module.Link(self._target, on_change=self._expire)
        link = self._link
        listed = {item.name: item for item in await link.list_tools()}
        known = {*listed, *map(self._name, listed)}
        if missing := _missing(self._allow, known):
            self._warn(f"`allow` names {missing}, which the server does not have")
        gated = self._gated
        if missing := _missing(gated, known):
            # A misspelt or renamed tool must not run unasked.
            self._warn(
                f"`needs_approval` names {missing}, which the server does not have, so every call asks"
            )
            gated = True
        allowed = [item for name, item in listed.items() if self._selects(self._allow, name)]
        tools = await asyncio.to_thread(lambda: [self._tool(link, item, gated) for item in allowed])
        return sorted(filter(None, tools), key=lambda tool: tool.name)

    def _tool(
        self, link: "Link", listed: "mcp_types.Tool", gated: bool | frozenset[str] | Callback
    ) -> AnyTool | None:
        from outlast.agents.tools.mcp.content import result_parts, validator

        if (validate := validator(listed.input_schema)) is None:
            self._warn(f"{preview(listed.name)!r} is left out, since its input schema is not JSON Schema")
            return None

        async def call(**arguments: Any) -> Any:
            try:
                result = await link.call_tool(listed.name, arguments)
            except (Outage, OutlastError) as error:
                self._expire()
                raise ToolError(f"Not run: {error}") from None
            text, images = result_parts(result)
            if result.is_error:
                raise ToolError(self._target.masked(text) or "The tool failed, and gave no reason.")
            text = self._target.without_keys(text)
            return [text, *images] if images else text or None

        options: ToolOptions = {
            **self._options,
            "name": self._name(listed.name),
            "description": listed.description or listed.title or "",
            "needs_approval": gated if callable(gated) else self._selects(gated, listed.name),
            "idempotent": self._selects(self._idempotent, listed.name),
        }
        parameters = portable(listed.input_schema)
        return Tool(call, parameters=parameters, validate=validate, **options)

    def _name(self, name: str) -> str:
        """The name that the model sees.

        It depends on no other tool, so a change in the server's list cannot move an approval to another tool.
        """
        whole = self._prefix + name
        legal = re.sub(r"[^A-Za-z0-9_-]", "_", whole)
        if legal == whole and 0 < len(whole) <= MAX_NAME:
            return whole
        digest = hashlib.sha256(whole.encode(errors="backslashreplace")).hexdigest()[:8]
        return f"{legal[: MAX_NAME - 9]}_{digest}"

    def _selects(self, selection: bool | frozenset[str], name: str) -> bool:
        return selection if isinstance(selection, bool) else bool(selection & {name, self._name(name)})

    def _selection(self, option: str, value: bool | Collection[str]) -> bool | frozenset[str]:
        if isinstance(value, bool):
            return value
        if isinstance(value, str | Mapping) or not isinstance(value, Collection):
            raise self._invalid(f"`{option}` takes a list of tool names")
        return frozenset(value)

    def _forget_failure(self, listing: "asyncio.Task[Sequence[AnyTool]]") -> None:
        if listing.cancelled() or listing.exception():
            self._expire()

    def _expire(self) -> None:
        self._fresh_until = 0

    def _warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            logger.warning("%s: %s", self._target, problem)

    def _invalid(self, problem: str) -> OutlastError:
        return OutlastError("bad_tool", f"{self._target}: {problem}")


def _missing(selection: object, known: set[str]) -> str:
    return ", ".join(sorted(selection - known)) if isinstance(selection, frozenset) else ""
