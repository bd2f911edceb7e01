"""A secret's host cannot hand the value to the sandbox, and masking hides no failure."""

import asyncio
import base64
import gzip
import os
import zlib
from contextlib import closing
from types import SimpleNamespace

import pytest

from outlast import Agent, Git, Manifest, Sandbox, Secret
from outlast.core.settings import Settings
from outlast.engine.sandboxes.network import Networks
from outlast.sandboxes.network.proxy.masking import Blanker
from outlast.sandboxes.providers.hosted import headers_by_domain
from outlast.sandboxes.registry import Providers
from tests.network.rig import VALUE

TEXT = f"the token is {VALUE}.".encode()
MASKED = b"the token is [secret]."
NOISE = os.urandom(2 * 2**20)


def response(body, *headers, size=None):
    """With `size=False` the body ends where the connection does."""
    sized = [] if size is False else [f"Content-Length: {size or len(body)}"]
    return "\r\n".join(["HTTP/1.1 200 OK", *sized, *headers, "\r\n"]).encode() + body


async def answering(rig, answer):
    """The URL of a secret's host that gives this answer to any request."""
    host = rig.raw_server(lambda connection: [connection.recv(2**16), connection.sendall(answer)])
    (await rig.permit(host, secret_for=SimpleNamespace(host=host))).allow_writes()
    return f"http://{host}/"


GZIP = "Content-Encoding: gzip"
ANSWERS = {
    "plain": (response(TEXT), MASKED),
    "gzip": (response(gzip.compress(TEXT), GZIP), MASKED),
    "deflate": (response(zlib.compress(TEXT), "Content-Encoding: deflate"), MASKED),
    "large": (response(gzip.compress(NOISE + TEXT, 1), GZIP), NOISE + MASKED),
    "streamed": (response(gzip.compress(TEXT[:20]) + gzip.compress(TEXT[20:]), GZIP, size=False), MASKED),
}


@pytest.mark.parametrize("kind", ANSWERS)
async def test_the_value_is_masked_in_the_answer_to_a_request_that_did_not_send_it(rig, kind):
    answer, shown = ANSWERS[kind]
    assert await rig.curl("--compressed", await answering(rig, answer)) == (0, shown)


async def test_the_value_is_masked_in_headers_and_in_a_login_of_any_user(rig):
    logins = b" ".join(base64.b64encode(f"{'u' * length}:{VALUE}".encode()) for length in range(3))
    _, shown = await rig.curl("-i", await answering(rig, response(logins, f"Location: /?key={VALUE}")))
    assert b"/?key=[secret]" in shown and shown.count(b"[secret]") == 4


@pytest.mark.parametrize("length", range(3))
async def test_a_masked_login_shows_no_whole_character_of_the_value(rig, length):
    login = base64.b64encode(f"{'u' * length}:{VALUE}".encode())
    _, shown = await rig.curl(await answering(rig, response(login)))
    before, after = shown.split(b"[secret]")
    bits_shown = (len(before) * 6 - (length + 1) * 8, len(after.rstrip(b"=")) * 6)
    assert max(bits_shown) < 8


async def test_a_webdav_request_in_a_tunnel_is_masked_too(rig):
    assert await rig.curl("--proxytunnel", "-X", "PROPFIND", await answering(rig, response(TEXT))) == (
        0,
        MASKED,
    )


async def test_a_compressed_file_with_no_secret_keeps_its_bytes(rig):
    file = gzip.compress(NOISE, 1)
    assert await rig.curl(await answering(rig, response(file, GZIP))) == (0, file)


async def test_an_answer_that_cannot_be_checked_is_refused(rig):
    _, shown = await rig.curl(await answering(rig, response(TEXT, "Content-Encoding: br")))
    assert b"cannot be checked for a secret" in shown and VALUE.encode() not in shown


async def test_a_refused_answer_on_a_kept_connection_makes_no_client_post_again(rig):
    posts = []

    def serve(connection):
        while request := connection.recv(2**16):
            if is_post := request.startswith(b"POST"):
                posts.append(request)
            connection.sendall(response(TEXT, "Content-Encoding: br") if is_post else response(b"first"))

    host = rig.raw_server(serve)
    (await rig.permit(host, secret_for=SimpleNamespace(host=host))).allow_writes()
    proxy = ["--proxy", "{}:{}".format(*rig.address), "--noproxy", ""]
    _, shown = await rig.curl(f"http://{host}/", "--next", *proxy, "-X", "POST", f"http://{host}/")
    assert len(posts) == 1 and b"cannot be checked for a secret" in shown


@pytest.mark.parametrize("cut", range(len(VALUE)))
def test_a_value_that_comes_in_two_pieces_is_blanked(cut):
    blanker = Blanker([VALUE])
    shown = blanker.feed(f"is {VALUE[:cut]}".encode()) + blanker.feed(f"{VALUE[cut:]}.".encode())
    assert shown.decode() == f"is {(VALUE[:cut] if cut < 12 else '').ljust(len(VALUE), '*')}."


async def test_a_client_that_speaks_only_http_2_is_told_why_it_fails(rig, new_server):
    web = new_server(tls=True)
    (await rig.permit(web, secret_for=web)).allow_writes()

    def begin():
        with closing(rig.client(web)) as client:
            client.connect()
            client.sock.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            client.sock.recv(1000)

    await asyncio.to_thread(begin)
    [refusal] = (await rig.proxy.report(1)).refusals
    assert "speaks only HTTP/2" in refusal


async def test_the_value_is_masked_in_a_websocket(rig):
    switch = b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n"
    url = await answering(rig, switch + TEXT)
    client = rig.connect(f"GET {url} HTTP/1.1\r\nHost: any\r\nUpgrade: websocket\r\n\r\n")
    with client.makefile("rb") as stream:
        assert (await asyncio.to_thread(stream.read)).endswith(b"is %s." % (b"*" * len(VALUE)))


@pytest.mark.parametrize("version", ["--http1.0", "--http1.1"])
@pytest.mark.parametrize(
    "answer",
    [response(b"half", size=8), response(gzip.compress(NOISE[:9000])[:-2000], GZIP, size=False)],
    ids=["plain", "gzip"],
)
async def test_a_body_that_is_cut_short_is_an_error(rig, version, answer):
    assert (await rig.curl(version, await answering(rig, answer)))[0] in (18, 56)


def test_a_hosted_sandbox_gives_a_git_server_the_token_as_a_login(tmp_path, monkeypatch):
    hosts = ["git.example.com", "github.com", "api.github.com"]
    agent = Agent(
        "coder",
        manifest=Manifest({"shop": Git("https://git.example.com/acme/shop.git", token_env="TOKEN")}),
        sandbox=Sandbox(provider="modal", network=hosts),
        secrets=[Secret("TOKEN", hosts=hosts)],
    )
    monkeypatch.setenv("TOKEN", VALUE)
    settings = Settings(home=tmp_path)
    headers = headers_by_domain(Networks(settings, Providers(settings, "any")).policy(agent))
    login = "Basic " + base64.b64encode(f"x-access-token:{VALUE}".encode()).decode()
    assert [headers[host]["Authorization"] for host in hosts] == [login, login, f"Bearer {VALUE}"]
