"""However a task ends, its sandbox goes. No other one does."""

from datetime import timedelta

import pytest

from outlast import Sandbox
from outlast.agents.app import App
from outlast.core.settings import Settings
from outlast.engine.runtime import Runtime
from outlast.engine.sweep import Sweeper
from outlast.sandboxes.provider import SandboxSpec
from outlast.sandboxes.providers.host.directory import SandboxDirectory, list_directories
from outlast.storage.stores import open_store
from outlast.testing import call, say
from tests.recovery.rig import HELD, eventually, shell, side_by_side

SCRIPTS = {
    "root": [shell("echo one >> log"), HELD, say("Done.")],
    "child": [shell("echo one >> log"), call("handoff", agent="reviewer"), HELD, say("Done.")],
}


@pytest.mark.acceptance
async def test_cancel_and_terminate_stop_the_command_and_leave_no_sandbox(new_rig):
    async def end(how, at_work, worker_is):
        # After a cancel, the task's own end must remove the sandbox.
        async with new_rig(SCRIPTS[at_work], sweep_every_s=600 if how == "cancel" else 1) as rig:
            worker = await rig.spawn()
            task = await rig.client.start("Go.")
            await rig.running()
            if worker_is == "dead":
                worker.kill()
                await eventually(lambda: not worker.alive)
            if how == "cancel":
                await rig.client.cancel(task)
            elif how == "terminate":
                await (await rig.handle(task)).terminate()
            else:
                await (await rig.handle((await rig.histories(task))[-1].workflow_id)).terminate()
            if worker_is == "dead":
                await rig.spawn()

            await rig.finish(task, "cancelled")
            if how == "terminate":
                await eventually(lambda: not rig.remains())
            assert rig.remains() == []
            assert list(await rig.client.entries(task)) == ["log"]

    cases = [
        *(
            (how, who, worker)
            for how in ("cancel", "terminate")
            for who in SCRIPTS
            for worker in ("alive", "dead")
        ),
        ("terminate the child", "child", "alive"),
    ]
    await side_by_side({case: end(*case) for case in cases})


@pytest.mark.acceptance
async def test_a_sandbox_that_no_checkpoint_names_yet_is_adopted_or_removed(new_rig):
    async def crash_then(what):
        async with new_rig([shell("ls /tmp"), say("Done.")]) as rig:
            worker = await rig.spawn(fault="sandbox.created")
            task = await rig.client.start("Go.")
            await eventually(lambda: not worker.alive)
            [sandbox] = rig.remains()
            (sandbox / "tmp/the-first").touch()
            if what == "cancel":
                await rig.client.cancel(task)
            elif what == "terminate":
                await (await rig.handle(task)).terminate()
            if what == "move":
                await rig.spawn(home="other")
                await rig.finish(task)
            await rig.spawn()

            await rig.finish(task, "completed" if what in ("restart", "move") else "cancelled")
            await eventually(lambda: not rig.remains())
            if what == "restart":
                assert "the-first" in (await rig.results(task))[0].text

    await side_by_side({what: crash_then(what) for what in ("restart", "move", "cancel", "terminate")})


@pytest.mark.acceptance
async def test_the_sweep_spares_live_tasks_and_other_deployments(new_rig):
    script = [shell("touch /tmp/mine"), call("deploy", label="gated"), shell("ls /tmp"), say("Done.")]
    async with new_rig(script, release_after_s=600) as rig:
        ours = rig.client.settings.task_queue

        async def waiting():
            task = await rig.client.start("Go.")
            return task, (await rig.until(task, lambda status: status.approvals)).sandbox.name

        rig.configure(task_queue=f"{ours}-neighbour")
        neighbour = await rig.spawn()
        their_task, their_orphan = await waiting()
        neighbour.kill()
        await (await rig.handle(their_task)).terminate()

        rig.configure(task_queue=ours)
        await rig.spawn()
        await rig.spawn()  # This one has no memory of the sandboxes that it sees.
        (live_task, live), (ended_task, orphan) = await waiting(), await waiting()
        await (await rig.handle(ended_task)).terminate()
        await eventually(lambda: orphan not in rig.sandboxes())

        assert set(rig.sandboxes()) == {their_orphan, live}
        await rig.approve(live_task)
        await rig.finish(live_task)
        assert "mine" in (await rig.results(live_task))[-1].text
        assert rig.sandboxes() == [their_orphan]


async def test_the_sweep_removes_what_a_worker_left_that_died_checking_its_provider(home, monkeypatch):
    runtime = Runtime(Settings(), App(), open_store(str(home / "store")), "ours", "127.0.0.1:1")
    provider, sweeper = runtime.sandboxes.providers.get("local"), Sweeper(runtime, status_of=None)
    await provider.create(SandboxSpec("check", task="", config=Sandbox()))
    try:
        await sweeper.sweep("local")
        assert [sandbox.name for sandbox in await provider.list()] == ["check"]

        monkeypatch.setattr("outlast.engine.sweep.LONGEST_CHECK", timedelta())
        await sweeper.sweep("local")
        assert await provider.list() == []
    finally:
        await provider.destroy("check")


def test_a_listing_removes_the_empty_directory_of_a_worker_that_died_making_it(tmp_path):
    for name in ("made", "half-recorded", "not-ours"):
        (tmp_path / name).mkdir()
    (tmp_path / "half-recorded/sandbox.json").touch()
    (tmp_path / "not-ours/file").touch()

    with SandboxDirectory(tmp_path, "being-made").locked():
        assert list_directories(tmp_path, "any") == []

    assert sorted(path.name for path in tmp_path.iterdir()) == ["being-made", "not-ours"]
