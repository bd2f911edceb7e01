"""What a log entry says of its step."""

import pytest

from outlast.agents import prompts
from outlast.client import LogEntry
from outlast.core.conversation import ToolResult, UserMessage
from outlast.storage.checkpoints.records import now
from outlast.testing import call


def error_with(notice):
    return ToolResult(call_id="a", text="[exit code 0]", is_error=True, notices=[notice])


@pytest.mark.parametrize(
    ("message", "outcome"),
    [
        (UserMessage(text=prompts.check_output("make", "", ok=True)), ""),
        (UserMessage(text=prompts.check_output("make", "[exit code 2]", ok=False)), "failed"),
        (UserMessage(text=prompts.check_interrupted("make", "[a person interrupted it]")), "interrupted"),
        (UserMessage(text=prompts.code_output("Your code failed:", ok=True)), ""),
        (UserMessage(text=prompts.code_output("[exit code 1]", ok=False)), "failed"),
        (error_with(prompts.step_undone(["tests/a.py"])), "undone"),
        (error_with(prompts.change_rejected(["db/1.sql"], None, by_jobs=False)), "undone"),
        (error_with(prompts.jobs_undone(["tests/a.py"])), "failed"),
    ],
)
def test_the_outcome_of_a_step_says_what_became_of_it(message, outcome):
    entry = LogEntry(step=2, kind="tool", agent="a", summary="", at=now(), messages=[message], workspace="")
    assert entry.describe().outcome == outcome


async def test_only_a_step_whose_diff_shows_something_has_changed_files(deployment):
    commands = [
        "git init -q && echo 1 > a.py",
        "git add a.py",
        "mkdir __pycache__ && echo 1 > __pycache__/a.pyc",
        "chmod +x a.py",
    ]
    deployment.script([*(call("shell", command=command) for command in commands), "Done."])
    await deployment.serve()
    client = deployment.client
    task = (await client.run("Work.")).id

    log = await client.log(task)
    calls = [entry for entry in log if entry.kind == "tool"]
    assert len({entry.workspace for entry in calls}) == 4
    assert [entry for entry in log if entry.files_changed] == [calls[0], calls[3]]
    for entry in calls:
        watched = [each async for each in client.watch(task, from_step=entry.step)]
        [alone] = await client.log(task, first=entry.step, last=entry.step)
        assert isinstance(watched[0], LogEntry)
        assert watched[0].files_changed == alone.files_changed == entry.files_changed
