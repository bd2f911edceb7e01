"""A worker dies at each named point of a task that passes them all."""

import asyncio
import re
from typing import get_args

from outlast.core.contracts import TASK_WORKFLOW
from outlast.core.faults import FaultPoint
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
    "sandbox.created@12",
    "sandbox.restored@12",
    "model.replied@13",
    "checkpoint.written@13",
    "command.sent@14",
    "checkpoint.before_write@14",
    "checkpoint.written@14",
    "end.before_write",
    "end.written",
]
"""In the order in which the task comes to them."""
MAY_COST_AN_OUTCOME = {"call.marked@4", "call.returned@4"}
IN_THE_LAST_COMMANDS_SANDBOX = set(
    FAULTS[FAULTS.index("model.replied@13") : FAULTS.index("checkpoint.written@14")]
)
TASKS = 5
"""The faults are dealt out to this many tasks, so neighbouring ones strike different tasks."""


def test_every_point_is_in_the_code_and_crashed_at():
    source = "".join(path.read_text() for path in ROOT.glob("outlast/**/*.py"))
    points = set(get_args(FaultPoint))

    assert set(re.findall(r'fault_point\("(.+?)"', source)) == points
    assert {fault.partition("@")[0] for fault in FAULTS} == points


async def see_through(rig):
    """Start the task with plain JSON, so that the worker stores its request, and be its person."""
    queue = task = rig.client.settings.task_queue
    rig.hold("slow")  # So that the call beside it has to store its outcome and wait for its turn.
    temporal = await rig.client.temporal()
    await temporal.start_workflow(TASK_WORKFLOW, {"prompt": "Go."}, id=task, task_queue=queue)
    await eventually(lambda: rig.task_store(task).call_result("5.1"))
    rig.release("slow")
    await rig.until(task, lambda status: status.approvals and status.sandbox.state == "released")
    await rig.client.say(task, "Carry on.")
    await eventually(lambda: rig.task_store(task).message(1))
    await rig.approve(task)
    await rig.finish(task)
    await eventually(lambda: not rig.remains())
    return task


async def undisturbed(new_rig):
    async with new_rig(SCRIPT, release_after_s=0, heartbeat_timeout_s=None) as rig:
        await rig.spawn()
        outcome = await outcome_of(rig, await see_through(rig))
    assert outcome.workspace["log"][-1] == b"one\ntwo\nthree\n"
    assert outcome.effects.keys() == {"alone", "slow", "beside", "gated"}
    return outcome


async def test_crashes_at_every_point_end_as_an_undisturbed_run(new_rig):
    expected = asyncio.create_task(undisturbed(new_rig))

    async def crash(faults, sandbox):
        async with (
            new_rig(SCRIPT, release_after_s=0, heartbeat_timeout_s=3) as rig,
            asyncio.TaskGroup() as group,
        ):
            running = group.create_task(see_through(rig))
            for fault in faults:
                worker = await rig.spawn(fault=fault)
                await eventually(lambda: not worker.alive or running.done())  # noqa: B023
                assert not worker.alive, f"{fault} was never reached"
                if sandbox == "destroyed":
                    await rig.destroy_sandboxes()
            await rig.spawn()
            task = await running

            outcome = await outcome_of(rig, task)
            assert list(differences(await expected, outcome)) == []
            assert list(outcome.unknown.values()) == ["alone"] * len(MAY_COST_AN_OUTCOME & set(faults))
            asked = [1] * len(SCRIPT)
            asked[TURN_OF_STEP_13] += "model.replied@13" in faults  # That reply had not been stored.
            assert rig.requests() == asked
            lost = sandbox == "destroyed" and not IN_THE_LAST_COMMANDS_SANDBOX.isdisjoint(faults)
            assert (await rig.new_sandboxes(task))[-1] == lost

    cases = [(tuple(FAULTS[n::TASKS]), sandbox) for n in range(TASKS) for sandbox in ("kept", "destroyed")]
    await side_by_side({case: crash(*case) for case in cases})
