"""The proxy in this process, between real clients and servers on loopback."""

import asyncio
import base64
import os
import socket
from contextlib import closing
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from outlast.sandboxes.errors import Stale
from outlast.sandboxes.network.hosts import Host
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.network.proxy.upstream import Route
from outlast.sandboxes.network.secrets import Secret
from tests.network.rig import VALUE, Rig, is_held


@pytest.mark.parametrize("tls", [False, True])
async def test_reads_wait_for_the_step_and_writes_for_its_mark(rig, new_server, tls):
    web = new_server(lambda request: request.body or b"hello", tls=tls)
    permit = await rig.permit(web)
    read = rig.send(web)
    assert await is_held(read) and web.received == []

    permit.allow_reads()
    assert await read == (200, b"hello")
    assert await rig.send(web, "POST", "/repo.git/git-upload-pack", body=b"want") == (200, b"want")
    upload = os.urandom(3 * 2**20)
    write = rig.send(web, "POST", "/a?/git-upload-pack", body=upload)
    assert await permit.write_waits() and await is_held(write) and len(web.received) == 2

    permit.close()  # The worker dies, and the next one is told of the held write.
    permit = await rig.permit(web)
    assert await permit.write_waits()
    permit.allow_writes()
    assert await write == (200, upload)


async def test_a_late_worker_does_not_close_the_gate_and_a_dropped_command_sends_nothing(rig, new_server):
    web = new_server()
    (await rig.permit(web, step=5)).allow_writes()
    assert await rig.send(web, "PUT", "/first") == (200, b"hello")
    (await rig.permit(step=3)).allow_reads()
    await rig.permit(step=5, command="never confirmed")
    assert await rig.send(web, "PUT", "/second") == (200, b"hello")

    (await rig.permit(web, step=6, command="refused by the guest")).withdraw()
    assert await rig.send(web, "PUT", "/third") == (200, b"hello")

    await rig.permit(web, step=7, command="dropped")
    _, dropped = await asyncio.open_connection(*rig.address)
    dropped.write(f"GET {web.url}/dropped HTTP/1.1\r\nHost: {web.host}\r\n\r\n".encode())
    with pytest.raises(Stale):
        await rig.permit(web, step=7, command="wanted")
    dropped.close()
    assert web.requests == ["PUT /first", "PUT /second", "PUT /third"]


