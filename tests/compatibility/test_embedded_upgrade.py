"""On a laptop with nothing configured, a task that release 0.1.0 left waiting goes on with its own app."""

import sys

import pytest

from outlast.temporal import embedded
from outlast.testing import ScriptedModel, call
from tests.cli.support import AtTerminal, outlast, read_json
from tests.compatibility import releases
from tests.compatibility.test_upgrade import APP
from tests.support.sandboxes import destroy_sandboxes, live_sandboxes

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(300)]

TURNS = [
    call("shell", command="echo kept > file"),
    call("deploy", target="prod"),
    call("shell", command="cat file"),
]


def script(request):
    if request.prompt == "Hello":
        return "Hello."
    return TURNS[request.turn] if request.turn < len(TURNS) else "|".join(request.results[1:])


@pytest.fixture(autouse=True)
def model(monkeypatch, home, tmp_path):
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    with ScriptedModel(script) as model:
        for name, value in {**model.env, "DEPLOYS": str(tmp_path / "deploys"), "SLEEP_S": "0.000001"}.items():
            monkeypatch.setenv(name, value)
        yield
    embedded.stop(home)
    destroy_sandboxes(home)


@pytest.mark.parametrize("another_project_first", [False, True])
async def test_a_waiting_task_goes_on(first_release, home, another_project_first):
    program, env = (sys.executable, str(first_release / "starter.py")), releases.environment(first_release)
    with AtTerminal("run", "Ship it", "--id", "old", "--app", APP, program=program, env=env) as terminal:
        await terminal.shows("Approve? [y/n]")
        terminal.type("\x03")
        assert await terminal.exit_code() == 130
    [approval] = (await read_json("status", "old"))["approvals"]

    if another_project_first:
        assert (await outlast("run", "Hello")).stdout == "Hello.\n"
    await outlast("approve", "old", approval["id"])

    result = (await outlast("watch", "old")).stdout
    assert result.startswith("shipped to prod|") and "kept" in result
    assert live_sandboxes(home) == []
