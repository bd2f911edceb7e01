"""What a task's checkpoints hold of background processes, and when a sandbox is saved and given up."""

import sqlite3
import threading
from contextlib import closing

import pytest

from outlast import Agent, Sandbox
from outlast.testing import call, say
from tests.guest.test_instant import COMMITTER
from tests.support.waiting import until_async
from tests.tasks.test_sandbox_files import ASKS, in_sandbox, released, run

JOB = "(until [ -e /tmp/go ]; do sleep 0.02; done; echo done | tee late ~/late /tmp/late) >/dev/null 2>&1 &"


async def activities(deployment, task):
    events = [event for history in await deployment.histories(task) for event in history.events]
    return [event.activity_task_scheduled_event_attributes.activity_type.name for event in events]


@pytest.mark.acceptance
async def test_a_database_that_is_being_written_is_sound_in_every_checkpoint(deployment, tmp_path):
    committer = COMMITTER.replace("../committed", "/tmp/committed")
    wait = run("rm -f /tmp/committed; until [ -e /tmp/committed ]; do sleep 0.01; done")
    start = call("write_file", path="committer.py", content=committer) + run(
        "python3 committer.py >/dev/null 2>&1 &"
    )
    deployment.script([start, *[wait] * 7, "Done."])
    await deployment.serve(Agent("coder"))
    client = deployment.client
    task = (await client.run("Work.")).id

    steps = [entry.step for entry in await client.log(task, first=4) if entry.kind in ("tool", "sandbox")]
    assert len(steps) >= 7
    for step in steps:
        await client.files(task, folder := tmp_path / str(step), step=step)
        assert (folder / "db").stat().st_size > 17_000_000
        with closing(sqlite3.connect(folder / "db")) as db:
            assert db.execute("pragma integrity_check").fetchall() == [("ok",)]


async def test_a_write_through_a_hard_link_from_outside_is_in_its_steps_checkpoint(deployment):
    """The sandbox's mounts may forbid such a link, and then the command writes through a link inside."""
    link = "ln 1 /tmp/link 2>/dev/null && link=/tmp/link || ln 1 ${link:=link}"
    deployment.script(
        [run("touch {1..600}; sleep 0.03"), run(f"{link}; echo more >> $link; rm $link"), "Done."]
    )
    await deployment.serve(Agent("coder"))
    task = (await deployment.client.run("Work.")).id

    assert await deployment.text(task, "1", step=4) == "more\n"


@pytest.mark.parametrize("why", ["pause", "handoff", "cancel"])
async def test_a_sandbox_is_saved_before_it_is_given_up(deployment, why):
    replying = threading.Event()
    second = call("handoff", agent="other") if why == "handoff" else say("Looking.") + run("true gated")
    deployment.script([run(JOB), second.after(replying), run("cat late ~/late /tmp/late"), "Done."])
    deployment.configure(release_after_s=600)
    coder = Agent("coder", tools=[ASKS], handoffs=["other"])
    await deployment.serve(coder, Agent("other", sandbox=Sandbox(memory_mb=1024)))
    client = deployment.client
    task = await client.start("Work.")
    await until_async(lambda: len(deployment.model.requests) == 2)
    in_sandbox(deployment, "tmp/go").touch()
    await until_async(lambda: (late := in_sandbox(deployment, "tmp/late")).exists() and late.read_text())
    replying.set()

    if why != "handoff":
        await deployment.approvals(task)
        if why == "pause":
            await client.pause(task)
            await released(deployment, task)
        else:
            await client.cancel(task)
            await client.wait(task)
        assert deployment.sandboxes() == []
        await client.resume(task)
        [approval] = await deployment.approvals(task)
        await client.approve(task, approval.id)
    await client.wait(task)

    results = await deployment.results(task)
    assert results[-1].text == "done\n" * 3
    assert any("earlier processes are gone" in notice for result in results for notice in result.notices)


async def test_a_waiting_task_keeps_its_background_processes_for_half_an_hour(deployment):
    deployment.configure(release_after_s=0)
    server = "sleep 600 >/dev/null 2>&1 & echo $! > /tmp/pid"
    deployment.script([run(server), run("true gated; kill -0 $(cat /tmp/pid) && echo alive"), "Done."])
    await deployment.serve(Agent("coder", tools=[ASKS]))
    task = await deployment.client.start("Work.")

    async def timers():
        [history] = await deployment.histories(task)
        started = [event.timer_started_event_attributes for event in history.events]
        return [timer.start_to_fire_timeout.seconds for timer in started if timer.timer_id]

    assert await until_async(timers) == [30 * 60]
    [approval] = await deployment.approvals(task)
    await deployment.client.approve(task, approval.id)
    await deployment.client.wait(task)

    last = (await deployment.results(task))[-1]
    assert (approval.notice, last.text, last.notices) == (None, "alive\n", ())


async def test_a_sandbox_with_no_process_or_temporary_file_costs_no_save(deployment):
    deployment.configure(release_after_s=0)
    deployment.script([run("touch file ~/tool"), run("true gated"), "Done."])
    await deployment.serve(Agent("coder", tools=[ASKS]))
    task = await deployment.client.start("Work.")
    [approval] = (await released(deployment, task)).approvals
    await deployment.client.approve(task, approval.id)
    await deployment.client.wait(task)

    assert "release_sandbox" in (scheduled := await activities(deployment, task))
    assert "save_sandbox" not in scheduled
    assert "sandbox" not in [entry.kind for entry in await deployment.client.log(task)]
