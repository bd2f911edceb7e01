"""A task's other inputs: other tasks' files, a context, labels, a memo and search attributes."""

import json
import uuid
from datetime import timedelta

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.client import Client as TemporalClient
from temporalio.common import RawValue, SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

from outlast import File, Manifest, OutlastError, ToolContext, tool
from outlast.maintenance import gc
from outlast.testing import call
from tests.support.waiting import until_async
from tests.teams.support import by_prompt, delegating, files_of, member

CUSTOMER = SearchAttributeKey.for_keyword("Customer")
LINES = "".join(f"{number}\n" for number in range(1, 10))


@tool
def whose(ctx: ToolContext) -> str:
    """Name the customer."""
    return ctx.context["customer"]


@tool
def swap(ctx: ToolContext, old: str, new: str) -> str:
    """Edit the file f."""
    ctx.files.write_text("f", ctx.files.read_text("f").replace(old, new))
    return "swapped"


async def customer_attribute(temporal, value):
    types = {CUSTOMER.name: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD}
    await temporal.operator_service.add_search_attributes(
        AddSearchAttributesRequest(namespace=temporal.namespace, search_attributes=types)
    )
    return TypedSearchAttributes([SearchAttributePair(CUSTOMER, value)])


@pytest.mark.acceptance
async def test_all_of_it_lasts_through_handoffs_children_new_runs_resume_and_fork(deployment):
    deployment.configure(max_history_events=30)
    lead = [call("handoff", agent="coder"), call("whose") + delegating("child"), "Done.", call("whose")]
    deployment.script(by_prompt(lead=lead, child=[call("whose")]))
    await deployment.serve(member("first", handoffs=["coder"]), member(tools=[whose]))
    client, task = deployment.client, uuid.uuid4().hex
    temporal, queue = await client.temporal(), client.settings.task_queue
    await temporal.start_workflow(
        "AgentTask",
        {"prompt": "lead", "context": {"customer": "acme"}, "labels": {"team": "web"}},
        id=task,
        task_queue=queue,
        memo={"order": 7},
        search_attributes=await customer_attribute(temporal, "acme"),
    )
    ended = await client.wait(task)
    unlabelled = await client.run("unlabelled")

    fork = await client.fork(task, ended.step, say="Once more.")
    await client.resume(task, "Again.")

    for each in (task, fork, ended.children[0].id):
        status = await client.wait(each)
        assert (status.result, status.labels) == ("acme", {"team": "web"})
    family = {task, fork, ended.children[0].id}

    async def all_are_listed():
        return {each.id for each in await client.list(labels={"team": "web"})} == family

    await until_async(all_are_listed)
    runs = [run async for run in temporal.list_workflows(f"TaskQueue='{queue}'") if run.id != unlabelled.id]
    assert {run.workflow_type for run in runs} == {"AgentTask", "AgentHandoff"}
    assert "CONTINUED_AS_NEW" in [run.status.name for run in runs]
    for run in runs:
        assert ((await run.memo())["order"], run.typed_search_attributes[CUSTOMER]) == (7, "acme")


@pytest.fixture
async def edit(deployment):
    """Runs a task that replaces one text in the file f, and returns its workspace."""

    def reply(request):
        old, new = request.prompt.split()
        return "Done." if request.turn else call("swap", old=old, new=new)

    async def edit(old, new, workspace=None, **files):
        manifest = (
            None
            if workspace
            else Manifest({name: File(text) for name, text in {"f": LINES, **files}.items()})
        )
        return (await deployment.client.run(f"{old} {new}", workspace=workspace, manifest=manifest)).workspace

    deployment.script(reply)
    await deployment.serve(member(tools=[swap]))
    return edit


async def merged(deployment, *workspaces):
    asked = deployment.model.request_count
    status = await deployment.client.run("", workspace=workspaces)
    assert (status.error, deployment.model.request_count) == (None, asked)
    return await files_of(deployment.client, status.id)


async def test_workspaces_merge_from_their_latest_common_ancestor(deployment, edit):
    first = await edit("1", "one")
    second = await edit("5", "five", first)
    undone, joined = await edit("five", "5", second), await edit("9", "nine", [first, second])

    assert await merged(deployment, undone, joined) == {"f": LINES.replace("1", "one").replace("9", "nine")}


async def test_workspaces_with_no_common_ancestor_lose_no_file(deployment, edit):
    left, right = await edit("1", "one", a="a"), await edit("9", "nine", **{"b/c": "c"})

    both = LINES.replace("1", "one").replace("9", "nine")
    assert await merged(deployment, left, right) == {"f": both, "a": "a", "b/c": "c"}


