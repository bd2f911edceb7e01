"""Two projects in one home, with no setting: they never run or fail each other's tasks."""

import asyncio
import hashlib
import os
import sys
from contextlib import chdir

import pytest

from outlast import Client
from outlast.core.projects import Project
from outlast.temporal import embedded
from outlast.testing import ScriptedModel, call
from tests.cli.support import OUTLAST, AtTerminal, outlast, read_json, refusal
from tests.support.sandboxes import destroy_sandboxes
from tests.support.waiting import until_async

# Both projects have the same file, agent and tool, so only the answer tells them apart.
APP = '''
from outlast import Agent, tool
from {helper} import NAME

@tool(needs_approval=lambda gated: gated)
def whose(gated: bool) -> str:
    """Say whose code this is."""
    return NAME

coder = Agent("coder", tools=[whose], sandbox_tools=False)
'''


def answer(request):
    if request.turn or "whose" not in request.tools:
        return request.last_result if request.turn else "general"
    return call("whose", gated=request.prompt == "Ask")


@pytest.fixture(autouse=True)
def server(monkeypatch, home):
    monkeypatch.setattr("sys.path", list(sys.path))
    with ScriptedModel(answer) as model, embedded.shared(home):
        for name, value in model.env.items():
            monkeypatch.setenv(name, value)
        yield
    destroy_sandboxes(home)


@pytest.fixture
def project(tmp_path):
    def make(name):
        (directory := tmp_path / name).mkdir()
        helper = f"{tmp_path.name}_{name}"  # Commands that run in this process share its modules.
        (directory / "agents.py").write_text(APP.format(helper=helper))
        (directory / f"{helper}.py").write_text(f"NAME = {name!r}\n")
        return directory

    return make


async def in_(directory, *arguments):
    with chdir(directory):
        return (await outlast(*arguments)).stdout.strip()


async def start_as_a_service(task, **body):
    temporal = await Client().temporal()
    return await temporal.start_workflow("AgentTask", body, id=task, task_queue="outlast")


async def result(task):
    return (await Client().wait(task)).result


async def approve_all(count):
    async def listed():
        return len(found := await read_json("approvals")) == count and found

    for approval in await until_async(listed, every=0.2):
        await outlast("approve", approval["task"], approval["id"])


@pytest.mark.acceptance
async def test_projects_never_meet(project):
    a, b = project("a"), project("b")
    with AtTerminal("dev", "agents.py", "--port", 0, cwd=a) as dev:
        await dev.shows("Desk")
        handle = await start_as_a_service("done", prompt="Go")
        assert (await handle.result())["result"] == "a"
        await start_as_a_service("service", prompt="Ask")
        await start_as_a_service("stranger", prompt="Go", agent="not-served-now")
        await in_(a, "start", "Ask", "--id", "started")

        assert await in_(b, "run", "Go", "--app", "agents.py") == "b"
        assert await in_(b, "run", "Go") == "general"
        assert await in_(a, "run", "Go") == "a"
        assert await in_(b, "run", "Go", "--agent", "coder") == "a", "Only that app has the agent"
        assert "the workers have: coder" in await refusal("start", "Go", "--agent", "typo")

    with AtTerminal("dev", "agents.py", "--port", 0, cwd=b) as other:
        await other.shows("Desk")
        await approve_all(2)
        await in_(b, "fork", "done", "--step", 0, "--id", "fork")
        await Client().resume("done", "Again")
        assert await result(await in_(b, "start", "Go")) == "b"
        assert f"No worker serves {a / 'agents.py'}" in (await outlast("status", "fork")).stderr

        assert await in_(b, "watch", "service") == "a"
        with AtTerminal("dev", "agents.py", "--port", 0, cwd=a) as dev:
            await dev.shows("Desk")
            assert [await result(task) for task in ("started", "fork", "done")] == ["a"] * 3
            assert [await result(await in_(each, "start", "Go")) for each in (a, b)] == ["a", "b"]
            assert "choose one with --app" in await refusal("start", "Go", "--agent", "coder")

    stranger = await Client().status("stranger")
    assert stranger.state == "running" and "not-served-now" in stranger.retrying.why
    assert {"done", "service", "started", "fork"} < {task["id"] for task in await read_json("list")}


@pytest.mark.acceptance
async def test_the_code_on_disk_runs(project, tmp_path):
    directory = project("old")
    helper = directory / f"{tmp_path.name}_old.py"
    with AtTerminal("dev", "agents.py", "--port", 0, cwd=directory) as dev:
        await dev.shows("Desk")
        waiting = await in_(directory, "start", "Ask")
        helper.write_text("NAME = 'new'\n")
        assert await in_(directory, "run", "Go", "--app", "agents.py") == "new"

        helper.write_text("NAME = \n")
        await approve_all(1)

        async def retrying():
            return (await Client().status(waiting)).retrying

        assert "SyntaxError" in (await until_async(retrying)).why
        helper.write_text("NAME = 'fixed'\n")
        assert await result(waiting) == "fixed"

    # A command's own worker keeps its code until another command comes.
    with AtTerminal("run", "Ask", "--id", "first", "--app", "agents.py", cwd=directory) as first:
        await first.shows("Approve? [y/n]")
        helper.write_text("NAME = 'newest'\n")
        assert await in_(directory, "run", "Go", "--app", "agents.py") == "newest"


@pytest.mark.acceptance
async def test_two_programs_keep_to_their_own_tasks(project):
    program = """
import asyncio
from agents import coder
from outlast import running

async def main():
    async with running(coder) as client:
        print((await client.run("Ask")).result)

asyncio.run(main())
"""
    processes = []
    try:
        for directory in (project("a"), project("b")):
            (directory / "main.py").write_text(program)
            command = (sys.executable, directory / "main.py")
            processes.append(await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE))
        await approve_all(2)
        assert [(await process.communicate())[0] for process in processes] == [b"a\n", b"b\n"]
    finally:
        for process in processes:
            if process.returncode is None:
                process.kill()


async def test_a_worker_of_another_server_in_the_same_home_is_not_taken_for_ours(project, temporal):
    temporal.start()
    a = project("a")
    with AtTerminal(
        "agents.py", program=[*OUTLAST, "worker"], cwd=a, env=os.environ | temporal.env
    ) as worker:
        await worker.shows("Serving")
        assert await in_(a, "run", "Go") == "general"
        [finding] = [each for each in await read_json("doctor") if each["part"] == "worker"]
        assert finding["outcome"] == "skipped"


async def test_a_task_follows_its_app_to_a_new_place(project, tmp_path):
    a = project("a")
    await in_(a, "start", "Go", "--id", "t", "--app", "agents.py")
    moved = a.rename(tmp_path / "moved")

    assert "There is no file" in await refusal("watch", "t")
    assert await in_(moved, "watch", "t", "--app", "agents.py") == "a"


async def test_the_first_releases_note_of_a_tasks_app_still_counts(project, home):
    app = project("a") / "agents.py"
    (note := home / "apps" / "tasks" / hashlib.sha256(b"t").hexdigest()[:32]).parent.mkdir(parents=True)
    note.write_text(str(app))
    await start_as_a_service("t", prompt="Go")

    assert (await outlast("watch", "t")).stdout == "a\n"
    assert Project.load(home, Project.of_app(str(app)).name).source == str(app)
