import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from outlast import Client
from outlast.storage.checkpoints.task_store import TaskStore
from tests.examples.conftest import python
from tests.support.waiting import until_async

MAIN = "examples/launch_desk/main.py"


def card(directory):
    with closing(sqlite3.connect(directory / "launch-desk" / "board.db")) as board:
        [row] = board.execute("SELECT task, assignee, status FROM cards")
    return row


@pytest.mark.acceptance
async def test_two_agents_one_workspace_and_only_done_asks(run, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as output:
        command = python(MAIN, "--scripted", "--done")
        desk = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        await until_async(
            lambda: "outlast approve" in log.read_text() or desk.poll() is not None, timeout=120
        )
        assert desk.poll() is None, log.read_text()
        task, *columns = card(tmp_path)
        assert columns == ["Steve", "ready for review"]
        client = Client()
        status = await client.status(task)
        [approval] = status.approvals
        assert (status.agent, approval.arguments) == ("asset producer", {"status": "done"})
        await client.approve(task, approval.id)
        assert desk.wait(120) == 0, log.read_text()
    finally:
        desk.kill()
        desk.wait()

    assert card(tmp_path) == (task, "Steve", "done")
    assert "Scripted model" in log.read_text() and "sample data" in log.read_text()
    workspace = tmp_path / "launch-desk" / task
    assert sorted(str(file.relative_to(workspace)) for file in workspace.glob("*/*")) == [
        "handoffs/assets.md",
        "input/program.md",
        "output/banner.svg",
        "output/post.txt",
        "output/program.md",
        "working/program.md",
    ]
    assert (
        "- 18:00 Doors open\n- 18:30 Welcome and live demo\n" in (workspace / "output/program.md").read_text()
    )


@pytest.mark.slow
@pytest.mark.skipif(
    not (os.access("/dev/fuse", os.W_OK) and shutil.which("fusermount3")),
    reason="mounts need /dev/fuse and the fuse3 package",
)
def test_with_an_s3_store_input_is_a_mount(run, tmp_path, s3_url, monkeypatch):
    monkeypatch.setenv("OUTLAST_STORE", s3_url)
    assert "assigned to Steve, ready for review" in run(MAIN, "--scripted")

    task = card(tmp_path)[0]
    assert [mount.path for mount in TaskStore(Client().store, task).latest().state.mounts] == ["input"]
    workspace = tmp_path / "launch-desk" / task
    assert "Doors open" in (workspace / "output/program.md").read_text()
    assert not (workspace / "input/program.md").exists()
