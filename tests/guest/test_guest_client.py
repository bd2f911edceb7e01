"""The worker's side against guests that lie, ramble or fall silent."""

import asyncio

import pytest

from outlast.guest import wire
from outlast.sandboxes import frames, guest_client
from outlast.sandboxes.guest_client import Guest
from outlast.sandboxes.operations import Shell
from outlast.sandboxes.provider import SandboxLost
from outlast.storage.snapshots.changes import CHUNK_BYTES

HELLO = wire.frame({"type": "hello", "version": wire.VERSION, "guest_id": "0" * 32})


class Scripted:
    def __init__(self, *answers, then=b""):
        self.answers, self.then = list(answers), then

    async def send(self, data):
        pass

    async def receive(self):
        if self.answers:
            return self.answers.pop(0)
        await asyncio.sleep(3600 if self.then is None else 0.001)
        return self.then

    async def close(self):
        pass


def done(workspace_token="1" * 32, **outcome):
    return wire.frame(
        {
            "type": "done",
            "workspace_token": workspace_token,
            "outcome": {"text": "", "ok": True, "skipped_paths": [], **outcome},
        }
    )


def change(path="a", kind="file", mode=0o644, size=0, target="", more=(), data=b"", tree="workspace"):
    items = [[path, kind, mode, 0, size, target, ""], *more]
    return wire.frame({"type": "changes", "tree": tree, "items": items}, data)


async def run(channel):
    guest = await Guest.connect(channel)
    operation = Shell(script="true", timeout_s=0.01)
    return await guest.run(step=1, holds="s", operation=operation, store=list, on_output=str.encode)


GARBAGE = {
    "a banner": b"Welcome to Ubuntu!\n",
    "no JSON": wire.LENGTHS.pack(1, 0) + b"{",
    "deep JSON": wire.LENGTHS.pack(100_000, 0) + b"[" * 100_000,
    "no type": wire.frame({}),
    "unknown refusal": wire.frame({"type": "refused", "kind": ["quota"]}),
    "output": wire.frame({"type": "output", "text": 1}),
    "no items": wire.frame({"type": "changes", "tree": "workspace", "items": [[]]}),
    "another tree": change(tree="home"),
    "parent": change("../a"),
    "absolute": change("/a"),
    "nul": change("a\0"),
    "surrogate": change("\ud800"),
    "second spelling": change("\udcc3\udca9"),
    "kind": change(kind="device"),
    "mode": change(mode=-1),
    "target": change(kind="symlink"),
    "short content": change(size=5, data=b"abc"),
    "short chunk": change(size=CHUNK_BYTES + 1, more=[3], data=b"abc"),
    "hash": change(size=CHUNK_BYTES + 1, more=["../x", "../y"]),
    "workspace_token": done(workspace_token="../x"),
    "text": done(text=None),
    "image": done(image={"media_type": "text/html", "base64": "AA=="}),
}


@pytest.mark.parametrize("answer", GARBAGE.values(), ids=GARBAGE)
async def test_garbage_is_a_lost_sandbox(answer):
    with pytest.raises(SandboxLost):
        await run(Scripted(HELLO, answer, done()))


async def test_text_is_bounded_and_well_formed():
    output = wire.frame({"type": "output", "text": "\ud800"})
    ran = await run(
        Scripted(HELLO, output, change(), done(text="\ud800" * 10**6, skipped_paths=["\udcff\n"] * 1000))
    )
    assert len(ran.outcome.model_dump_json()) < 70_000
    assert [change.path for change in ran.stored] == ["a"]


@pytest.mark.parametrize(
    "then", [b"", None, wire.frame({"type": "alive"})], ids=["closed", "silent", "stalling"]
)
@pytest.mark.parametrize(
    "answers", [(), (HELLO,), (HELLO, change(), change())], ids=["hello", "run", "changes"]
)
async def test_no_wait_is_endless(monkeypatch, answers, then):
    monkeypatch.setattr(frames, "SILENCE_S", 0.02)
    monkeypatch.setattr(guest_client, "HELLO_TIMEOUT_S", 0.05)
    monkeypatch.setattr(guest_client, "WORK_TIMEOUT_S", 0.05)
    with pytest.raises(SandboxLost):
        await run(Scripted(*answers, then=then))
