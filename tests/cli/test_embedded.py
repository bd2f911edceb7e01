"""With nothing configured and nothing running."""

import re
import shlex
import subprocess
import urllib.request

import pytest

from outlast import running
from outlast.agents.app import App
from outlast.temporal import embedded
from outlast.testing import ScriptedModel, call
from tests.cli.support import WAIT_S, AtTerminal, outlast, processes_in, read_json, refusal
from tests.support.sandboxes import destroy_sandboxes, live_sandboxes
from tests.support.waiting import until_async

APP = '''
from outlast import Agent, tool

@tool(needs_approval=True)
def deploy(target: str) -> str:
    """Ship the build."""
    return f"shipped to {target}"

coder = Agent("coder", tools=[deploy])
'''


@pytest.fixture
def script(monkeypatch, home):
    with ScriptedModel([]) as model:
        for name, value in model.env.items():
            monkeypatch.setenv(name, value)
        yield lambda turns: setattr(model, "script", turns)
    embedded.stop(home)
    destroy_sandboxes(home)


@pytest.fixture
def app(tmp_path):
    (tmp_path / "my agents.py").write_text(APP)
    return tmp_path / "my agents.py"


@pytest.mark.acceptance
async def test_leave_a_run_and_come_back(script, app, home, tmp_path):
    script([call("shell", command="echo one >> log"), call("deploy", target="prod"), "Shipped."])
    with AtTerminal("run", "Ship it", "--id", "t", "--app", app.name, cwd=tmp_path) as terminal:
        await terminal.shows("Approve? [y/n]")
        terminal.type("\x03")
        assert await terminal.exit_code() == 130
    watch_command = shlex.split(terminal.text.partition("Come back with: ")[2])
    assert watch_command == ["outlast", "watch", "t", "--app", str(app)]
    assert "Traceback" not in terminal.text
    assert embedded.running(home) is None

    assert (await read_json("status", "t"))["state"] == "waiting"
    assert "echo one >> log" in (await outlast("log", "t")).stdout
    assert "+one" in (await outlast("diff", "t")).stdout
    [approval] = await read_json("approvals")
    assert shlex.join(watch_command) in (await outlast("approve", "t", approval["id"])).stderr
    assert f"Task t is unfinished and belongs to {app}" in await refusal("watch", "t", "--app", "other.py")

    assert (await outlast("watch", "t")).stdout == "Shipped.\n"
    await outlast("files", "t", tmp_path / "out")
    assert (tmp_path / "out" / "log").read_text() == "one\n"
    assert processes_in(home) == []


@pytest.mark.acceptance
async def test_cancel_and_resume_need_no_worker(script, app, home, monkeypatch):
    script([call("shell", command="echo started; sleep 600"), "Stopped early."])
    with AtTerminal("run", "Build", "--id", "t", "--app", app) as terminal:
        await terminal.shows("│ started")
        terminal.type("\x03")
        assert await terminal.exit_code() == 130
    assert len(live_sandboxes(home)) == 1, "The command goes on, to be joined later"

    with monkeypatch.context() as without_keys:
        without_keys.delenv("OPENAI_BASE_URL")
        without_keys.delenv("OPENAI_API_KEY")
        assert "t is cancelled" in (await outlast("cancel", "t")).stderr
    assert live_sandboxes(home) == []

    assert (await outlast("resume", "t", "Just stop")).stdout == "Stopped early.\n"
    assert processes_in(home) == []


async def test_a_task_is_never_served_by_the_wrong_app(script, app, home):
    script(["Hello."])
    with embedded.shared(home):  # Spares each command the server's start.
        assert "No worker" in (await outlast("start", "Greet", "--id", "t", "--agent", "coder")).stderr
        assert "'coder' needs its app: name that with --app" in await refusal("watch", "t")
        assert "t is cancelled" in (await outlast("cancel", "t")).stderr

        assert (await outlast("resume", "t", "--app", app)).stdout == "Hello.\n"
        assert (await read_json("status", "t"))["agent"] == "coder"


