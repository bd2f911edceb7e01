"""Temporal and the store are killed, and come back."""

import asyncio

import pytest

from outlast import Manifest, Mount
from outlast.testing import call, say
from tests.recovery.rig import HELD, eventually, needs_mounts, shell

IN_FLIGHT = {
    "Charge.": [call("charge", label="once"), say("Done.")],
    "Build.": [HELD, say("Done.")],
}


@pytest.mark.parametrize("server", ["temporal", "minio"])
@pytest.mark.acceptance
async def test_a_function_and_a_command_in_flight_keep_their_results(
    new_rig, s3_url, temporal, minio, server
):
    # Where the store is the one to fail, a missed heartbeat must not be the first reason for a retry.
    settings = {"heartbeat_timeout_s": 600} if server == "minio" else {}
    async with new_rig(lambda each: IN_FLIGHT[each.prompt][each.turn], store=s3_url, **settings) as rig:
        rig.hold("once")
        worker = await rig.spawn()
        charging, building = [await rig.client.start(prompt) for prompt in IN_FLIGHT]
        await eventually(rig.effects)
        run = await rig.running()
        await rig.joined(building)

        if server == "temporal":
            temporal.kill()
            worker.freeze()  # So that Temporal, once it is back, has given both attempts up.
            await asyncio.to_thread(temporal.start)
            for task in (charging, building):
                retrying = (await rig.until(task, lambda status: status.retrying)).retrying
                assert (retrying.what, retrying.why) == ("run tool", "Its worker stopped answering")
            worker.thaw()
            await eventually(lambda: worker.log.read_text().count("no longer this worker's") >= 2)
            rig.release("once")
            rig.let_go()
        else:
            minio.kill()
            rig.release("once")
            rig.let_go()
            for task in (charging, building):
                retrying = (await rig.until(task, lambda status: status.retrying)).retrying
                assert retrying.what == "run tool"
                assert f"The store {s3_url} cannot be reached" in retrying.why
            await asyncio.to_thread(minio.start)

        assert (await rig.finish(charging)).warnings == []
        await rig.finish(building)
        assert ((await rig.results(charging))[0].text, rig.labels()) == ("charged once", ["once"])
        assert await rig.text(building, "runs") == run


@pytest.mark.acceptance
async def test_no_tool_runs_on_a_workspace_that_the_store_failed_to_restore(new_rig, s3_url, minio):
    # The last command needs approval, so it cannot start while the reply before it is still being stored.
    script = [shell("seq 100000 > numbers"), shell("wc -l < numbers"), say("Done.")]
    async with new_rig(script, store=s3_url, release_after_s=0, heartbeat_timeout_s=None) as rig:
        writer = await rig.spawn()
        task = await rig.client.start("Go.", agent="careful")
        await rig.until(task, lambda status: status.approvals and status.sandbox.state == "released")
        writer.terminate()  # It may have the files in memory.
        await eventually(lambda: not writer.alive)
        worker = await rig.spawn(fault="sandbox.created@4:freeze")
        await rig.approve(task)
        await eventually(lambda: worker.frozen)
        minio.kill()
        worker.thaw()

        retrying = (await rig.until(task, lambda status: status.retrying)).retrying
        assert (retrying.what, "cannot be reached" in retrying.why) == ("restore workspace", True)
        await asyncio.to_thread(minio.start)
        await rig.finish(task)
        assert (await rig.results(task))[-1].text.split() == ["100000"]


@needs_mounts
@pytest.mark.acceptance
async def test_no_tool_runs_on_a_mount_whose_bucket_cannot_be_reached(new_rig, s3_url, minio):
    bucket = minio.new_bucket()
    minio.client().put_object(Bucket=bucket, Key="in/data", Body=b"mounted")
    script = [call("deploy", label="gated"), shell("cat in/*"), say("Done.")]
    async with new_rig(script, heartbeat_timeout_s=600) as rig:
        rig.setenv(MOUNTABLE=f"s3://{bucket}/in")
        await rig.spawn()
        task = await rig.client.start(
            "Go.", agent="analyst", manifest=Manifest({"in": Mount(f"s3://{bucket}/in")})
        )
        await rig.approvals(task)
        minio.kill()
        await rig.approve(task)

        retrying = (await rig.until(task, lambda status: status.retrying)).retrying
        assert (retrying.what, bucket in retrying.why) == ("start sandbox", True)
        await asyncio.to_thread(minio.start)
        await rig.finish(task)
        assert (await rig.results(task))[-1].text == "mounted"
