"""A worker that is wrong for a task leaves it alone, and the task's status says what it waits for."""

import threading
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from outlast import Agent, tool
from outlast.core.contracts import Status, Usage
from outlast.service import host
from outlast.service.plugin import WORKFLOWS
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.task_store import TaskStore, numbered
from outlast.storage.stores import open_store
from outlast.testing import call
from outlast.workflows.updates import CHILD_REPORT_SIGNAL, HANDOFF_REPORT_SIGNAL, INBOX_SIGNAL
from tests.support.waiting import until_async


@tool(needs_approval=True)
def deploy() -> str:
    return "shipped"


@tool
def look() -> str:
    return "looked"


def agent(*tools, name="coder"):
    return Agent(name, tools=tools, sandbox_tools=False)


async def waiting_for_approval(deployment, script, *tools):
    """A task whose worker has stopped, and its approval's id."""
    deployment.configure(release_after_s=0)
    deployment.script(script)
    async with deployment.serving(agent(deploy, *tools)):
        task = await deployment.client.start("Ship it.")
        [approval] = await deployment.approvals(task)
    return task, approval.id


async def waits(deployment, task, cause):
    await deployment.until(task, lambda status: status.retrying and cause in status.retrying.why)


@pytest.mark.acceptance
async def test_another_store_and_older_apps_pass_an_approved_call_on(deployment, tmp_path):
    task, approval = await waiting_for_approval(deployment, [call("deploy"), lambda r: "|".join(r.results)])
    client, ours = deployment.client, deployment.directory / "store"
    await client.approve(task, approval)

    deployment.configure(store=tmp_path / "another")
    async with deployment.serving(agent(deploy)):
        deployment.configure(store=ours)
        await waits(deployment, task, "not in this worker's store")
    assert not [*open_store(str(tmp_path / "another")).list("tasks/")]
    async with deployment.serving(agent(name="another")):
        await waits(deployment, task, "'coder'")
    async with deployment.serving(agent()):
        await waits(deployment, task, "has no tool 'deploy'")
        async with deployment.serving(agent(deploy)):
            assert (await client.wait(task)).result == "shipped"
    assert len(deployment.model.requests) == 2


@pytest.mark.acceptance
@pytest.mark.usefixtures("patient_questions")
async def test_the_model_is_offered_every_tool_that_a_live_worker_has(deployment, monkeypatch):
    monkeypatch.setattr(host, "OTHERS_KEPT_S", 0)
    has_joined = threading.Event()
    script = [call("deploy"), call("unheard_of").after(has_joined), "Done."]
    task, approval = await waiting_for_approval(deployment, script, look)
    await deployment.client.approve(task, approval)

    async with deployment.serving(agent(deploy)):
        await until_async(lambda: len(deployment.model.requests) == 2)
        async with deployment.serving(agent(deploy, look)):
            has_joined.set()
            assert (await deployment.client.wait(task)).result == "Done."

    assert ["look" in request.tools for request in deployment.model.requests] == [True, False, True]


@pytest.mark.acceptance
async def test_a_call_of_a_tool_that_the_task_has_had_waits_until_it_is_given_up(deployment):
    script = [call("deploy"), call("look"), lambda request: request.last_result]
    task, approval = await waiting_for_approval(deployment, script, look)
    client = deployment.client
    await client.approve(task, approval)

    async with deployment.serving(agent(deploy)):
        await waits(deployment, task, "has no tool 'look'")
        await client.cancel(task)
        await client.resume(task, "That tool is gone.")
        assert "not run" in (await client.wait(task)).result.lower()


async def test_a_newer_releases_checkpoint_waits_for_that_release(deployment):
    class Newer(Checkpoint):
        mood: str = "good"

    task, approval = await waiting_for_approval(deployment, [call("deploy")])
    task_store = TaskStore(deployment.client.store, task)
    newer = Newer(**dict(task_store.latest().but(step=2)))
    task_store.add(numbered("steps", 2), newer)
    await (await deployment.handle(task)).signal("decide", {"approval": approval, "approved": True})

    async with deployment.serving(agent(deploy)):
        await waits(deployment, task, "written by a newer release")


@workflow.defn
class NewerWorkflow:
    @workflow.run
    async def run(self, task_queue: str) -> str:
        try:
            return await workflow.execute_activity(
                "call_model",
                {"task": "any", "after": 0, "mood": "good"},
                task_queue=task_queue,
                start_to_close_timeout=timedelta(minutes=1),
                retry_policy=RetryPolicy(maximum_attempts=1),
            )
        except ActivityError as error:
            return f"{error.cause.non_retryable} {error.cause.message}"


async def test_a_step_with_a_newer_field_is_passed_on(deployment):
    deployment.script([])
    await deployment.serve(agent())
    temporal, queue = await deployment.client.temporal(), deployment.client.settings.task_queue
    runner = UnsandboxedWorkflowRunner()

    async with Worker(
        temporal, task_queue=f"{queue}-newer", workflows=[NewerWorkflow], workflow_runner=runner
    ):
        failure = await temporal.execute_workflow(
            NewerWorkflow.run, queue, id=queue, task_queue=f"{queue}-newer"
        )

    assert failure.startswith("False Waiting for another worker. A newer release")


@pytest.mark.acceptance
async def test_a_newer_value_or_field_is_neither_dropped_nor_fatal(deployment):
    at_rest = {"step": 0, "agent": "coder", "next": "input"}
    results = {"value": at_rest | {"next": "dream"}, "field": at_rest | {"mood": "good"}}
    signals = {
        INBOX_SIGNAL: {},
        CHILD_REPORT_SIGNAL: {"child": {"id": "child", "agent": "coder", "title": ""}},
        HANDOFF_REPORT_SIGNAL: {"task": "any", "last": at_rest, "options": {}},
    }

    @activity.defn
    async def begin_task(start: dict) -> dict:
        return {"result": results.get(start["input"]["prompt"], at_rest), "options": {}, "title": ""}

    temporal, queue = await deployment.client.temporal(), deployment.client.settings.task_queue
    async with Worker(temporal, task_queue=queue, workflows=WORKFLOWS, activities=[begin_task]):
        handles = {
            case: await temporal.start_workflow(
                "AgentTask", {"prompt": case}, id=f"{queue}-{case}", task_queue=queue
            )
            for case in (*results, *signals)
        }
        for name, body in signals.items():
            await deployment.until(handles[name].id, lambda status: status.agent)
            await handles[name].signal(name, body | {"mood": "good"})
        for handle in handles.values():
            await waits(deployment, handle.id, "newer release")
    deployment.unreplayable |= {handle.id for handle in handles.values()}


def test_what_a_newer_release_reports_passes_through_whole():
    newer = {"mood": "good", "usage": {"naps": 1}, "error": {"kind": "", "message": "", "hint": "Rest."}}

    status = Status(id="task", state="failed", **newer)
    status.usage = Usage(turns=1) + status.usage + status.usage

    dumped = status.model_dump()
    assert (dumped["mood"], dumped["usage"]["naps"], dumped["error"]["hint"]) == ("good", 2, "Rest.")
