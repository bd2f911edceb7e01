"""What holds for both hosted providers, through their real clients."""

import asyncio
import random
from datetime import UTC, datetime

import pytest

from outlast.core.errors import Outage, OutlastError
from outlast.sandboxes.provider import SandboxLost
from tests.hosted.support import connected, read, shell, spec
from tests.support.stand_in import MISSING, NO_PYTHON


async def test_workers_that_race_to_create_share_one_sandbox(server, new_provider):
    server.latency_ms = 10
    await asyncio.gather(*(new_provider().create(spec()) for _ in range(3)))
    assert server.running() == ["box"]


async def test_a_deployment_lists_only_its_own_with_any_task_id(provider, new_provider):
    tasks = {"a": "plain-1", "b": "a_b %41 & c=d/~\n日本語", "c": "x" * 200}
    before = datetime.now(UTC).replace(microsecond=0)
    for name, task in tasks.items():
        await provider.create(spec(name, task))
    await new_provider("theirs").create(spec("d"))

    listed = await new_provider().list()

    assert {each.name: each.task for each in listed} == tasks
    assert all(before <= each.created_at <= datetime.now(UTC) and not each.paused for each in listed)


async def test_more_than_any_buffer_holds_arrives_intact_both_ways(provider, relay):
    relay("cat")
    data = random.Random(0).randbytes(17 * 2**20)
    await provider.create(spec())
    async with connected(provider) as channel:
        _, echoed = await asyncio.gather(channel.send(data), read(channel, len(data)))
    assert echoed == data


async def test_an_exchange_is_one_request(server, provider, relay):
    relay("cat")
    await provider.create(spec())
    async with connected(provider) as channel:
        await channel.send(b"ready")
        await read(channel, 5)
        server.requests.clear()
        for _ in range(10):
            await channel.send(b"\xff\x00")
            assert await read(channel, 2) == b"\xff\x00"
        assert server.requests.total() == 10


async def test_a_read_that_is_given_up_loses_nothing(provider, relay):
    relay("cat")
    await provider.create(spec())
    async with connected(provider) as channel:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(channel.receive(), 0.05)
        await channel.send(b"late")
        assert await read(channel, 4) == b"late"


async def test_closing_ends_the_relay_and_a_waiting_read(provider, relay):
    relay("flock", "/tmp/relay", "cat")
    await provider.create(spec())
    async with connected(provider) as channel:
        await channel.send(b".")
        await read(channel, 1)
        waiting = asyncio.create_task(channel.receive())
        await asyncio.sleep(0)
    assert await waiting == b""
    with pytest.raises(SandboxLost):
        await channel.send(b".")
    assert await shell(provider, relay, "flock -w 10 /tmp/relay echo free") == "free\n"


@pytest.mark.parametrize("fault", ["kill", "expire"])
async def test_a_lost_sandbox_is_reported_and_replaced(server, provider, relay, fault):
    await provider.create(spec())
    await shell(provider, relay, "touch /workspace/old")
    relay("cat")
    async with connected(provider) as channel:
        getattr(server, fault)("box")
        assert await channel.receive() == b""
        with pytest.raises(SandboxLost):
            await channel.send(b"anyone?")
    with pytest.raises(SandboxLost):
        await provider.connect("box")
    await provider.destroy("box")

    await provider.create(spec())
    assert await shell(provider, relay, "touch /workspace/new; ls /workspace") == "new\n"


@pytest.mark.parametrize(("image", "says"), [(NO_PYTHON, "no python3"), (MISSING, MISSING)])
async def test_a_bad_image_is_named_and_leaves_nothing(server, provider, image, says):
    with pytest.raises(OutlastError, match=says) as raised:
        await provider.create(spec(image=image))
    assert "\n" not in str(raised.value)
    assert server.running() == []


async def test_a_wrong_key_names_the_fix(kind, new_provider, monkeypatch):
    variable = {"modal": "MODAL_TOKEN_SECRET", "e2b": "E2B_API_KEY"}[kind]
    await new_provider().check()
    monkeypatch.setenv(variable, "e2b_" + "f" * 40)
    with pytest.raises(OutlastError, match=variable):
        await new_provider().check()


async def test_no_capacity_is_an_outage(server, provider):
    server.refuse.add("create")
    with pytest.raises(Outage) as raised:
        await provider.create(spec())
    assert raised.value.kind == "sandbox_unavailable"


async def test_a_refused_delete_is_not_hidden(server, provider):
    await provider.create(spec())
    server.refuse.add("delete")
    with pytest.raises(Outage):
        await provider.destroy("box")
    assert [each.name for each in await provider.list()] == ["box"]
