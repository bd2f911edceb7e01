"""A worker is frozen, its step goes to another, and then it wakes."""

import re

import pytest

from outlast.testing import call, say
from tests.recovery.rig import eventually, shell, side_by_side

SCRIPT = [
    shell("echo one >> log"),  # steps 1 and 2
    call("charge", label="once"),  # 3 and 4
    shell("echo two >> log; sleep 600 >/dev/null 2>&1 & echo $! > /tmp/pid"),  # 5 and 6
    call("deploy", label="gated"),  # 7 and 8
    shell("kill -0 $(cat /tmp/pid) && cat log"),
    say("Done."),
]


async def assert_waking_changes_nothing(rig, task, worker):
    before = await rig.client.log(task), rig.effects(), rig.requests()
    worker.thaw()
    await eventually(lambda: re.search("Retrying:|not found (on|when) complet", worker.log.read_text()))
    worker.terminate()  # It exits once it has dealt with all that it held.
    await eventually(lambda: not worker.alive)
    assert (await rig.client.log(task), rig.effects(), rig.requests()) == before


async def freeze_at(new_rig, fault, home, lose_sandbox=False):
    async with new_rig(SCRIPT, release_after_s=600) as rig:
        frozen = await rig.spawn(fault=f"{fault}:freeze")
        task = await rig.client.start("Go.")
        await eventually(lambda: frozen.frozen)
        if lose_sandbox:
            await rig.destroy_sandboxes()
        await rig.spawn(home=home)
        await rig.approvals(task)

        await assert_waking_changes_nothing(rig, task, frozen)
        await rig.approve(task)
        await rig.finish(task)

        last = (await rig.results(task))[-1]
        assert (last.text.split(), last.notices) == (["one", "two"], ())
        assert rig.labels() == (["gated"] if fault == "call.marked@4" else ["once", "gated"])
        if home != "home":
            await rig.spawn()
        await eventually(lambda: not rig.remains())


async def freeze_while_idle(new_rig):
    """Its open polls still take the next step from Temporal, and it finds that step when it wakes."""
    script = [shell("true"), call("publish", label="once"), say("Done.")]
    async with new_rig(script, release_after_s=600) as rig:
        frozen = await rig.spawn()
        task = await rig.client.start("Go.")
        await rig.approvals(task)
        frozen.freeze()
        await rig.spawn()
        await rig.approve(task)
        await rig.finish(task)

        await assert_waking_changes_nothing(rig, task, frozen)
        assert rig.labels() == ["once"]


@pytest.mark.acceptance
async def test_a_frozen_worker_that_wakes_late_changes_nothing(new_rig):
    cases = [
        ("checkpoint.before_write@0", "home"),
        ("sandbox.created@2", "other"),
        # Its successor makes a sandbox of the same name, which must not be taken for the late one's own.
        ("checkpoint.before_write@2", "home", True),
        ("call.before_mark@4", "home"),
        ("call.marked@4", "home"),
        ("call.returned@4", "other"),
        ("model.replied@5", "home"),
        ("command.sent@6", "home"),
        ("command.sent@6", "other"),
    ]
    await side_by_side(
        {case: freeze_at(new_rig, *case) for case in cases} | {"idle": freeze_while_idle(new_rig)}
    )