async def test_each_step_gates_the_bytes_of_a_tunnel_that_is_open_already(rig):
    def greet_and_echo(connection):
        with connection:
            connection.sendall(b"hi")
            while data := connection.recv(100):
                connection.sendall(data)

    host = "{}:{}".format(*rig.listen(greet_and_echo))
    permit = await rig.permit(host)
    permit.allow_reads()
    reader, writer = await asyncio.open_connection(*rig.address)
    writer.write(f"CONNECT {host} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    assert (await reader.readuntil(b"hi")).startswith(b"HTTP/1.1 200")
    for step in (2, 3):
        writer.write(b"ping")
        echo = asyncio.ensure_future(reader.readexactly(4))
        assert await permit.write_waits() and await is_held(echo)
        permit.allow_writes()
        assert await echo == b"ping"
        permit = await rig.permit(host, step=step)
        permit.allow_reads()
    writer.write_eof()
    assert await reader.read() == b""
    writer.close()


async def test_a_refusal_names_the_host_to_the_client_and_to_the_step(rig, new_server):
    listed, other, secure = new_server(), new_server(), new_server(tls=True)
    (await rig.permit(listed)).allow_writes()
    for _ in range(2):
        status, text = await rig.send(other)
        assert status == 403 and other.host.encode() in text
    with pytest.raises(OSError, match=f"403 .*{secure.host}"):
        await rig.send(secure)

    named = [f"{other.host}: it is not listed", f"{secure.host}: it is not listed"]
    assert [(await rig.proxy.report(step)).refusals for step in (1, 1, 2)] == [named, named, []]
    assert other.received == secure.received == []


@pytest.mark.parametrize("tls", [False, True])
async def test_a_secret_goes_to_its_host_alone_and_does_not_come_back(rig, new_server, tls):
    def echo(request):
        return str(request.headers).encode()

    own, other = new_server(echo, tls=tls), new_server(echo, tls=tls)
    (await rig.permit(own, other, secret_for=own)).allow_writes()
    placeholder = Secret("TOKEN", [own.host]).placeholder

    def login(password):
        return "Basic " + base64.b64encode(f"git:{password}".encode()).decode()

    headers = {"X-Key": f"k={placeholder}", "Authorization": login(placeholder), "Accept-Encoding": "gzip"}
    _, text = await rig.send(own, "POST", f"/{placeholder}", headers=headers, body=placeholder)
    await rig.send(other, headers=headers)

    [got] = own.received
    assert (got.headers["X-Key"], got.headers["Authorization"]) == (f"k={VALUE}", login(VALUE))
    assert (got.path, got.body) == (f"/{placeholder}", placeholder.encode())
    assert got.headers["Accept-Encoding"] == "identity"
    assert b"k=[secret]" in text and VALUE.encode() not in text and login(VALUE).encode() not in text
    assert {name: other.received[0].headers[name] for name in headers} == headers


def test_only_tls_and_loopback_are_fit_for_a_secret():
    assert Route.to(Host("127.0.0.2", 80), Policy((Host("127.0.0.2"),))).is_loopback
    assert not Route.to(Host("10.0.0.5", 80), Policy((Host("10.0.0.5"),))).is_loopback


def test_the_next_proxy_is_the_agents_or_else_the_workers_and_never_for_a_private_host(monkeypatch):
    def next_proxy(target, own=None):
        host = Host.parse(target)
        found = Route.to(host, Policy((host,), upstream_proxy=own)).next_proxy
        return found and found.netloc

    monkeypatch.setenv("https_proxy", "workers:3128")
    monkeypatch.setenv("no_proxy", "203.0.113.2")
    assert next_proxy("203.0.113.1:443", "http://agents:3128") == "agents:3128"
    assert next_proxy("203.0.113.1:443") == "workers:3128"
    assert next_proxy("203.0.113.2:443") is next_proxy("10.0.0.5:443", "http://agents:3128") is None


@pytest.mark.parametrize(
    ("answer", "cause"), [(b"", b"hung up without"), (b"hello\r\n\r\n", b"not valid HTTP")]
)
async def test_the_client_is_told_why_a_server_gave_no_response(rig, answer, cause):
    host = rig.raw_server(lambda connection: connection.recv(1000) and connection.sendall(answer))
    (await rig.permit(host)).allow_reads()
    _, text = await rig.curl("--write-out", "%{http_code}", f"http://{host}/")
    assert text.endswith(b"502") and cause in text


async def test_a_server_that_the_proxy_cannot_verify_gets_no_secret_and_is_left_to_the_client(
    rig, new_server
):
    plain, secret = new_server(tls=True), new_server(tls=True)
    permit = await rig.permit(plain, secret, secret_for=secret, trusted=False)
    permit.allow_reads()
    status, text = await rig.send(secret)
    assert status == 502 and b"certificate verify failed" in text and secret.received == []

    unseen = rig.send(plain, ca=plain.ca.read_text())
    assert await permit.write_waits()
    permit.allow_writes()
    assert await unseen == (200, b"hello")


async def test_a_request_cannot_name_another_host_than_the_one_that_was_checked(rig, new_server):
    secure, plain = new_server(tls=True), new_server()
    (await rig.permit(secure, plain)).allow_writes()
    assert (await rig.send(secure, headers={"Host": "127.0.0.3"}))[0] == 400
    assert (await rig.send(secure, path=plain.url))[0] == 400
    await rig.send(plain, headers={"Host": "127.0.0.3"})
    assert (secure.received, plain.received[0].headers["Host"]) == ([], plain.host)


async def test_a_url_that_is_not_ascii_is_refused_with_the_cause(rig, new_server):
    web = new_server()
    (await rig.permit(web)).allow_reads()
    reader, writer = await asyncio.open_connection(*rig.address)
    with closing(writer):
        writer.write(f"GET {web.url}/?q=é HTTP/1.1\r\nHost: {web.host}\r\n\r\n".encode())
        answer = await reader.read()
    assert answer.startswith(b"HTTP/1.1 400") and b"percent-encode" in answer and web.received == []


async def test_one_connection_serves_several_hosts_and_outlasts_their_connections(rig, new_server):
    first, second = new_server(), new_server(lambda request: None)
    (await rig.permit(first, second)).allow_writes()

    def fetch_all():
        with closing(rig.client(first)) as client:
            for url in (first.url, first.url, f"{second.url}/missing", second.url, first.url):
                client.request("GET", url)
                response = client.getresponse()
                response.read()
                yield response.status

    assert await asyncio.to_thread(lambda: [*fetch_all()]) == [200, 200, 404, 200, 200]


async def test_an_upgraded_connection_counts_as_a_write_and_carries_both_ways(rig):
    def switch(connection):
        with connection:
            assert b"Connection: Upgrade" in connection.recv(1000)
            connection.sendall(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\nhi")
            connection.sendall(connection.recv(100).upper())

    host = "{}:{}".format(*rig.listen(switch))
    permit = await rig.permit(host)
    permit.allow_reads()
    reader, writer = await asyncio.open_connection(*rig.address)
    writer.write(f"GET http://{host}/ HTTP/1.1\r\nHost: {host}\r\nUpgrade: websocket\r\n\r\n".encode())
    assert await permit.write_waits()
    permit.allow_writes()
    await reader.readuntil(b"\r\n\r\nhi")
    writer.write(b"ping")
    assert await reader.read() == b"PING"
    writer.close()


@pytest.mark.parametrize("tls", [False, True])
async def test_traffic_goes_on_through_the_next_proxy(rig, new_server, tmp_path, monkeypatch, tls):
    web, heads = new_server(tls=tls), []
    (tmp_path / "next").mkdir()
    following = Rig(tmp_path / "next", rig.stack)
    (await following.permit(web, trusted=False)).allow_writes()

    def record(connection):
        heads.append(connection.recv(1000, socket.MSG_PEEK))
        following.accept(connection)

    # Private hosts are reached directly, so the test has to choose this route itself.
    url, direct = "http://me:p%40ss@{}:{}".format(*rig.listen(record)), Route.to

    def to(target, policy):
        route = direct(target, policy)
        return replace(route, next_proxy=urlsplit(url)) if policy.credentials else route

    monkeypatch.setattr(Route, "to", to)
    (await rig.permit(web, secret_for=web)).allow_writes()
    assert await rig.send(web) == (200, b"hello")
    assert base64.b64encode(b"me:p@ss") in heads[0] and "Proxy-Authorization" not in web.received[0].headers
