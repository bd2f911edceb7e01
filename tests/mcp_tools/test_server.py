"""`MCPServer` by itself, against real server processes."""

import asyncio
import base64
import socket
import subprocess
import sys

import mcp_types
import psutil
import pytest

from outlast import Image, MCPServer, OutlastError, ToolError
from outlast.agents.tools.mcp.content import MAX_TEXT_CHARACTERS, result_parts, validator
from outlast.core.errors import Outage
from outlast.core.text import clip
from tests.mcp_tools.conftest import HEADERS, over, spec
from tests.support.waiting import until_async

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(8)).decode()


async def by_name(server):
    return {tool.name: tool for tool in await server.tools()}


async def test_one_process_one_listing_and_a_new_process_when_it_dies(host, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the worker's own")
    broken = {"name": "broken", "input_schema": {"type": "object", "properties": {"a": {"type": "nope"}}}}
    host.offer("variables", "a_b", "x" * 80, "a.b", "x" * 81, broken)
    server = host.client(prefix="srv", env={"GIVEN": "yes"})

    first, *others = await asyncio.gather(*(server.tools() for _ in range(5)))
    names = [tool.name for tool in first]
    assert names == sorted(set(names)) and len(names) == 5
    assert all(other is first for other in [*others, await server.tools()])
    assert (len(host.noted("starts")), len(host.noted("listings"))) == (1, 1)
    tools = await by_name(server)
    assert await tools[names[1]]() == "a.b got {}"
    variables = await tools["srv_variables"]()
    assert "GIVEN" in variables and "OPENAI_API_KEY" not in variables

    [pid] = host.noted("starts")
    psutil.Process(pid).kill()
    await until_async(lambda: not server._link._current.usable)
    assert await tools["srv_a_b"](n=1) == 'a_b got {"n": 1}'
    await server.close()
    assert [psutil.pid_exists(pid) for pid in host.noted("starts")] == [False, False]


@over("http")
async def test_rules_come_from_the_app_and_errors_hold_no_key(host, caplog):
    hints = {"annotations": {"idempotent_hint": True, "read_only_hint": True}}
    host.offer(spec("read") | hints, "drop", "list", "refuse", "answer")
    ruled = host.client(
        prefix="db", allow=["read", "drop", "db_list"], needs_approval=["drop"], idempotent=["list"]
    )
    assert [(t.name, t.needs_approval, t.idempotent) for t in await ruled.tools()] == [
        ("db_drop", True, False),
        ("db_list", False, True),
        ("db_read", False, False),
    ]
    assert all(tool.needs_approval for tool in await host.client(needs_approval=["dorp"]).tools())
    assert "dorp" in caplog.text

    server = host.client(refresh_s=0)
    tools = await by_name(server)
    with pytest.raises(ToolError, match=r"^bad key \[secret\]$") as refusal:
        await tools["refuse"](text="bad key open-sesame")
    assert type(refusal.value) is ToolError
    assert await tools["answer"](content=[{"type": "text", "text": "key: open-sesame"}]) == "key: [secret]"
    large = "x" * 2_000_000
    assert await tools["answer"](content=[{"type": "text", "text": large}]) == clip(
        large, MAX_TEXT_CHARACTERS
    )
    host.offer("other")
    assert [*await by_name(server)] == ["other"]

    with pytest.raises(OutlastError, match="HTTP 401; check its headers") as refused:
        await host.client(headers={"Authorization": "Bearer wrong-key"}).tools()
    assert "wrong-key" not in f"{refused.value} {caplog.text}"
    with pytest.raises(OutlastError, match="HTTP 404; check its URL"):
        await MCPServer(f"{host.url}/nothing", headers=HEADERS).tools()


@over("sse")
async def test_a_server_that_has_only_sse_works_also_after_a_restart(host):
    host.offer("echo")
    server = host.client()
    [echo] = await server.tools()
    assert await echo(n=1) == 'echo got {"n": 1}'
    await host.start()
    assert await echo(n=2) == 'echo got {"n": 2}'

    with pytest.raises(OutlastError, match="404; check its URL"):
        await MCPServer(f"{host.url}/absent", headers=HEADERS).tools()
    host.kill()
    with pytest.raises(Outage, match="cannot be reached"):
        await host.client().tools()


@over("sessions")
async def test_a_server_that_restarts_or_is_down(host):
    host.offer("echo")
    server = host.client()
    [echo] = await server.tools()
    await host.start()
    assert await echo(n=1) == 'echo got {"n": 1}'

    host.kill()
    with pytest.raises(ToolError, match=r"^Not run: .* cannot be reached") as error:
        await echo(n=2)
    assert type(error.value) is ToolError
    with pytest.raises(Outage, match=f"127.0.0.1:{host.port}"):
        await server.tools()
    assert host.noted("calls") == [["echo", {"n": 1}]]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["/nonexistent/server"], "No such file"),
        (["sh", "-c", 'echo "bad token $TOKEN" >&2; exit 1'], r"It said: bad token \[secret\]"),
        (["sh", "-c", "cat >/dev/null"], "no answer in 1 s"),
    ],
)
async def test_a_server_that_cannot_start(command, cause, caplog):
    caplog.set_level("INFO")
    server = MCPServer(command, env={"TOKEN": "hunter22"}, connect_timeout_s=1 if "answer" in cause else 60)
    with pytest.raises(OutlastError, match=cause) as error:
        await server.tools()
    await server.close()
    assert error.value.kind == "mcp_not_started"
    assert "hunter22" not in f"{error.value} {server!r} {caplog.text}"


