"""How work passes from a worker that dies or stops to another, and stays put otherwise."""

import pytest
from temporalio.api.enums.v1 import TimeoutType

from outlast.core.error_kinds import WORKER_STOPPED
from outlast.testing import call, say
from tests.recovery.rig import HELD, eventually, shell, side_by_side
from tests.support.servers import Temporal

BUILD = [shell("echo one >> log"), HELD, shell("cat log"), say("Done.")]


async def timeouts_sat_out(rig, task):
    """The seconds of each timeout that the task's history shows to have run out."""
    scheduled = {event.event_id: event for history in await rig.histories(task) for event in history.events}
    seconds = []
    for started, _ in await rig.events(task, "activity_task_started"):
        if started.last_failure.HasField("timeout_failure_info"):
            assert (
                started.last_failure.timeout_failure_info.timeout_type == TimeoutType.TIMEOUT_TYPE_HEARTBEAT
            )
            activity = scheduled[started.scheduled_event_id].activity_task_scheduled_event_attributes
            seconds += [activity.heartbeat_timeout.seconds] * (started.attempt - 1)
    for timed_out, _ in await rig.events(task, "activity_task_timed_out"):
        activity = scheduled[timed_out.scheduled_event_id].activity_task_scheduled_event_attributes
        seconds.append(activity.schedule_to_start_timeout.seconds)
    for timed_out, at in await rig.events(task, "workflow_task_timed_out"):
        # History does not record the timeout of a worker's own workflow queue, only when it ran out.
        seconds.append(int(at - scheduled[timed_out.scheduled_event_id].event_time.ToNanoseconds() / 1e9))
    return seconds


@pytest.mark.acceptance
async def test_with_default_settings_a_kill_costs_under_twelve_seconds_of_timeouts(new_rig):
    async def kill(home, successor, sandbox):
        async with new_rig(BUILD, heartbeat_timeout_s=None, sweep_every_s=None) as rig:
            worker = await rig.spawn()
            task = await rig.client.start("Go.")
            first_run = await rig.running()
            await rig.joined(task)
            if successor == "waiting":
                await rig.spawn(home=home)
            before_the_kill_s = sum(await timeouts_sat_out(rig, task))
            worker.kill()
            await eventually(lambda: not worker.alive)
            if sandbox == "lost":
                await rig.destroy_sandboxes()
            if successor == "restarted":
                await rig.spawn(home=home)
            joined = (home, sandbox) == ("home", "kept")
            run = first_run if joined else await rig.running(other_than=first_run)
            rig.let_go()
            await rig.finish(task)

            _, held, last = await rig.results(task)
            assert (held.text.split(), last.text.split()) == (run.split(), ["one"])
            assert len(run.split()) == 1
            assert await rig.new_sandboxes(task) == [False, not joined, False]
            waited_s = sum(await timeouts_sat_out(rig, task)) - before_the_kill_s
            # A restarted worker knows that its predecessor is dead, and need not wait for Temporal to.
            assert waited_s < 12 and (waited_s > 0 or successor == "restarted")

    workers = [("home", "restarted"), ("home", "waiting"), ("other", "waiting")]
    cases = [(*who, sandbox) for who in workers for sandbox in ("kept", "lost")]
    await side_by_side({case: kill(*case) for case in cases}, at_once=len(cases))


@pytest.mark.acceptance
async def test_a_command_longer_than_the_heartbeat_timeout_runs_once(new_rig):
    script = [shell("echo one >> log; sleep 7.5; cat log"), say("Done.")]
    async with new_rig(script, heartbeat_timeout_s=5) as rig:
        await rig.spawn()
        task = await rig.client.start("Go.")
        await rig.finish(task)

        assert await rig.text(task, "log") == "one\n"
        assert await timeouts_sat_out(rig, task) == []