async def test_task_queues_of_one_home_are_kept_apart(script, app, home, monkeypatch):
    script(["Hello."])
    with embedded.shared(home):
        async with running(task_queue="busy"):
            with monkeypatch.context() as elsewhere:
                elsewhere.setenv("OUTLAST_TASK_QUEUE", "idle")
                assert "No worker" in (await outlast("start", "Greet", "--id", "t")).stderr
            assert (await outlast("run", "Greet")).stdout == "Hello.\n"

        assert "No worker serves the task queue 'idle'" in (await outlast("status", "t")).stderr
        assert "is on the task queue 'idle'" in await refusal("watch", "t", "--app", app)
        assert "t is cancelled" in (await outlast("cancel", "t")).stderr


@pytest.mark.acceptance
async def test_run_uses_a_running_dev_and_takes_over_from_it(script, app, home):
    script([call("deploy", target="prod"), "Shipped."])
    with AtTerminal("dev", app, "--port", 0) as dev:
        await dev.shows("Desk")
        await dev.shows("\n")
        with urllib.request.urlopen(re.search(r"Temporal UI +(\S+)", dev.text)[1]) as page:
            assert page.status == 200

        with AtTerminal("run", "Ship it") as run:
            await run.shows("Approve? [y/n]")
            assert len(list(home.glob("workers/*.lock"))) == 1
            dev.type("\x03")
            assert await dev.exit_code() == 0
            run.type("y\n")
            assert await run.exit_code() == 0

    assert "shipped to prod" in run.text
    assert "Traceback" not in dev.text
    assert processes_in(home) == []


@pytest.mark.acceptance
async def test_a_stopped_server_is_listed_as_it_would_list_itself(script, app, home, monkeypatch):
    def never(*_):
        raise AssertionError("The server was started")

    async def listings():
        return [await read_json("list"), await read_json("approvals")]

    async def until_listed(*states):
        async def are_listed():
            return [task["state"] for task in await read_json("list")] == [*states]

        await until_async(are_listed, WAIT_S)

    monkeypatch.setattr("outlast.client.listing.stopped.NOTE_TIMEOUT_S", WAIT_S)
    with monkeypatch.context() as patch:
        patch.setattr(embedded, "ensure", never)
        assert await listings() == [[], []]

    script(lambda request: call("deploy", target="prod") if request.prompt == "Ship" else "Hello.")
    await outlast("run", "Greet", "--id", "greet", "--app", app, "--label", "team=a")
    with embedded.shared(home):
        await until_listed("completed")
        [[live], _] = await listings()
    with monkeypatch.context() as patch:
        patch.setattr(embedded, "ensure", never)
        [[stored], approvals] = await listings()
    times = {"started_at": None, "ended_at": None}
    assert (stored | times, approvals) == (live | times, []) and stored["state"] == "completed"

    # Only Temporal knows the state of an open task. A command notes it, and the `shared` below does not.
    await outlast("start", "Ship", "--id", "ship", "--app", app)
    await until_listed("running", "completed")
    with embedded.shared(home):
        async with running(*App.load(str(app)).agents.values()) as client:
            await client.start("Ship")
            await until_async(client.approvals)
        live = await listings()
    assert await listings() == live
    with monkeypatch.context() as patch:
        patch.setattr(embedded, "ensure", never)
        stopped = await listings()
    assert (stopped[0][:2], stopped[1]) == (live[0][:2], live[1])  # An ended task has the store's times.
    assert [task["state"] for task in stopped[0]] == ["waiting", "running", "completed"]
    assert [approval["arguments"] for approval in stopped[1]] == [{"target": "prod"}]

    embedded.ensure(home)  # This server ends with no new note, as one does when its machine is turned off.
    embedded.stop(home)
    assert embedded.last_note(home) == b""


@pytest.mark.acceptance
async def test_run_clones_the_repository_that_it_is_given(script, tmp_path):
    commit = "git add . && git -c user.name=A -c user.email=a@example.com commit -m Note"
    steps = f"git init shop && cd shop && echo old > n && {commit} && git tag v1 && echo new > n && {commit}"
    subprocess.run(steps, shell=True, cwd=tmp_path, check=True)
    script([call("shell", command="cat shop/n"), lambda request: request.last_result])

    run = await outlast("run", "Read it.", "--git", (tmp_path / "shop").as_uri(), "--git-ref", "v1")

    assert "old" in run.stdout.split()
