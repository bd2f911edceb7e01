"""Using a task's checkpoints: `bisect`, the log of a path, and a fork with another model."""

import json
from itertools import product

import pytest

from outlast import Agent, Model, OutlastError
from outlast.cli.bisect import find_break
from outlast.testing import call
from tests.cli.support import outlast, read_json, refusal
from tests.support.checkouts import repository, write_tree


async def search(outcomes):
    tried = []

    async def passes(step):
        tried.append(step)
        return outcomes[step]

    return await find_break(range(len(outcomes)), passes), tried


async def test_bisect_finds_a_break_in_any_history():
    for outcomes in (each for length in range(1, 9) for each in product([True, False], repeat=length)):
        step, tried = await search(outcomes)
        assert len(tried) == len(set(tried))
        if outcomes[-1]:
            assert step is None
        elif any(outcomes):
            assert step > 0 and outcomes[step - 1] and not outcomes[step]
        else:
            assert step == 0


@pytest.mark.parametrize("fixed_at", [0, 300])
async def test_bisect_tries_few_steps(fixed_at):
    step, tried = await search([fixed_at <= step < 777 for step in range(1000)])
    assert (step, len(tried) <= 12) == (777, True)


@pytest.fixture
async def edits(deployment, task, tmp_path):
    """A task whose steps 2, 4, 6 and 8 change files. Step 6 breaks `check`."""
    commands = [
        "echo 1 > docs/a; git add docs; mkdir src/__pycache__; touch src/__pycache__/x",
        "echo 2 > src/b",
        "echo 'echo Wrong total; exit 3' > src/check",
        "rm docs/a",
    ]
    deployment.script([*(call("shell", command=each, workdir="repo") for each in commands), "Done."])
    await deployment.serve()
    repo = repository(tmp_path / "repo", {"src/check": "true", "docs/readme": ""})
    await deployment.client.run("Go", id=task, files=[repo])
    return task


async def test_bisect_names_the_step_and_the_way_back(edits):
    found = await outlast("bisect", edits, "--", "sh", "repo/src/check")
    assert found.stdout.startswith("Step 6 broke it: shell")
    assert "Wrong total" in found.stderr
    assert f"Go back: outlast fork {edits} --step 5 --say TEXT" in found.stderr

    # It fails at the start too, since the file is not there yet.
    assert json.loads((await outlast("bisect", edits, "--json", "--", "cat repo/docs/a")).stdout) == {
        "step": 8
    }
    passing = await outlast("bisect", edits, "--json", "--to", 5, "--", "sh repo/src/check", code=1)
    assert json.loads(passing.stdout) == {"step": None}
    mistyped = await outlast("bisect", edits, "--from", 7, "--", "no-such-program", code=1)
    assert "no-such-program" in mistyped.stderr and "fails at every step from 7 on" in mistyped.stderr


async def test_the_log_of_a_path_has_the_steps_that_changed_it(edits):
    async def steps(*arguments):
        return [entry["step"] for entry in await read_json("log", edits, *arguments)]

    assert await steps("repo/docs/a") == [2, 8]
    assert await steps("repo/src/") == [4, 6]
    assert await steps("/workspace/repo/src/b", "./repo/docs", "--from", 4) == [4, 8]
    assert await steps("repo/src/__pycache__") == [2]
    assert await steps("repo/docs/readme") == []
    assert "rm docs/a" in (await outlast("log", edits, "repo/docs/a")).stdout
    assert "No step has 'src/b'" in await refusal("log", edits, "src/b")


async def test_a_fork_keeps_another_model_for_its_agent(deployment, task):
    model = deployment.script(lambda request: "Done.")
    own = Model("first", options={"temperature": 0.5})
    await deployment.serve(Agent("coder", model=own, sandbox_tools=False))
    client, fork = deployment.client, f"{task}-fork"
    await client.run("Go", id=task)

    await outlast("fork", task, "--step", 0, "--model", "second", "--id", fork)
    await client.wait(fork)
    await client.resume(fork, "More")
    last = await client.wait(fork)
    await client.wait(await client.fork(fork, last.step, say="And more"))
    await client.wait(await client.fork(task, 0))

    assert [each.body["model"] for each in model.requests] == ["first", *["second"] * 3, "first"]
    assert {each.body["temperature"] for each in model.requests} == {0.5}
    with pytest.raises(OutlastError, match="another `model`"):
        await client.fork(task, 0, id=fork, model="third")


async def test_run_in_a_checkout_says_that_nothing_is_attached(deployment, tmp_path, monkeypatch):
    deployment.script(lambda request: "Done.")
    await deployment.serve()
    hint = "Nothing is attached"
    monkeypatch.chdir(write_tree(tmp_path / "plain", {"a": ""}))
    assert hint not in (await outlast("run", "Go")).stderr
    monkeypatch.chdir(repository(tmp_path / "repo", {"src/a": ""}) / "src")
    assert hint in (await outlast("run", "Go")).stderr
    assert hint not in (await outlast("run", "Go", "--file", ".")).stderr