async def test_sigterm_hands_a_running_command_over_without_any_timeout(new_rig):
    async with new_rig(BUILD, heartbeat_timeout_s=600) as rig:
        worker = await rig.spawn()
        task = await rig.client.start("Go.")
        run = await rig.running()
        await rig.joined(task)
        await rig.spawn()
        worker.terminate()
        await eventually(lambda: not worker.alive)
        rig.let_go()
        await rig.finish(task)

        assert await rig.text(task, "runs") == run
        assert await rig.events(task, "activity_task_timed_out") == []
        failures = [failed.failure for failed, _ in await rig.events(task, "activity_task_failed")]
        assert failures[0].application_failure_info.type == WORKER_STOPPED


async def test_sigterm_waits_only_for_a_function_that_may_not_run_again(new_rig):
    turns = {
        "Both.": call("charge", label="once") + call("upsert", label="beside"),
        "Upsert.": call("upsert", label="alone"),
    }
    script = [lambda request: turns[request.prompt], say("Done.")]
    async with new_rig(script, heartbeat_timeout_s=None) as rig:
        for label in ("once", "beside", "alone"):
            rig.hold(label)
        worker = await rig.spawn()
        both, alone = [await rig.client.start(prompt) for prompt in turns]
        await eventually(lambda: len(rig.effects()) == 3)
        await rig.spawn()
        worker.terminate()

        await eventually(lambda: rig.labels().count("alone") == 2)
        assert worker.alive
        rig.release("once")
        await eventually(lambda: rig.labels().count("beside") == 2)
        rig.release("beside")
        rig.release("alone")
        status = await rig.finish(both)
        await rig.finish(alone)

        assert [result.text for result in await rig.results(both)] == ["charged once", "upserted beside"]
        assert (rig.labels().count("once"), status.warnings) == (1, [])
        failures = [failed.failure for failed, _ in await rig.events(both, "activity_task_failed")]
        assert failures[0].application_failure_info.type == WORKER_STOPPED
        await eventually(lambda: not worker.alive)


SERVER = [
    shell("sleep 600 >/dev/null 2>&1 & echo $! > /tmp/pid"),
    *[shell("kill -0 $(cat /tmp/pid) && echo alive >> log")] * 3,
    call("handoff", agent="reviewer"),
    *[shell("kill -0 $(cat /tmp/pid) && echo alive >> log")] * 3,
    call("deploy", label="gated"),
    shell("test -e /tmp/pid || cat log"),
    say("Done."),
]


async def share_a_queue(rig):
    workers = [await rig.spawn(home=home) for home in "abc"]
    tasks = [await rig.client.start("Go.") for _ in range(3)]
    waiting = [await rig.until(task, lambda status: status.approvals) for task in tasks]
    assert len(rig.sandboxes()) == len(tasks)
    for task in tasks:
        assert await rig.text(task, "log") == "alive\n" * 6

    [holder] = [
        worker for worker in workers if (worker.home / "sandboxes" / waiting[0].sandbox.name).exists()
    ]
    holder.kill()
    for task in tasks:
        await rig.approve(task)
    for task in tasks:
        await rig.finish(task)
    assert (await rig.results(tasks[0]))[-1].text.split() == ["alive"] * 6
    assert (await rig.new_sandboxes(tasks[0]))[-1]


@pytest.mark.acceptance
async def test_a_task_stays_with_its_sandbox_until_that_worker_is_gone(new_rig):
    async with new_rig(SERVER, release_after_s=600, heartbeat_timeout_s=None) as rig:
        await share_a_queue(rig)


class TemporalWithoutEagerActivities(Temporal):
    def _command(self):
        eager = "system.enableActivityEagerExecution"
        command = super()._command()
        command[command.index(f"{eager}=true")] = f"{eager}=false"
        return command


@pytest.mark.acceptance
async def test_it_stays_also_where_the_server_has_no_eager_activities(new_rig, tmp_path, monkeypatch):
    with TemporalWithoutEagerActivities(tmp_path / "temporal") as temporal:
        monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
        async with new_rig(SERVER, release_after_s=600, heartbeat_timeout_s=None) as rig:
            await share_a_queue(rig)
