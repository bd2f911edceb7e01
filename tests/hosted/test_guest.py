"""The real guest, reached through each hosted provider."""

from contextlib import asynccontextmanager

import pytest

from outlast.sandboxes.guest_client import Guest
from outlast.sandboxes.operations import Environment, Shell
from tests.hosted.support import spec

EMPTY = "0" * 32


@asynccontextmanager
async def guest_of(provider):
    guest = await Guest.connect(await provider.connect("box"))
    try:
        yield guest
    finally:
        await guest.close()


async def load(guest):
    await guest.load(
        step=0, workspace_token=EMPTY, changes=list, environment=Environment(max_files=99, max_bytes=2**20)
    )


async def run(guest, step, holds, script):
    operation = Shell(script=script, timeout_s=30)
    return await guest.run(step=step, holds=holds, operation=operation, store=list, on_output=len)


async def test_a_step_is_one_request(server, provider):
    await provider.create(spec())
    async with guest_of(provider) as guest:
        await load(guest)
        server.requests.clear()
        workspace_token = EMPTY
        for step in range(1, 6):
            ran = await run(guest, step, workspace_token, "echo line >> notes; wc -l < notes")
            assert ran.outcome.text.strip() == str(step)
            workspace_token = ran.workspace_token
        assert server.requests.total() == 5


@pytest.mark.parametrize("kind", ["e2b"])
async def test_the_guest_and_its_processes_survive_a_pause(provider, new_provider):
    await provider.create(spec())
    async with guest_of(provider) as before:
        await load(before)
        started = await run(before, 1, EMPTY, "sleep 600 >/dev/null 2>&1 & echo $! > pid")
    await provider.release("box")

    async with guest_of(new_provider()) as after:
        assert after.guest_id == before.guest_id
        ran = await run(after, 2, started.workspace_token, "cat /proc/$(cat pid)/comm")
    assert ran.outcome.text.strip() == "sleep"
