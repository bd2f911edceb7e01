import asyncio
import re

import pytest

from outlast import Agent, tool
from outlast.client.batch import read_batch, run_batch
from outlast.core.jsonl import BadLines
from outlast.storage.checkpoints.records import Request
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call, say
from tests.batch.test_reading import saved
from tests.support.waiting import until_async


@pytest.fixture
def tasks(tmp_path, deployment):
    """Ids are shared by all users of one Temporal server, so those that lines give start with the queue."""

    def read(*lines, file="tasks.jsonl"):
        queue = deployment.client.settings.task_queue
        lines = [line | {"id": f"{queue}-{line['id']}"} if "id" in line else line for line in lines]
        return read_batch(saved(tmp_path / file, lines))

    return read


async def test_the_bound_holds_across_an_interrupted_run(deployment, tasks):
    gate, begun, at_work, most = asyncio.Event(), [], set(), []

    @tool
    async def work(name: str):
        begun.append(name)
        at_work.add(name)
        most.append(len(at_work))
        await gate.wait()
        at_work.remove(name)

    model = deployment.script([lambda r: call("work", name=r.prompt), lambda r: f"did {r.prompt}"])
    await deployment.serve(Agent("worker", tools=[work], sandbox_tools=False))
    first = asyncio.create_task(
        run_batch(deployment.client, tasks(*({"prompt": p} for p in "abc")), concurrency=2)
    )
    await until_async(lambda: len(begun) == 2)
    first.cancel()

    edited, joined = tasks(*({"prompt": p} for p in "edcba")), []
    second = asyncio.create_task(run_batch(deployment.client, edited, concurrency=2, on_start=joined.append))
    await until_async(lambda: len(joined) >= 2)
    assert sorted(task.prompt for task in joined) == ["a", "b"]
    gate.set()
    results = await second

    assert [result.result for result in results] == [f"did {p}" for p in "edcba"]
    assert (sorted(begun), max(most), model.request_count) == ([*"abcde"], 2, 10)
    reused = {"reused": True, "agent_changed": False}
    assert await run_batch(deployment.client, edited) == [each.model_copy(update=reused) for each in results]
    assert model.request_count == 10


async def test_failed_tasks_stay_failed_until_they_are_retried(deployment, tasks):
    model = deployment.script([call("nothing"), say("Done.")])
    await deployment.serve(Agent("worker", sandbox_tools=False))

    async def states(turns, **options):
        batch = tasks({"prompt": "a", "limits": {"turns": turns}}, {"prompt": "b"})
        return [result.state for result in await run_batch(deployment.client, batch, **options)]

    assert await states(1) == ["failed", "completed"]
    assert await states(5) == ["failed", "completed"]
    assert await states(5, retry_failed=True) == ["completed", "completed"]
    assert model.request_count == 4


async def test_an_id_that_stands_for_other_work_stops_the_batch(deployment, tasks):
    model = deployment.script([say("Done.")])
    await deployment.serve(Agent("worker", sandbox_tools=False))
    lines = [
        {"id": 1, "prompt": "a"},
        {"id": 2, "prompt": "b"},
        {"id": 3, "prompt": "c", "files": "data.csv"},
    ]
    await run_batch(deployment.client, tasks(*lines))
    await run_batch(deployment.client, tasks(*lines))

    changed = [{"prompt": "new"}, lines[0] | {"prompt": "A"}, lines[1] | {"verify": "true"}, lines[2]]
    with pytest.raises(BadLines) as error:
        await run_batch(deployment.client, tasks(*changed, file="other/tasks.jsonl"))
    for problem, expected in zip(
        error.value.problems, ["2: .*prompt", "3: .*verify", "4: .*files"], strict=True
    ):
        assert re.match(f"line {expected}", problem)
    assert model.request_count == 3


async def test_a_start_that_fails_or_was_cut_short(deployment, tasks, tmp_path):
    deployment.script([say("Done.")])
    await deployment.serve(Agent("worker", sandbox_tools=False))
    unreadable, cut_short = batch = tasks({"prompt": "a", "files": ["data.csv"]}, {"prompt": "b"})
    TaskStore(deployment.client.store, cut_short.id).add_request(Request(task=cut_short.id, prompt="b"))
    (tmp_path / "data.csv").unlink()

    first, second = await run_batch(deployment.client, batch)
    assert (first.state, first.error.kind, second.state) == ("failed", "missing_source", "completed")
    (tmp_path / "data.csv").write_text("back\n")
    assert [result.state for result in await run_batch(deployment.client, batch)] == ["completed"] * 2
    assert await deployment.text(unreadable.id, "data.csv") == "back\n"


async def test_a_line_can_fork_an_earlier_task(deployment, tasks):
    model = deployment.script(lambda request: "Done.")
    await deployment.serve(
        Agent("old", "Be long.", sandbox_tools=False), Agent("new", "Be brief.", sandbox_tools=False)
    )
    [origin] = await run_batch(deployment.client, tasks({"prompt": "a"}))
    lines = [
        {"fork": origin.id, "agent": "new"},
        {"id": 1, "fork": origin.id, "step": 1, "prompt": "b", "model": "m"},
    ]

    for reused in (False, True):
        results = await run_batch(deployment.client, tasks(*lines), concurrency=1)
        assert [(result.state, result.reused) for result in results] == [("completed", reused)] * 2
    _, again, further = model.requests
    assert (again.prompt, again.turn, b"Be brief." in again.raw) == ("a", 0, True)
    assert (further.turn, further.body["model"], b"Be long." in further.raw) == (1, "m", True)

    bad = [
        {"fork": "absent"},
        {"fork": origin.id, "step": 9},
        lines[0] | {"agent": "x"},
        lines[1] | {"model": "n"},
    ]
    with pytest.raises(BadLines) as error:
        await run_batch(deployment.client, tasks(*bad))
    causes = ["no task 'absent'", "no step 9", "agent 'x'", "another model"]
    assert all(cause in problem for cause, problem in zip(causes, error.value.problems, strict=True))
