"""`outlast batch` as a process, with nothing configured."""

import json
import os
import subprocess
import sys
import threading

import pytest

from outlast.temporal import embedded
from outlast.testing import ScriptedModel, call, error, say
from tests.batch.test_reading import saved
from tests.cli.support import AtTerminal
from tests.support.deployment import ROOT


def batch(*arguments, env=None):
    command = [sys.executable, ROOT / "starter.py", "batch", *arguments]
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=150)


@pytest.mark.acceptance
def test_results_exit_codes_and_a_second_run(tmp_path, home):
    (tmp_path / "app.py").write_text(
        'from outlast import Agent\nprint("imported")\n'
        'coder = Agent("coder", before_tool=lambda tool: print("hooked"))\n'
    )
    lines = [
        {"prompt": "read", "files": ["data.csv"], "verify": "test -s data.csv"},
        {"prompt": "x", "id": "b"},
    ]
    arguments = saved(tmp_path / "tasks.jsonl", lines), "--app", tmp_path / "app.py"

    def reply(request):
        if request.prompt == "x":
            return (
                error(400, "No\x1b[2J.").times(1, then=call("shell", command="echo ok"))
                if not request.turn
                else "ok"
            )
        return request.last_result if request.turn else call("shell", command="cat data.csv")

    with ScriptedModel(reply) as model:
        first = batch(*arguments, env=model.env)
        second = batch(*arguments, "--retry-failed", env=model.env)
        app = tmp_path / "app.py"
        app.write_text(app.read_text().replace('"coder"', '"coder", "Be brief."'))
        third = batch(*arguments, env=model.env)

    assert (first.returncode, second.returncode) == (1, 0), first.stderr + second.stderr
    (read, failed), (again, retried) = (
        [*map(json.loads, run.stdout.splitlines())] for run in (first, second)
    )
    assert (read["line"], read["state"], read["result"].split()[0]) == (1, "completed", "a")
    assert again == read | {"reused": True, "agent_changed": False}
    assert "Reused 1 result from an earlier run. The agent is the same" in second.stderr
    assert "Reused 2 results from an earlier run. The agent has changed" in third.stderr
    assert [json.loads(line)["agent_changed"] for line in third.stdout.splitlines()] == [True, True]
    assert (failed["id"], failed["state"], retried["state"]) == ("b", "failed", "completed")
    assert "1 completed, 1 failed" in first.stderr and "\x1b" not in first.stdout + first.stderr
    assert (first.stderr.count("imported"), first.stderr.count("hooked")) == (1, 1)
    assert model.request_count == 5
    assert embedded.running(home) is None


async def test_a_terminal_shows_a_progress_bar(deployment, tmp_path):
    go_on = threading.Event()
    deployment.cleanup.callback(go_on.set)
    deployment.script(lambda request: say("ok").after(go_on) if request.prompt == "slow" else "ok")
    await deployment.serve()

    with AtTerminal(
        "batch", saved(tmp_path / "tasks.jsonl", [{"prompt": "a"}, {"prompt": "slow"}])
    ) as terminal:
        await terminal.shows("1/2")
        go_on.set()
        await terminal.shows("2 completed")
        assert await terminal.exit_code() == 0


def test_bad_lines_are_named_before_anything_starts(tmp_path, home):
    file = tmp_path / "tasks.jsonl"
    file.write_bytes(
        b'\xef\xbb\xbf{"prompt": "a"}\r\n\r\n{"prompt": "b",}\r\n{"prompt": "c", "agent": "coder"}'
    )
    run = batch(file)
    assert (run.returncode, run.stdout) == (2, "")
    assert "line 3: not JSON" in run.stderr and "line 4: no agent is named 'coder'" in run.stderr
    assert not (home / "temporal").exists()
