"""A worker dies at each named point of a task that passes them all."""

import asyncio
import re
from typing import get_args

import pytest

from outlast.core.contracts import TASK_WORKFLOW
from outlast.core.faults import FaultPoint, OutsideFaultPoint
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.testing import call, say
from tests.recovery.outcome import differences, outcome_of
from tests.recovery.processes import ROOT
from tests.recovery.rig import eventually, shell, side_by_side

SCRIPT = [
    shell("echo one >> log; seq 100000 > numbers; cat log"),  # steps 1 and 2
    call("charge", label="alone"),  # 3 and 4
    call("upsert", label="slow") + call("charge", label="beside"),  # 5 to 7
    call("deploy", label="gated"),  # 8 and 9, and 10 for the message
    shell("echo two >> log; cat log"),  # 11 and 12, in a second sandbox
    shell("echo three >> log; cat log"),  # 13 and 14
    say("Done."),
]
TURN_OF_STEP_13 = 5

FAULTS = [
    "request.stored",
    "checkpoint.before_write@0",
    "checkpoint.written@0",
    "snapshot.before_write",
    "snapshot.pack_written",
    "snapshot.written",
    "call.before_mark@4",
    "call.marked@4",
    "call.returned@4",
    "checkpoint.written@4",
    "call.returned@6",
    "call.outcome_stored@7",
    "sandbox.removed@9",
    "message.stored",
    # These are the second sandbox's. It is made for step 11 or for step 12, whichever asks first.
    "sandbox.created",
    "sandbox.restored",
    "step.started_early@13",
    "step.joined@13",
    "model.replied@13",
    "step.started_early@14",
    "checkpoint.written@13",
    "step.joined@14",
    "command.sent@14",
    "checkpoint.before_write@14",
    "checkpoint.written@14",
    "end.before_write",
    "end.written",
]
"""In the order in which the task comes to them, as far as early starts leave one."""
MAY_COST_AN_OUTCOME = {"call.marked@4", "call.returned@4"}
BETWEEN_THE_LAST_COMMANDS = {12, 13}
TASKS = 5
"""The faults are dealt out to this many tasks, so neighbouring ones strike different tasks."""


def test_every_point_is_in_the_code_and_crashed_at():
    source = "".join(path.read_text() for path in ROOT.glob("outlast/**/*.py"))
    points = set(get_args(FaultPoint))

    assert set(re.findall(r'fault_point\("(.+?)"', source)) == points | set(get_args(OutsideFaultPoint))
    assert {fault.partition("@")[0] for fault in FAULTS} == points


async def see_through(rig):
    """Be the task's person. With plain JSON, so that the worker has to store the request and the message."""
    queue = task = rig.client.settings.task_queue
    rig.hold("slow")  # So that the call beside it has to store its outcome and wait for its turn.
    temporal = await rig.client.temporal()
    handle = await temporal.start_workflow(TASK_WORKFLOW, {"prompt": "Go."}, id=task, task_queue=queue)
    await eventually(lambda: rig.task_store(task).call_result("5.1"))
    rig.release("slow")
    await rig.until(task, lambda status: status.approvals and status.sandbox.state == "released")
    await handle.signal("say", {"text": "Carry on."})
    await eventually(MessageLog(rig.task_store(task)).count)
    await rig.approve(task)
    await rig.finish(task)
    await eventually(lambda: not rig.remains())
    return task


async def undisturbed(new_rig):
    async with new_rig(SCRIPT, release_after_s=0, heartbeat_timeout_s=None) as rig:
        await rig.spawn()
        outcome = await outcome_of(rig, await see_through(rig))
        assert rig.requests() == [1] * len(SCRIPT)
    assert outcome.workspace["log"][-1] == b"one\ntwo\nthree\n"
    assert outcome.effects.keys() == {"alone", "slow", "beside", "gated"}
    return outcome


async def crash_at(rig, fault, running):
    worker = await rig.spawn(fault=fault)
    await eventually(lambda: not worker.alive or running.done())
    assert not worker.alive, f"{fault} was never reached"


@pytest.mark.acceptance
async def test_crashes_at_every_point_end_as_an_undisturbed_run(new_rig):
    expected = await undisturbed(new_rig)

    async def crash(faults, sandbox):
        async with (
            new_rig(SCRIPT, release_after_s=0, heartbeat_timeout_s=None) as rig,
            asyncio.TaskGroup() as group,
        ):
            running, committed = group.create_task(see_through(rig)), []
            for fault in faults:
                await crash_at(rig, fault, running)
                committed += filter(None, [rig.task_store(rig.client.settings.task_queue).latest()])
                if sandbox == "destroyed":
                    await rig.destroy_sandboxes()
            await rig.spawn()
            task = await running

            outcome = await outcome_of(rig, task)
            assert list(differences(expected, outcome)) == []
            assert outcome.steps == expected.steps
            assert list(outcome.unknown.values()) == ["alone"] * len(MAY_COST_AN_OUTCOME & set(faults))
            # A crash may cost the first reply that was not stored, and no other.
            first_not_stored = [checkpoint.state.usage.turns for checkpoint in committed]
            for turn, requests in enumerate(rig.requests()):
                assert requests <= 1 + first_not_stored.count(turn), f"Turn {turn} was requested again"
            assert rig.requests()[TURN_OF_STEP_13] > ("model.replied@13" in faults)
            lost = sandbox == "destroyed" and any(c.step in BETWEEN_THE_LAST_COMMANDS for c in committed)
            assert (await rig.new_sandboxes(task))[-1] == lost

    cases = [(tuple(FAULTS[n::TASKS]), sandbox) for n in range(TASKS) for sandbox in ("kept", "destroyed")]
    await side_by_side({case: crash(*case) for case in cases})


@pytest.mark.acceptance
async def test_a_crash_while_a_sandbox_is_saved_loses_none_of_its_files(new_rig):
    script = [
        shell("echo built > /tmp/build; echo installed > ~/tool"),  # steps 1 and 2
        call("deploy", label="gated"),  # 3, the save before the wait, and 5
        shell("cat /tmp/build ~/tool; echo later > /tmp/build"),  # 6 and 7
        say("Done."),  # 8, and the save before the end
    ]

    async def see_through(rig):
        task = await rig.client.start("Go.")
        await rig.until(task, lambda status: status.approvals and status.sandbox.state == "released")
        await rig.approve(task)
        return await rig.finish(task)

    async def crash(point):
        async with (
            new_rig(script, release_after_s=0, heartbeat_timeout_s=None) as rig,
            asyncio.TaskGroup() as group,
        ):
            running = group.create_task(see_through(rig))
            for step in (4, 9):
                await crash_at(rig, f"{point}@{step}", running)
            await rig.spawn()
            task = (await running).id

            assert (await rig.results(task))[-1].text.split() == ["built", "installed"]
            assert [entry.step for entry in await rig.client.log(task) if entry.kind == "sandbox"] == [4, 9]
            temporary = rig.task_store(task).latest().sandbox.temporary["tmp"]
            assert rig.client.snapshots.entry(temporary, "build").size == len("later\n")
            assert rig.remains() == []

    points = ("command.sent", "checkpoint.before_write", "checkpoint.written")
    await side_by_side({point: crash(point) for point in points})