async def test_workspaces_merge_after_gc_has_taken_their_ancestor(deployment, edit, monkeypatch):
    first = await edit("5", "five")
    left, right = await edit("1", "one", first), await edit("9", "nine", first)

    async def is_due(server, folder, older_than):
        return folder.task == first.task

    monkeypatch.setattr("outlast.client.maintenance.collecting.is_due", is_due)
    assert (await gc(deployment.client, timedelta(0), dry_run=False)).tasks == [first.task]

    assert (await merged(deployment, left, right))["f"].split()[::4] == ["one", "five", "nine"]


async def test_a_conflict_fails_a_bare_merge_and_is_told_to_a_model(deployment, edit):
    both, client = [await edit("5", "red"), await edit("5", "blue")], deployment.client

    failed = await client.run("", workspace=both)
    await edit("1", "one", both)

    assert (failed.error.kind, failed.error.message[:2]) == ("merge_conflict", "f:")
    assert "red\n=======\nblue" in await deployment.text(failed.id, "f")
    assert "Merge conflicts" in deployment.model.requests[-1].user_texts[-1]


async def test_a_workspace_at_an_earlier_step_and_bad_ones(deployment, edit):
    first, client = await edit("1", "one"), deployment.client

    assert await merged(deployment, {"task": first.task, "step": 0}) == {"f": LINES}
    for bad in ({"task": "missing"}, {"task": first.task, "step": 99}):
        with pytest.raises(OutlastError, match="there is no task"):
            await client.start("Work.", workspace=bad)
    assert "need a prompt" in (await client.run("", workspace=first, verify="false")).error.message


async def test_text_that_was_cut_inside_an_emoji_is_not_lost(deployment):
    cut, read = "\\ud83d \U0001f600 \ud83d", "\\ud83d \U0001f600 ?"
    model = deployment.script([call("wait_for_event", name="ci"), call("ask_user", question="And?"), "Done."])
    await deployment.serve(member())
    client, task = deployment.client, uuid.uuid4().hex
    deployment.converter = (await client.temporal()).data_converter
    plain = await TemporalClient.connect(deployment.temporal.address)

    handle = await plain.start_workflow(
        "AgentTask", {"prompt": cut}, id=task, task_queue=client.settings.task_queue
    )
    await handle.signal("event", {"name": "ci", "data": cut})
    await deployment.until(task, lambda status: status.question)
    await handle.signal("say", {"text": cut})

    await handle.result()
    event, answer = await deployment.results(task)
    assert [model.requests[0].prompt, json.loads(event.text), answer.text] == [read] * 3


def nested(start, levels):
    """Written out by hand, since no JSON encoder goes as deep as another language's may."""
    data = f"{start}{'[' * levels}{']' * levels}}}".encode()
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=data))


async def test_deeply_nested_input_is_refused_and_such_signals_are_ignored(deployment):
    deployment.script([call("wait_for_event", name="ci"), lambda request: request.last_result])
    await deployment.serve(member())
    client, plain = deployment.client, await TemporalClient.connect(deployment.temporal.address)
    deployment.converter = (await client.temporal()).data_converter

    async def start(body):
        queue = client.settings.task_queue
        return await plain.start_workflow("AgentTask", body, id=uuid.uuid4().hex, task_queue=queue)

    waiting = await start({"prompt": "Wait."})
    for levels in (100, 250, 600, 5000):
        status = await client.wait((await start(nested('{"prompt": "Go", "context": ', levels))).id)
        assert status.error.kind == "bad_input" and "nested" in status.error.message
    for levels in (250, 5000):
        await waiting.signal("event", nested('{"name": "ci", "data": ', levels))
        await waiting.signal("decide", nested('{"approval": "a", "approved": true, "arguments": ', levels))
    await waiting.signal("event", {"name": "ci", "data": "green"})
    assert "green" in (await client.wait(waiting.id)).result


async def test_apply_names_the_tasks_whose_changes_it_does_not_bring(deployment, edit, tmp_path):
    first, client = await edit("1", "one"), deployment.client
    second = await edit("9", "nine", first)
    (tmp_path / "f").write_text(LINES)

    assert (await client.apply(second.task, tmp_path)).builds_on == [first.task]
    assert (await client.apply(first.task, tmp_path)).builds_on == []

    assert (tmp_path / "f").read_text().split()[::8] == ["one", "nine"]
