"""The channel that providers of users' own are built on."""

import pytest

from outlast.sandboxes import ProcessChannel, SandboxLost
from outlast.sandboxes.guest_client import Guest


async def test_a_program_that_fails_gives_its_own_reason():
    channel = await ProcessChannel.open("sh", "-c", "echo 'python3: not found' >&2; exit 127")
    with pytest.raises(SandboxLost, match="python3: not found"):
        await Guest.connect(channel)


async def test_a_program_that_ends_in_silence_closes_the_channel():
    channel = await ProcessChannel.open("head", "-c", "2")
    await channel.send(b"hi")
    assert [await channel.receive(), await channel.receive()] == [b"hi", b""]
    await channel.close()