@pytest.mark.parametrize(
    ("server", "options", "cause"),
    [
        ("python server.py", {}, "command as a list"),
        ([], {}, "command as a list"),
        (["x"], {"headers": {"A": "b"}}, "go with a URL"),
        (["x"], {"env": {"TOKEN": None}}, "TOKEN is NoneType"),
        ("http://127.0.0.1/", {"headers": {"Key": "a\nb"}}, "header Key holds"),
        (["x"], {"needs_approval": "drop"}, "list of tool names"),
        (["x"], {"needs_approval": lambda nmae: True}, "takes `nmae`"),
        (["x"], {"prefix": "a b"}, "prefix"),
        (["x"], {"timeout_s": 0}, "above 0"),
    ],
)
def test_mistakes_show_when_the_app_loads(server, options, cause):
    with pytest.raises(OutlastError, match=cause):
        MCPServer(server, **options)


def test_references_are_followed_only_inside_the_schema():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        properties = {"near": {"$ref": "#/$defs/count"}, "far": {"$ref": remote}}
        validate = validator({"properties": properties, "$defs": {"count": {"type": "integer"}}})
        assert validate({"near": 1}) == {"near": 1}
        with pytest.raises(ValueError, match="near: 'one' is not of type 'integer'"):
            validate({"near": "one"})
        with pytest.raises(ValueError, match="refers outside itself"):
            validate({"far": 1})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def text(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize(
    ("content", "structured", "expected"),
    [
        ([], {"rows": 2}, '{"rows": 2}'),
        ([text("Found some.")], {"rows": 2}, 'Found some.\n{"rows": 2}'),
        ([text('{"rows":2}')], {"rows": 2}, '{"rows":2}'),
        ([text("3")], {"result": 3}, "3"),
        ([text("a"), text("b")], {"result": ["a", "b"]}, "a\nb"),
        ([{"type": "resource", "resource": {"uri": "file:///a", "text": "A"}}], None, "[file:///a]\nA"),
        ([{"type": "resource_link", "name": "a", "uri": "file:///a"}], None, "[Link: a, file:///a]"),
    ],
)
def test_results_are_said_once(content, structured, expected):
    result = mcp_types.CallToolResult(content=content, structured_content=structured)
    assert result_parts(result) == (expected, [])


def test_images_are_judged_by_their_bytes():
    content = [{"type": "image", "data": data, "mime_type": "image/jpeg"} for data in (PNG, "bm90", "?x")]
    said, images = result_parts(mcp_types.CallToolResult(content=content))
    assert images == [Image(media_type="image/png", base64=PNG)]
    assert said.count("is left out") == 2


def test_declaring_a_server_does_not_load_the_sdk():
    code = "import sys, outlast; outlast.MCPServer(['x']); sys.exit('mcp' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
