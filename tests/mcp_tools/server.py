"""A real MCP server: `server.py DIRECTORY [PORT [sessions|sse]]`.

It serves the tools in DIRECTORY/tools.json, two to a page, and notes each call in DIRECTORY/calls.
"""

import json
import os
import sys
from pathlib import Path

import anyio
import mcp_types as types
import uvicorn
from mcp.server import Server
from mcp.server.sse import SseServerTransport
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

directory = Path(sys.argv[1])


def note(file, line):
    with (directory / file).open("a") as lines:
        print(json.dumps(line), file=lines)


async def list_tools(ctx, params):
    tools = json.loads((directory / "tools.json").read_text())
    start = int(params.cursor) if params and params.cursor else 0
    if not start:
        note("listings", len(tools))
    more = str(start + 2) if start + 2 < len(tools) else None
    return types.ListToolsResult(tools=[types.Tool(**t) for t in tools[start : start + 2]], next_cursor=more)


async def call_tool(ctx, params):
    arguments = params.arguments or {}
    note("calls", [params.name, arguments])
    match params.name:
        case "crash":
            os._exit(1)
        case "hang":
            await anyio.sleep_forever()
        case "refuse":
            raise MCPError(code=types.INVALID_PARAMS, message=arguments["text"])
        case "answer":
            return types.CallToolResult(**arguments)
        case "variables":
            text = json.dumps(sorted(os.environ))
        case _:
            text = f"{params.name} got {json.dumps(arguments)}"
    return types.CallToolResult(content=[types.TextContent(text=text)])


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_stdio():
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


def sse_app():
    transport = SseServerTransport("/messages/")

    async def stream(request):
        async with transport.connect_sse(request.scope, request.receive, request._send) as (read, write):
            await server.run(read, write, server.create_initialization_options())
        return PlainTextResponse("")

    return Starlette(routes=[Route("/mcp", stream), Mount("/messages/", transport.handle_post_message)])


def serve_http(port, sessions):
    app = sse_app() if "sse" in sys.argv else server.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] == "http":
            headers = dict(scope["headers"])
            if headers.get(b"authorization") != b"Bearer open-sesame":
                return await PlainTextResponse(f"Bad key in {headers}", 401)(scope, receive, send)
            # As a server from before the sessionless protocol does.
            if sessions and headers.get(b"mcp-method") == b"server/discover":
                return await PlainTextResponse("Initialize first", 400)(scope, receive, send)
        return await app(scope, receive, send)

    uvicorn.run(guarded, host="127.0.0.1", port=port, log_level="warning")


note("starts", os.getpid())
if len(sys.argv) > 2:
    serve_http(int(sys.argv[2]), "sessions" in sys.argv)
else:
    anyio.run(serve_stdio)
