"""The code in the guides on teams, waits and workflows runs as it is printed."""

import shlex
import sys

import pytest

from outlast.agents.app import App
from outlast.testing import call
from tests.cli.support import outlast
from tests.docs.pages import blocks
from tests.docs.test_guides import save
from tests.docs.test_snippets import run
from tests.support.waiting import until_async
from tests.teams.support import by_prompt, delegating, files_of, member

FLOWS, MAIN, SCHEDULE = blocks("docs/guides/workflows.md", "python")[:3]


def agents_of(page, directory, monkeypatch, heading=None):
    monkeypatch.setattr("sys.path", list(sys.path))
    (directory / "example.py").write_text(blocks(page, "python", heading)[0])
    return App.load(str(directory / "example.py")).agents


@pytest.mark.acceptance
async def test_fan_out_merge_and_review_in_under_25_lines(deployment, tmp_path):
    def add(request):
        part = request.prompt.split()[-1]
        return call("shell", command=f"echo {part} > {part}.py; sed -i 's/todo {part}/done {part}/' PLAN.md")

    def verdict(request):
        return f'{{"approved": {str("todo" not in request.last_result).lower()}, "notes": "Unfinished"}}'

    plan = call("write_file", path="PLAN.md", content="todo parser\n\n\ntodo printer\n")
    review = [call("read_file", path="PLAN.md"), verdict]
    model = deployment.script(by_prompt(Write=[plan], Add=[add], Review=review))
    save(tmp_path, FLOWS, MAIN)

    merged = (await run(sys.executable, "main.py", cwd=tmp_path)).strip()

    assert len(FLOWS.splitlines()) < 25
    assert await files_of(deployment.client, merged) == {
        "PLAN.md": "done parser\n\n\ndone printer\n",
        "parser.py": "parser\n",
        "printer.py": "printer\n",
    }
    assert model.request_count == 8 and "done printer" in model.requests[-1].last_result
    assert deployment.sandboxes() == []
    await deployment.replay(merged)


@pytest.mark.acceptance
async def test_a_scheduled_task_hands_off_and_delegates(deployment, tmp_path):
    deployment.configure(max_history_events=30)
    deployment.script(by_prompt(Report=[call("handoff", agent="coder"), delegating("Look"), "All current."]))
    await deployment.serve(member("first", handoffs=["coder"]), member())
    client = deployment.client
    source = SCHEDULE.replace('task_queue="outlast"', f'task_queue="{client.settings.task_queue}"')
    await run(sys.executable, "-c", source, cwd=tmp_path)
    schedule = (await client.temporal()).get_schedule_handle("nightly")
    deployment.cleanup.push_async_callback(schedule.delete)

    await schedule.trigger()

    async def roots():  # A listing lags, and may show the child's labels before the root's.
        return [each for each in await client.list(labels={"job": "nightly"}) if not each.parent]

    [task] = await until_async(roots)
    status = await client.wait(task.id)
    assert (status.result, status.children[0].state) == ("All current.", "completed")
    await client.resume(task.id, "Again.")
    assert (await client.wait(task.id)).result == "Again."


async def test_the_waits_guide(deployment, tmp_path, monkeypatch):
    waits = call("ask_user", question="Which version?") + call("wait_for_event", name="ci")
    deployment.script([waits, lambda request: " ".join(request.results)])
    page, heading = "docs/guides/approvals.md", "Questions, sleeps and events"
    await deployment.serve(*agents_of(page, tmp_path, monkeypatch, heading).values())
    lines = blocks(page, "sh", heading)[0].splitlines()
    _, start, say, send = (shlex.split(line, comments=True)[1:] for line in lines)

    await outlast(*start)
    await deployment.until("release-1", lambda status: status.question)
    await outlast(*say)
    await outlast(*send)

    assert (await deployment.client.wait("release-1")).result == '2.4.0 {"passed":true}'


def test_the_teams_guides_app_loads(tmp_path, monkeypatch):
    assert agents_of("docs/guides/teams.md", tmp_path, monkeypatch)["lead"].subagent_names == ["coder"]
