"""What a task costs as a whole, and while it waits."""

from benchmarks.rows.commands import SDKS, imports_of_help
from outlast import Agent, Client, tool
from outlast.storage.snapshots.objects import SHARED
from outlast.testing import call
from tests.counts.test_steps import requests
from tests.snapshots.trees import noise
from tests.support.waiting import until_async


def test_help_imports_no_sdk():
    imported = imports_of_help()
    assert "typer" in imported and imported.isdisjoint(SDKS)


async def test_tasks_from_one_repository_store_it_once(deployment, meter, tmp_path):
    for number in range(100):
        (tmp_path / f"module{number}.py").write_bytes(noise(20_000, number))
    deployment.script([call("shell", command="ls */ | wc -l"), lambda request: request.last_result.strip()])
    await deployment.serve(Agent("coder"))
    await deployment.client.run("First.", files=[tmp_path])
    shared = list(deployment.client.store.list(SHARED))

    meter.clear()
    assert (await deployment.client.run("Second.", files=[tmp_path])).result == "100"
    assert list(deployment.client.store.list(SHARED)) == shared != []
    assert meter["bytes_written"] < 20_000
    assert sum(requests(meter).values()) < 50


async def test_the_log_reads_each_step_once(deployment, meter):
    edits = [call("shell", command=f"echo {number} > file{number}") for number in range(20)]
    deployment.script([*edits, "Done."])
    await deployment.serve(Agent("coder"))
    status = await deployment.client.run("Work.")

    meter.clear()
    log = await Client(deployment.client.settings).log(status.id)
    assert sum(entry.files_changed for entry in log) == len(edits)
    assert len(log) <= sum(requests(meter).values()) < len(log) + 10


async def test_a_waiting_task_has_no_sandbox_timer_or_activity(deployment):
    deployment.configure(release_after_s=0)
    deployment.script([call("shell", command="touch f"), call("deploy"), "Done."])
    await deployment.serve(Agent("coder", tools=[tool(lambda: "ok", name="deploy", needs_approval=True)]))
    task = await deployment.client.start("Ship it.")
    await deployment.until(task, lambda status: status.approvals and status.sandbox.state == "released")
    handle = await deployment.handle(task)

    async def is_idle():
        pending = (await handle.describe()).raw_description
        return not (pending.pending_activities or pending.HasField("pending_workflow_task"))

    await until_async(is_idle)
    [history] = await deployment.histories(task)
    assert not any(event.HasField("timer_started_event_attributes") for event in history.events)
    assert deployment.sandboxes() == []
