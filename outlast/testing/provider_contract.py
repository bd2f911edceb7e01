"""The tests that every sandbox provider must pass. They need pytest and pytest-asyncio."""

import asyncio
import hashlib
import random
from collections.abc import AsyncIterator
from contextlib import aclosing
from datetime import UTC, datetime, timedelta

import pytest
import pytest_asyncio

from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.guest_client import HOME, TEMPORARY
from outlast.sandboxes.provider import SandboxLost
from outlast.storage.snapshots.changes import Change
from outlast.testing.fleet import Fleet


@pytest.mark.asyncio
class ProviderContract:
    """Subclass this as `Test…`, and set `sandbox`."""

    sandbox: Sandbox

    @pytest_asyncio.fixture
    async def fleet(self) -> AsyncIterator[Fleet]:
        async with aclosing(Fleet(self.sandbox)) as fleet:
            yield fleet

    async def test_commands_run_in_the_workspace_and_time_out(self, fleet: Fleet) -> None:
        box = await fleet.start()
        assert await box.output("pwd; ls -A") == "/workspace"

        failed = await box.run("echo out; echo err >&2; exit 3")
        assert (failed.ok, failed.exit_code) == (False, 3)
        assert "out\nerr" in failed.text

        sleepers = "cat /proc/[0-9]*/comm 2>/dev/null | grep sleep; true"
        before = await box.output(sleepers)
        late = await box.run("echo word; sleep 987 | sleep 987", timeout_s=1.5)
        assert not late.ok
        assert "word" in late.text
        async with asyncio.timeout(30):  # An ended process is listed until the guest has reaped it.
            while await box.output(sleepers) != before:
                await asyncio.sleep(0.05)

    async def test_bytes_cross_unchanged_both_ways(self, fleet: Fleet) -> None:
        data = bytes(range(256)) + random.randbytes(2**21)
        box = await fleet.start([Change("in", "file", 0o644, size=len(data), content=[data])])

        assert hashlib.sha256(data).hexdigest() in await box.output("sha256sum in; tail -c +2 in > out")
        assert {change.path: change.content for change in box.changes} == {"out": [data[1:]]}

    async def test_another_worker_joins_a_running_command(self, fleet: Fleet) -> None:
        box = await fleet.start()
        await box.output("sleep 600 >/dev/null 2>&1 & echo $! > /tmp/server")
        script = "echo once >> log; echo started; sleep 0.7; kill -0 $(cat /tmp/server) && cat log"

        def leave(output: str) -> None:
            first.cancel()

        first = asyncio.create_task(box.run(script, on_output=leave))
        await asyncio.wait([first], timeout=30)
        assert first.cancelled()
        await box.disconnect()

        fleet.provider = fleet.another_worker()
        await fleet.provider.create(box.spec)
        assert await box.output(script) == "started\nonce"

    async def test_a_lost_sandbox_says_so_and_is_restored(self, fleet: Fleet) -> None:
        box = await fleet.start()
        await box.output("mkdir d; echo kept > d/file; ln -s d/file link; touch /tmp/outside")
        checkpoint = box.changes
        started = asyncio.Event()
        running = asyncio.create_task(
            box.run("touch half; echo go; sleep 600", on_output=lambda _: started.set())
        )
        await asyncio.wait_for(started.wait(), 30)

        await fleet.another_worker().destroy(box.name)
        with pytest.raises(SandboxLost):
            await running
        await box.disconnect()
        with pytest.raises(SandboxLost):
            await box.guest()

        await box.start(checkpoint)
        assert await box.output("cat link; ls; test ! -e /tmp/outside") == "kept\nd\nlink"

    async def test_the_home_and_the_temporary_files_are_restored_from_one_instant(self, fleet: Fleet) -> None:
        box = await fleet.start()
        files = "~/count /tmp/count"
        writer = f"(while :; do for file in count {files}; do echo >> $file; done; done) >/dev/null 2>&1 &"
        script = f"head -c 2000000 /dev/zero > big; {writer} until [ -e /tmp/count ]; do sleep 0.01; done"
        assert (await box.run(script, overlays=(HOME, *TEMPORARY))).processes_alive
        await fleet.provider.destroy(box.name)

        await box.start(box.changes)
        first, *_, last = map(int, (await box.output(f"stat -c %s count {files}")).split())
        assert first - last in (0, 1)

    async def test_racing_workers_make_one_sandbox_that_only_their_deployment_lists(
        self, fleet: Fleet
    ) -> None:
        await fleet.provider.check()
        box = fleet.plan()
        await asyncio.gather(*(fleet.another_worker().create(box.spec) for _ in range(3)))

        async with aclosing(Fleet(fleet.config)) as others:
            theirs = others.plan()
            await others.provider.create(theirs.spec)
            [listed] = await fleet.provider.list()
            assert (listed.name, listed.task, listed.paused) == (box.name, box.spec.task, False)
            assert abs(datetime.now(UTC) - listed.created_at) < timedelta(minutes=5)

            await asyncio.gather(fleet.provider.destroy(box.name), fleet.another_worker().destroy(box.name))
            await fleet.provider.destroy(box.name)
            assert await fleet.names() == []
            assert await others.names() == [theirs.name]

    async def test_a_released_sandbox_is_paused_or_gone(self, fleet: Fleet) -> None:
        box = await fleet.start()
        await box.output("echo kept > file")
        await box.disconnect()
        await fleet.provider.release(box.name)

        if listed := await fleet.provider.list():
            assert listed[0].paused
            assert await box.output("cat file") == "kept"
        else:
            with pytest.raises(SandboxLost):
                await box.guest()
