"""Effects outside the workspace: repeated under one key, or started at most once."""

import shutil
from pathlib import Path

import pytest

from outlast import Manifest, Mount
from outlast.agents.prompts import OUTCOME_UNKNOWN, SANDBOX_KEEPS_DYING
from outlast.engine.sandboxes.commands import MAX_LOSSES
from outlast.testing import call, say
from tests.recovery.rig import HELD, eventually, needs_mounts, shell, side_by_side


@pytest.mark.acceptance
async def test_a_crash_repeats_idempotent_calls_and_reports_the_others(new_rig):
    async def crash_during(turn, held, texts):
        async with new_rig([turn, say("Done.")]) as rig:
            for label in held:
                rig.hold(label)
            worker = await rig.spawn()
            task = await rig.client.start("Go.")
            await eventually(lambda: len(rig.effects()) == len(texts))
            if "done" in rig.labels():
                await eventually(lambda: rig.task_store(task).call_result("1.2"))
            worker.kill()
            await eventually(lambda: not worker.alive)
            for label in held:
                rig.release(label)
            await rig.spawn(home="other")
            status = await rig.finish(task)

            assert rig.model.requests[-1].results == texts
            assert [warning.partition(": outcome unknown: ")[2] for warning in status.warnings] == [
                "charge: lost"
            ] * ("lost" in held)
            keys = {label: [e["key"] for e in rig.effects() if e["label"] == label] for label in rig.labels()}
            assert {label: len(used) for label, used in keys.items()} == {
                label: 2 if label == "again" else 1 for label in keys
            }
            assert len({key for used in keys.values() for key in used}) == len(keys)

    again, lost, done = (
        call("upsert", label="again"),
        call("charge", label="lost"),
        call("charge", label="done"),
    )
    await side_by_side(
        {
            "idempotent": crash_during(again, ["again"], ["upserted again"]),
            "at most once": crash_during(lost, ["lost"], [OUTCOME_UNKNOWN]),
            "side by side": crash_during(
                again + lost + done, ["again", "lost"], ["upserted again", OUTCOME_UNKNOWN, "charged done"]
            ),
        }
    )


async def interrupt(rig, what, **options):
    async with rig:
        worker = await rig.spawn()
        task = await rig.client.start("Go.", **options)
        run = await rig.running()
        if what == "worker":
            worker.kill()
            await eventually(lambda: not worker.alive)
            await rig.spawn()
            rig.let_go()
        else:
            await rig.destroy_sandboxes()
        status = await rig.finish(task)

        _, held, last = await rig.results(task)
        if what == "worker":
            assert (held.text.split(), last.text.split(), status.warnings) == (
                run.split(),
                ["one", "runs"],
                [],
            )
        else:
            assert (held.text, last.text.split()) == (OUTCOME_UNKNOWN, ["one"])
            assert await rig.new_sandboxes(task) == [False, True, False]
            assert ["Step 4: outcome unknown" in warning for warning in status.warnings] == [True]


REACHING_OUT = [shell("echo one >> log"), HELD, shell("cat log; ls | grep runs || true"), say("Done.")]


@pytest.mark.skipif(
    not (shutil.which("slirp4netns") and Path("/dev/net/tun").exists()),
    reason="a local sandbox's network needs slirp4netns and /dev/net/tun",
)
@pytest.mark.acceptance
async def test_a_command_with_a_network_is_joined_but_never_run_again(new_rig):
    await side_by_side(
        {what: interrupt(new_rig(REACHING_OUT), what, agent="online") for what in ("worker", "sandbox")}
    )


@needs_mounts
@pytest.mark.acceptance
async def test_a_command_with_a_writable_mount_is_joined_but_never_run_again(new_rig, minio, s3_url):
    url = f"s3://{minio.new_bucket()}/out"

    def case(what):
        rig = new_rig(REACHING_OUT)
        rig.setenv(MOUNTABLE=url)
        return interrupt(rig, what, agent="analyst", manifest=Manifest({"out": Mount(url, read_only=False)}))

    await side_by_side({what: case(what) for what in ("worker", "sandbox")})


async def test_a_command_under_which_every_sandbox_dies_ends_in_a_result(new_rig):
    script = [shell("echo one >> log"), HELD, shell("ls; cat log"), say("Done.")]
    # A loss between two activity attempts is not counted, so no attempt may time out.
    async with new_rig(script, heartbeat_timeout_s=600) as rig:
        await rig.spawn()
        task = await rig.client.start("Go.")
        run = None
        for _ in range(MAX_LOSSES):
            run = await rig.running(other_than=run)
            await rig.destroy_sandboxes()
        await rig.finish(task)

        _, died, last = await rig.results(task)
        assert (died.text, last.text.split()) == (SANDBOX_KEEPS_DYING, ["log", "one"])
        assert (await rig.new_sandboxes(task))[-1]
        await eventually(lambda: not rig.remains())
