"""The proxy's own waits change no outcome, and it notices when either side hangs up."""

import asyncio
import socket
import threading
import time
from pathlib import Path

import pytest

from outlast.sandboxes.network.proxy.server import MAX_CONNECTIONS
from tests.support.waiting import until_async

HEAD = "{method} http://{host}/ HTTP/1.1\r\nHost: {host}\r\nContent-Length: {size}\r\n\r\n"


def request(host, body=b"", method="POST"):
    return HEAD.format(method=method, host=host, size=len(body)).encode() + body


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(2**20), b""))


async def outcomes(rig):
    return [(delay.request, delay.outcome) for delay in (await rig.proxy.report(1)).delays]


async def open_tunnel(rig, host):
    """A permit to read, and a client that has not been held yet, so that its hold begins with its bytes."""
    permit = await rig.permit(host)
    permit.allow_reads()
    await until_async(lambda: rig.server._permits.admit(write=False))
    client = rig.connect(f"CONNECT {host} HTTP/1.0\r\n\r\n")
    await asyncio.to_thread(client.recv, 100)
    return permit, client


@pytest.mark.parametrize(("tls", "megabytes"), [(False, 20), (True, 0)])
async def test_a_held_request_is_dropped_when_its_client_gives_up(rig, new_server, tls, megabytes):
    web = new_server(tls=tls)
    Path("body").write_bytes(b"x" + bytes(megabytes * 2**20))
    post = ["--data-binary", "@body", "-H", "Expect:"]
    permit = await rig.permit(web)
    permit.allow_reads()
    assert (await rig.curl("-m", "2", *post, f"{web.url}/first"))[0] == 28

    retry = asyncio.ensure_future(rig.curl(*post, f"{web.url}/second"))
    assert await permit.write_waits()
    assert await outcomes(rig) == [(f"POST to {web.host}", "dropped")]
    permit.allow_writes()
    assert await retry == (0, b"hello")
    assert web.requests == ["POST /second"]


async def test_a_request_that_waits_for_its_step_is_dropped_too(rig, new_server):
    web = new_server()
    permit = await rig.permit(web)
    assert (await rig.curl("-m", "1.5", "-d", "x", web.url))[0] == 28
    permit.allow_writes()
    assert await rig.send(web) == (200, b"hello")
    assert (web.requests, await outcomes(rig)) == (["GET /"], [(f"POST to {web.host}", "dropped")])


@pytest.mark.parametrize("gives_up", [True, False])
async def test_held_bytes_are_sent_only_if_their_client_did_not_wait_in_vain(rig, gives_up):
    received = []
    host = rig.raw_server(lambda connection: received.append(read_all(connection)))
    permit, client = await open_tunnel(rig, host)
    client.sendall(b"INCR orders\r\n", socket.MSG_MORE)  # So that the bytes and a prompt close come together.
    if gives_up:
        assert await permit.write_waits()
        await asyncio.sleep(0.5)
    client.close()
    assert gives_up or await permit.write_waits()
    permit.allow_writes()
    await until_async(lambda: received)
    assert received == [b"" if gives_up else b"INCR orders\r\n"]


@pytest.mark.parametrize("reads_on", [False, True])
async def test_a_long_hold_keeps_the_bytes_of_a_client_that_wants_no_answer(rig, reads_on):
    received = []
    host = rig.raw_server(lambda connection: received.append(read_all(connection)))
    permit, client = await open_tunnel(rig, host)
    client.sendall(b"orders 1\n", socket.MSG_MORE)
    if reads_on:
        client.shutdown(socket.SHUT_WR)
        with pytest.raises(ConnectionError):
            await asyncio.to_thread(read_all, client)
    else:
        client.close()
        assert await permit.write_waits()
        await asyncio.sleep(1.2)
    permit.allow_writes()
    await until_async(lambda: received)
    assert received == [b"" if reads_on else b"orders 1\n"]
    assert await outcomes(rig) == ([(f"data for {host}", "dropped")] if reads_on else [])


async def test_a_client_that_gives_up_after_a_late_release_is_reported(rig):
    arrived, closed = threading.Event(), threading.Event()
    host = rig.raw_server(lambda each: [each.recv(1000), arrived.set(), read_all(each), closed.set()])
    permit = await rig.permit(host)
    permit.allow_reads()
    client = rig.connect(request(host))
    assert await permit.write_waits()
    await asyncio.sleep(0.3)
    permit.allow_writes()
    await until_async(arrived.is_set)
    client.close()
    await until_async(closed.is_set)
    assert await outcomes(rig) == [(f"POST to {host}", "abandoned")]


async def test_a_client_that_has_only_finished_sending_gets_its_answer(rig, new_server):
    web = new_server(lambda request: time.sleep(0.3) or request.body)
    (await rig.permit(web)).allow_writes()
    client = rig.connect(request(web.host, b"echo"))
    client.shutdown(socket.SHUT_WR)
    answer = await asyncio.to_thread(read_all, client)
    assert answer.startswith(b"HTTP/1.1 200") and answer.endswith(b"\r\n\r\necho") and b"\0" not in answer


@pytest.mark.parametrize(
    ("opening", "count"),
    [
        (HEAD, MAX_CONNECTIONS + 76),
        (HEAD.replace("http:", "https:"), 20),
        ("CONNECT {host} HTTP/1.0\r\n\r\nbytes of a tunnel", 20),
    ],
    ids=["http", "https", "tunnel"],
)
async def test_requests_to_a_silent_server_end_when_their_clients_hang_up(rig, new_server, opening, count):
    web, silent = new_server(), rig.stack.enter_context(socket.create_server(("127.0.0.2", 0)))
    host = "{}:{}".format(*silent.getsockname())
    (await rig.permit(web, host)).allow_writes()
    await rig.send(web)
    threads = threading.active_count()

    def ask_and_leave():
        silent.settimeout(30)
        for _ in range(count):
            with rig.connect(opening.format(method="GET", host=host, size=0)) as client:
                server = silent.accept()[0]
                server.settimeout(30)
                server.recv(2**16)
                if opening.startswith("CONNECT"):
                    client.recv(100)
            with server:
                read_all(server)

    await asyncio.to_thread(ask_and_leave)
    await until_async(lambda: threading.active_count() <= threads + 2)
    assert await rig.send(web) == (200, b"hello")


async def test_a_server_may_answer_while_it_reads(rig):
    size = 50 * 2**20

    def echo(connection):
        left = size
        with connection.makefile("rb") as stream:
            while stream.readline() != b"\r\n":
                pass
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
            while left and (data := stream.read1(min(left, 2**20))):
                connection.sendall(data)
                left -= len(data)

    host = rig.raw_server(echo)
    (await rig.permit(host)).allow_writes()
    Path("body").write_bytes(body := bytes(range(256)) * (size // 256))
    assert await rig.curl("-T", "body", "-o", "copy", f"http://{host}/") == (0, b"")
    assert Path("copy").read_bytes() == body
