"""Tokens, other sites, limits, and the server's own start and stop."""

import asyncio
import re
import signal
import stat

import httpx
import pytest

from outlast import Client, OutlastError
from outlast.web import serve
from outlast.web.tokens import TOKEN_FILE, AccessTokens
from tests.web.support import JUDGE, LEAD, NAMED_TOKENS, OPS, READER, Desk, bearer, refusal


@pytest.fixture
async def desk(monkeypatch):
    """With no Temporal behind it."""
    monkeypatch.setenv("OUTLAST_TOKENS", NAMED_TOKENS)
    monkeypatch.setenv("OUTLAST_MAX_UPLOAD_BYTES", "100000")
    async with Desk() as desk:
        yield desk


async def test_every_route_needs_a_token(desk):
    paths = (await desk.http.get("/openapi.json")).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", path) for path in ("/", "/static/main.js", "/openapi.json", "/healthz", "/sign-in")]
    assert len(routes) > 20
    for method, path in routes:
        for headers in ({}, bearer(OPS[:-1]), {"Authorization": f"Basic {OPS}"}):
            response = await desk.stranger.request(method, path, headers=headers, params={"token": OPS})
            assert refusal(response) == (401, "unauthorized"), path
    assert refusal(await desk.stranger.get("/", headers={b"Authorization": b"Bearer \xff"}))[0] == 401


async def test_a_role_opens_its_own_routes_and_no_other(desk):
    paths = (await desk.http.get("/openapi.json")).json()["paths"]
    posts = {path for path, methods in paths.items() if "post" in methods}
    reading, deciding = {"/api/session", "/api/task/ticket"}, {"/api/task/decide", "/api/task/answer"}
    for token, role, allowed in [
        (READER, "read", reading),
        (JUDGE, "decide", reading | deciding),
        (OPS, "all", posts),
    ]:
        key = (await desk.http.post("/api/session", headers=bearer(token))).json()["key"]
        for headers in (bearer(token), bearer(key)):
            codes = {path: (await desk.http.post(path, headers=headers)).status_code for path in posts}
            assert {path for path, code in codes.items() if code != 403} == allowed
            assert (await desk.http.get("/api/about", headers=headers)).json()["role"] == role
    assert refusal(await desk.post("cancel", "any", token=JUDGE)) == (403, "forbidden")


async def test_the_description_types_every_answer(desk):
    description = (await desk.http.get("/openapi.json")).json()
    for path, methods in description["paths"].items():
        for operation in methods.values():
            assert operation["security"], path
            for code, response in operation["responses"].items():
                assert code == "204" or response["content"], (path, code)
            assert "Failure" in str(operation["responses"]["4XX"])
    assert "HTTPValidationError" not in description["components"]["schemas"]
    assert refusal(await desk.http.get("/docs")) == (404, "not_found")


