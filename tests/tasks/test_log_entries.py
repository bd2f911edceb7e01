"""What a log entry says of its step."""

from outlast.client import LogEntry
from outlast.testing import call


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
