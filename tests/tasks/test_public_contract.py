"""What a service with only a Temporal client and plain JSON can rely on."""

import asyncio
import uuid

import pytest

from outlast import Agent, OutlastError, tool, wait_for_event
from outlast.testing import call
from tests.docs.pages import blocks
from tests.docs.test_snippets import run
from tests.support.servers import Temporal
from tests.support.waiting import until_async
from tests.tasks.support import failure_of, heard, new_id, start


@tool(needs_approval=True)
def deploy(target: str) -> str:
    return "shipped"


async def test_plain_json_starts_queries_and_approves(deployment):
    deployment.script(
        [call("read_file", path="in/a.txt"), call("deploy", target="prod"), lambda r: r.results[0]]
    )
    await deployment.serve(Agent("other"), Agent("coder", tools=[deploy]))
    handle = await start(
        deployment, {"prompt": "Ship.", "agent": "coder", "files": {"in/a.txt": "inline"}}, id="a/b ü"
    )
    await deployment.approvals(handle.id)

    status = await handle.query("status")
    [approval] = status["approvals"]
    expected = {"id": "a/b ü", "state": "waiting", "agent": "coder", "step": 3, "result": None, "error": None}
    assert status.items() >= expected.items()
    assert (approval["tool"], approval["arguments"]) == ("deploy", {"target": "prod"})
    await handle.signal("decide", {"approval": approval["id"], "approved": True, "by": "billing"})

    result = await handle.result()
    assert result["state"] == "completed" and "inline" in result["result"]
    assert await handle.query("status") == result


async def test_the_manuals_commands_start_a_task_and_send_it_a_message_and_an_event(deployment, tmp_path):
    deployment.script([call("wait_for_event", name="ci"), "Out."])
    task, client = new_id(), deployment.client
    [commands] = blocks("docs/reference/client.md", "sh")
    sending, _, waiting = commands.strip().rpartition("\n")

    await run("bash", "-ec", sending, cwd=tmp_path, TASK=task)
    await deployment.serve(Agent("coder", tools=[wait_for_event]))

    assert "Out." in await run("bash", "-ec", waiting, cwd=tmp_path, TASK=task)
    assert (await heard(deployment, task), (await client.status(task)).labels) == (
        ["It is 2.4.0."],
        {"team": "web"},
    )
    assert (await deployment.results(task))[0].text == '{"passed":true}'


async def test_bad_input_fails_the_workflow_with_the_cause(deployment):
    deployment.script("Done.")
    await deployment.serve(Agent("coder"))
    for args, kind, words in [
        ((), "bad_input", "must be like"),
        (("just text",), "bad_input", "must be like"),
        (({"promt": "Work."},), "bad_input", "prompt: Field required"),
        (({"prompt": "Work.", "manifest": {"x": {"path": "/etc"}}},), "bad_input", "manifest"),
        (({"prompt": "Work.", "secrets": ["HOME"]},), "bad_input", "secrets"),
        (({"prompt": "Work.", "agent": "nobody"},), "unknown_agent", "the app has: coder"),
        (({"prompt": "Work.", "stored": True},), "wrong_store", "OUTLAST_STORE"),
        (({"prompt": "Work.", "files": {"../up": "x"}},), "bad_manifest", "../up"),
    ]:
        handle = await start(deployment, *args)
        cause = await failure_of(handle)
        assert (cause.type, words in cause.message) == (kind, True), cause.message
        status = await deployment.client.status(handle.id)
        assert (status.state, status.error.kind) == ("failed", kind)
    assert deployment.model.requests == []


async def test_one_id_is_one_task(deployment):
    deployment.script(lambda request: request.prompt)
    await deployment.serve(Agent("coder"))
    client, id = deployment.client, uuid.uuid4().hex

    await asyncio.gather(*(client.start("First.", id=id) for _ in range(3)))
    assert (await client.wait(id)).result == "First."
    assert (await client.run("First.", id=id)).result == "First."
    with pytest.raises(OutlastError, match="exists, with another `prompt`"):
        await client.start("Second.", id=id)
    assert (await (await start(deployment, {"prompt": "First."}, id=id)).result())["result"] == "First."
    assert (await failure_of(await start(deployment, {"prompt": "Third."}, id=id))).type == "task_exists"

    assert (await client.status(id)).result == "First."
    assert len(deployment.model.requests) == 1
    with pytest.raises(OutlastError, match="There is no task"):
        await client.status("never-started")


async def test_another_deployments_task_is_not_taken_for_ours(deployment, tmp_path):
    deployment.script("Done.")
    await deployment.serve(Agent("coder"))
    theirs = (await deployment.client.run("Work.")).id

    deployment.configure(task_queue="another", store=tmp_path / "another")

    with pytest.raises(OutlastError, match="check OUTLAST_STORE"):
        await deployment.client.status(theirs)
    with pytest.raises(OutlastError, match="is taken"):
        await deployment.client.start("Work.", id=theirs)


async def test_a_task_that_named_no_known_agent_can_be_resumed_with_one(deployment):
    deployment.script("Done.")
    await deployment.serve(Agent("coder"))
    failed = await deployment.client.run("Work.", agent="codr")

    await deployment.client.resume(failed.id, agent="coder")

    assert (await deployment.client.wait(failed.id)).result == "Done."


async def test_search_attributes_and_the_list_filter_by_agent_and_state(deployment):
    name = f"agent-{uuid.uuid4().hex[:6]}"
    deployment.script(lambda request: call("deploy", target="prod") if request.prompt == "Ship." else "Done.")
    await deployment.serve(Agent(name, tools=[deploy]))
    client = deployment.client
    done, waiting = (await client.run("Talk.")).id, await client.start("Ship.")
    temporal = await client.temporal()

    async def indexed():
        query = f"OutlastAgent='{name}' AND OutlastState='%s'"
        found = [
            [run.id async for run in temporal.list_workflows(query % s)] for s in ("completed", "waiting")
        ]
        return found == [[done], [waiting]]

    await until_async(indexed)
    listed = [(task.id, task.state, task.title, task.approvals) for task in await client.list()]
    assert listed == [(waiting, "waiting", "Ship.", 1), (done, "completed", "Talk.", 0)]
    assert [task.id for task in await client.list(state="completed", agent=name, limit=1)] == [done]


async def test_a_namespace_with_no_room_for_our_search_attributes_still_works(deployment, tmp_path):
    taken = [flag for n in range(10) for flag in ("--search-attribute", f"Taken{n}=Keyword")]
    with Temporal(tmp_path / "temporal", extra_args=taken) as temporal:
        deployment.setenv(**temporal.env)
        deployment.script([call("deploy", target="prod"), "Done."])
        async with deployment.serving(Agent("coder", tools=[deploy])):
            client = deployment.client
            task = await client.start("Ship.")
            [approval] = await until_async(client.approvals)
            assert not (await (await deployment.handle(task)).describe()).search_attributes.get(
                "OutlastState"
            )
            await client.approve(approval.task, approval.id)
            assert (await client.wait(task)).result == "Done."