async def test_other_sites_are_refused_even_with_a_token(desk):
    for headers in (
        {"Origin": "https://elsewhere.example"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{desk.port + 1}"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        for method in ("GET", "POST", "OPTIONS"):
            response = await desk.http.request(method, "/api/session", headers=headers)
            assert refusal(response) == (403, "other_site")
            assert not any(name.startswith("access-control") for name in response.headers)
    own = await desk.http.get("/", headers={"Origin": desk.url, "Sec-Fetch-Site": "same-origin"})
    assert own.status_code == 200
    policy = own.headers["content-security-policy"]
    assert "frame-ancestors 'none'" in policy and "default-src 'none'" in policy and "unsafe" not in policy


async def test_the_cookie_which_other_ports_see_opens_no_data(desk):
    session = await desk.stranger.post("/api/session", headers=bearer(LEAD))
    [cookie], key = session.cookies.values(), session.json()["key"]
    assert "HttpOnly" in session.headers["set-cookie"] and LEAD not in cookie + key

    assert (await desk.stranger.get("/static/main.js")).status_code == 200
    assert (await desk.stranger.get("/api/about")).status_code == 401
    assert (await desk.stranger.get("/api/about", headers=bearer(cookie))).status_code == 401
    assert (await desk.stranger.get("/api/about", headers=bearer(key))).json()["name"] == "lead"
    assert (await desk.stranger.post("/api/session", headers=bearer(key))).status_code == 401


def test_a_pass_ends_with_its_time_or_its_token(home):
    tokens = AccessTokens.load(home, NAMED_TOKENS)
    given = tokens.issue("ops", "api", 60)
    assert AccessTokens.load(home, NAMED_TOKENS).holder_of(given, "api") == "ops"
    assert AccessTokens.load(home, f"lead:{LEAD}").holder_of(given, "api") is None
    assert tokens.holder_of(tokens.issue("ops", "api", -2), "api") is None
    assert tokens.holder_of("9" + given, "api") is None


async def test_with_named_tokens_there_is_no_other_and_none_is_announced(home, monkeypatch):
    earlier = AccessTokens.load(home).own
    monkeypatch.setenv("OUTLAST_TOKENS", f"ops:{OPS}")
    link = asyncio.get_running_loop().create_future()
    serving = asyncio.create_task(serve(Client(), port=0, announce=link.set_result))
    try:
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/", await link)
        async with httpx.AsyncClient(base_url=await link, trust_env=False) as http:
            assert (await http.get("/openapi.json", headers=bearer(earlier))).status_code == 401
            assert (await http.get("/openapi.json", headers=bearer(OPS))).status_code == 200
    finally:
        serving.cancel()
        await asyncio.gather(serving, return_exceptions=True)


def test_the_own_token_is_private_and_lasts(home):
    token = AccessTokens.load(home).own
    assert stat.S_IMODE((home / TOKEN_FILE).stat().st_mode) == 0o600
    assert AccessTokens.load(home).own == token
    (home / TOKEN_FILE).write_text("\n")
    with pytest.raises(OutlastError, match="no usable token"):
        AccessTokens.load(home)


@pytest.mark.parametrize(
    "setting",
    [
        "a:short",
        "a:" + "ab" * 20,
        OPS,
        f":{OPS}",
        f"{OPS}:a",
        f"a:{OPS},b:{OPS}",
        f"a:{OPS} x",
        f"a:{OPS}:admin",
        f"a:{OPS}:",
    ],
)
def test_weak_or_malformed_tokens_are_refused_and_not_echoed(home, setting):
    with pytest.raises(OutlastError, match="OUTLAST_TOKENS") as error:
        AccessTokens.load(home, setting)
    assert OPS not in error.value.message


async def test_an_upload_past_the_limit_is_refused_before_it_is_sent(desk):
    head = (
        f"POST /api/tasks HTTP/1.1\r\nHost: desk\r\nAuthorization: Bearer {OPS}\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\n"
    )
    part = '--b\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n' + "x" * 100_001
    for rest in (
        "Content-Length: 99999999999\r\n\r\n",
        f"Transfer-Encoding: chunked\r\n\r\n{len(part):x}\r\n{part}\r\n",
    ):
        reader, writer = await asyncio.open_connection("127.0.0.1", desk.port)
        writer.write((head + rest).encode())
        answer = await reader.readuntil(b"}")
        writer.close()
        assert answer.startswith(b"HTTP/1.1 413") and b"100,000 bytes" in answer


async def test_hostile_file_names_are_refused(desk):
    for name in ("../up", "/etc/passwd", "a/b", "..", ".", "a\\b", "a\nb", "a\0b", "x" * 256):
        part = f'name="files"; filename="{name.replace(chr(10), "%0A")}"\r\n\r\ndata'
        parts = (f"--b\r\nContent-Disposition: form-data; {p}\r\n" for p in ('name="prompt"\r\n\r\nGo', part))
        headers = {"Content-Type": "multipart/form-data; boundary=b"}
        response = await desk.http.post("/api/tasks", content="".join(parts) + "--b--\r\n", headers=headers)
        assert refusal(response) == (422, "bad_file"), name
    twice = await desk.http.post("/api/tasks", data={"prompt": "Go"}, files=[("files", ("a", b"1"))] * 2)
    assert refusal(twice) == (422, "manifest_clash")
    for names, kind in [
        (["a/../../b"], "bad_file"),
        (["/a/b"], "bad_file"),
        (["a%2F..%2F..%2Fb"], "bad_file"),
        (["a", "a/b"], "manifest_clash"),
        (["a/b", "a"], "manifest_clash"),
    ]:
        files = [("tree", (name, b"1")) for name in names]
        assert refusal(await desk.http.post("/api/tasks", data={"prompt": "Go"}, files=files)) == (422, kind)


async def test_errors_name_their_cause(desk):
    http, as_json = desk.http, {"Content-Type": "application/json"}
    assert refusal(await http.get("/api/tasks")) == (503, "no_server")
    assert refusal(await http.get("/api/task")) == (422, "bad_input")
    assert refusal(await http.get("/api/task", params={"id": "a\nb"})) == (422, "bad_id")
    assert refusal(await http.delete("/api/task")) == (405, "method_not_allowed")
    assert refusal(await http.post("/api/tasks", content="Go")) == (415, "bad_content_type")
    assert refusal(await http.post("/api/tasks", json={"prompt": " "})) == (422, "bad_input")
    assert refusal(await http.post("/api/tasks", json={"prompt": "Go", "files": ["/etc"]}))[0] == 422
    broken = {"Content-Type": "multipart/form-data; boundary=b"}
    assert refusal(await http.post("/api/tasks", content="nonsense", headers=broken)) == (422, "bad_input")
    field = '--b\r\nContent-Disposition: form-data; name="%s\r\n\r\n%s'
    cut_off = field % ('prompt"', "Go\r\n") + field % ('files"; filename="a"', "half of a fi")
    assert refusal(await http.post("/api/tasks", content=cut_off, headers=broken)) == (422, "bad_input")
    verdict = '{"approval": "a", "approved": true, %s}'
    for body in (
        "{",
        "[" * 50_000,
        verdict % '"by": "lead"',
        verdict % '"argument": {}',
        verdict % r'"arguments": {"a": "\ud800"}',
        verdict % r'"reason": "\ud800"',
        verdict % '"arguments": {"a": NaN}',
        verdict % '"arguments": {"a": [1e999]}',
    ):
        response = await http.post("/api/task/decide?id=a", content=body, headers=as_json)
        assert refusal(response) == (422, "bad_input"), body[:80]


async def test_a_taken_port_is_named_and_signals_are_left_alone(desk):
    handler = signal.getsignal(signal.SIGTERM)
    await desk.get("about")
    assert signal.getsignal(signal.SIGTERM) is handler is signal.SIG_DFL
    with pytest.raises(OutlastError, match=f"Port {desk.port} .* is taken"):
        await serve(Client(), port=desk.port)
