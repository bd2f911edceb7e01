"""A worker's connection to one MCP server. Importing this loads the SDK."""

import asyncio
import contextvars
import logging
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio
import httpx2
import mcp
import mcp_types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from outlast.agents.tools.definition import OutcomeUnknown, ToolError
from outlast.agents.tools.mcp.target import Target
from outlast.core.errors import Outage, OutlastError
from outlast.core.text import preview

logger = logging.getLogger(__name__)

MAX_PAGES = 1000
MAX_MESSAGE_BYTES = 64 * 2**20
_MAY_HAVE_ONLY_SSE = (400, 404, 405)
"""How a server of the older transport answers a POST to its address."""
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_NOT_A_TOOL_SERVER = (mcp_types.METHOD_NOT_FOUND, mcp_types.INVALID_REQUEST, mcp_types.PARSE_ERROR)
# The SDK also uses these for a lost connection, a gateway's error and an answer that it cannot read.
_SAY_NOTHING_OF_THE_OUTCOME = (
    mcp_types.CONNECTION_CLOSED,
    mcp_types.REQUEST_TIMEOUT,
    mcp_types.INTERNAL_ERROR,
    mcp_types.INVALID_REQUEST,
    mcp_types.PARSE_ERROR,
)


class Link:
    """Keeps one connection open, and opens another when that one breaks."""

    def __init__(self, target: Target, on_change: Callable[[], None]) -> None:
        self._target, self._on_change = target, on_change
        self._current: _Connection | None = None
        self._open: set[_Connection] = set()

    async def list_tools(self) -> list[mcp_types.Tool]:
        """Raises `Outage` or `OutlastError`."""
        was_open = self._current is not None and self._current.usable
        connection = self._connection()
        async with connection.use() as client:
            try:
                async with asyncio.timeout(self._target.timeout_s):
                    return await self._pages(client)
            except OutlastError:
                raise
            except Exception as error:
                if isinstance(error, TimeoutError) and connection.users > 1:
                    raise Outage("mcp_unreachable", f"{self._target} is too busy to list its tools") from None
                connection.retire()
                if not was_open:
                    raise connection.explain(error) from None
        return await self.list_tools()

    async def call_tool(
        self, name: str, arguments: dict[str, Any], *, renew: bool = True
    ) -> mcp_types.CallToolResult:
        """Raises `Outage` or `OutlastError` only if the server cannot have begun the call."""
        connection = self._connection()
        async with connection.use() as client:
            try:
                return await client.call_tool(name, arguments)
            except SessionNotFoundError as error:
                # The server has restarted, and turned the request away unread.
                connection.retire()
                if not renew:
                    raise connection.explain(error) from None
            except Exception as error:
                if isinstance(error.__cause__, _NEVER_SENT):
                    raise connection.explain(error) from None
                if isinstance(error, MCPError) and error.code not in _SAY_NOTHING_OF_THE_OUTCOME:
                    raise ToolError(self._target.masked(error.message)) from None
                self._on_change()  # If the server is down, the next step waits for it.
                raise OutcomeUnknown(f"{self._target} gave no result ({connection.cause(error)}).") from None
        return await self.call_tool(name, arguments, renew=False)

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._open))

    def _connection(self) -> "_Connection":
        if self._current is None or not self._current.usable:
            self._current = connection = _Connection(self._target, self._on_change)
            self._open.add(connection)
            connection.owner.add_done_callback(lambda _: self._open.discard(connection))
        return self._current

    async def _pages(self, client: mcp.Client) -> list[mcp_types.Tool]:
        tools, cursor = [], None
        for _ in range(MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
        raise OutlastError("mcp_refused", f"{self._target} has over {MAX_PAGES} pages of tools")


class _Connection:
    """One connection. It has an asyncio task of its own, since one task must enter and leave the client."""

    def __init__(self, target: Target, on_change: Callable[[], None]) -> None:
        self._target, self._on_change = target, on_change
        self.usable = True
        self.users = 0
        self._status = 0
        self._last_words: deque[str] = deque(maxlen=3)
        self._client: mcp.Client | None = None
        self._failure: BaseException = ConnectionError()
        self._settled, self._done = asyncio.Event(), asyncio.Event()
        self.owner = asyncio.create_task(self._own(), context=contextvars.Context())

    @asynccontextmanager
    async def use(self) -> AsyncIterator[mcp.Client]:
        self.users += 1
        try:
            await self._settled.wait()
            if self._client is None:
                raise self.explain(self._failure)
            yield self._client
        finally:
            self.users -= 1
            if not self.usable and not self.users:
                self._done.set()

    def retire(self) -> None:
        """Take no new calls, and close after those under way."""
        self.usable = False
        self._on_change()
        if not self.users:
            self._done.set()

    async def close(self) -> None:
        self._done.set()
        if not self._settled.is_set():
            self.owner.cancel()
        await asyncio.wait([self.owner])

    def cause(self, error: BaseException) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer in {self._target.timeout_s:g} s"
        if isinstance(error, MCPError):
            return preview(self._target.masked(error.message), 300)
        if isinstance(error, OSError) and error.strerror:
            return preview(self._target.masked(f"{error.strerror}: {error.filename}"), 300)
        return type(error).__name__  # Its text may quote a header.

    def explain(self, error: BaseException) -> Outage | OutlastError:
        """Why the server cannot be used."""
        target, status = self._target, self._status
        if target.command:
            said = preview(" | ".join(self._last_words), 600)
            message = f"{target} cannot start ({self.cause(error)}); check its command"
            return OutlastError("mcp_not_started", message + (f". It said: {said}" if said else ""))
        if 300 <= status < 500 and status not in (408, 429):
            suspect = "headers" if status in (401, 403) else "URL"
            return OutlastError("mcp_refused", f"{target} answered HTTP {status}; check its {suspect}")
        if 200 <= status < 300 and isinstance(error, MCPError) and error.code in _NOT_A_TOOL_SERVER:
            return OutlastError(
                "mcp_refused", f"{target} serves no tools ({self.cause(error)}); check its URL"
            )
        cause = f"HTTP {status}" if status >= 400 else self.cause(error)
        return Outage("mcp_unreachable", f"{target} cannot be reached ({cause})")

    async def _own(self) -> None:
        try:
            await self._hold(self._stdio() if self._target.command else self._http())
            if not self._settled.is_set() and self._status in _MAY_HAVE_ONLY_SSE:
                first = self._failure, self._status
                await self._hold(self._sse())
                if not self._settled.is_set() and self._status not in (401, 403):
                    self._failure, self._status = first
        finally:
            self.usable, self._client = False, None
            self._settled.set()

    async def _hold(self, transport: Any) -> None:
        """Connect, and stay connected until this connection is done or fails."""
        # A result that breaks its own schema is still the result of a call that ran.
        client = mcp.Client(transport, cache=None, validate_tool_results=False, message_handler=self._heard)
        try:
            async with asyncio.timeout(self._target.timeout_s) as deadline, client:
                deadline.reschedule(None)
                self._client = client
                self._settled.set()
                await self._done.wait()
        except Exception as error:
            self._failure = error
            while isinstance(self._failure, BaseExceptionGroup):
                self._failure = self._failure.exceptions[0]

    async def _heard(self, message: object) -> None:
        if isinstance(message, mcp_types.ToolListChangedNotification):
            self._on_change()

    def _http_client(self, method: str) -> httpx2.AsyncClient:
        """A client that notes the status of requests with this method, to explain a failure by it."""

        async def sent(request: httpx2.Request) -> None:
            if request.method == method:
                self._status = 0

        async def answered(response: httpx2.Response) -> None:
            if response.request.method == method:
                self._status = response.status_code

        return httpx2.AsyncClient(
            headers=dict(self._target.headers),
            timeout=httpx2.Timeout(self._target.timeout_s, read=None),
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"request": [sent], "response": [answered]},
        )

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        async with (
            self._http_client("POST") as http,
            streamable_http_client(
                self._target.url,
                http_client=http,
                max_sse_event_size=MAX_MESSAGE_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def _sse(self) -> AsyncIterator[Any]:
        transport = sse_client(
            self._target.url,
            httpx_client_factory=lambda *_, **__: self._http_client("GET"),
            max_sse_event_size=MAX_MESSAGE_BYTES,
        )
        async with transport as (read, write), self._until_it_ends(read) as relayed:
            yield relayed, write

    @asynccontextmanager
    async def _until_it_ends(self, messages: Any) -> AsyncIterator[Any]:
        """Relay the server's messages, and retire the connection when they end.

        The SDK would notice only at the next call, and that call's outcome would then be unknown.
        """
        send, receive = anyio.create_memory_object_stream[Any]()

        async def relay() -> None:
            with send:
                async for message in messages:
                    await send.send(message)
                self.retire()

        with receive:
            relaying = asyncio.create_task(relay())
            try:
                yield receive
            finally:
                relaying.cancel()
                await asyncio.gather(relaying, return_exceptions=True)

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        program, *arguments = self._target.command
        parameters = mcp.StdioServerParameters(
            command=program, args=arguments, env=dict(self._target.env), cwd=self._target.cwd
        )
        errors, errors_in = os.pipe()
        logging_errors = threading.Thread(target=self._log, args=(errors,), daemon=True)
        logging_errors.start()
        try:
            with open(errors_in, "w") as log:
                async with (
                    stdio_client(parameters, log) as (read, write),
                    self._until_it_ends(read) as relayed,
                ):
                    yield relayed, write
        finally:
            await asyncio.to_thread(logging_errors.join, 1)

    def _log(self, descriptor: int) -> None:
        with open(descriptor, encoding="utf-8", errors="replace") as lines:
            while line := lines.readline(2**16):
                if said := preview(self._target.masked(line), 1000):
                    self._last_words.append(preview(said, 200))
                    logger.info("%s: %s", self._target, said)
