"""Release 0.2.0 reads a file that is stored as its appended pieces, and builds on its snapshot."""

import subprocess
import sys

from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.snapshots.changes import CHUNK_BYTES
from outlast.storage.stores import open_store
from tests.compatibility import releases
from tests.snapshots.trees import contents, noise

COPY_AND_EDIT = """
import sys
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.stores import open_store

snapshots = Snapshots(open_store(sys.argv[1]))
snapshot = snapshots.adopt("old", Snapshot(), Snapshot.model_validate_json(sys.argv[2]))
for name in ("short", "long"):
    content = b"".join(snapshots.read(snapshot, name))
    snapshot = snapshots.write_files("old", snapshot, {f"{name}.read": content})
for number in range(20):
    snapshot = snapshots.write_files("old", snapshot, {"other": bytes(number)})
print(snapshot.model_dump_json())
"""

MOVE_THE_LOG = """
import hashlib, sys
from outlast.core.errors import OutlastError
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Change, Snapshots
from outlast.storage.stores import open_store

store = open_store(sys.argv[1])
for step in range(4):
    try:
        snapshots, snapshot = Snapshots(store), TaskStore(store, "t").at(step).workspace
        chunks = [b"".join(snapshots.read(snapshot, "log"))[start : start + 2**22] for start in (0, 2**22)]
        content = [hashlib.sha256(chunk).hexdigest() for chunk in chunks] if chunks[1] else chunks[:1]
        snapshots.extend("t", snapshot, [Change("old", "file", size=sum(map(len, chunks)), content=content)])
        print("moved")
    except OutlastError as error:
        print(error.kind)
"""


def test_the_last_release_reads_and_copies_a_file_that_has_grown(last_release, tmp_path):
    store = open_store(str(tmp_path))
    snapshots, snapshot, logs = (
        Snapshots(store),
        Snapshot(),
        {"short": noise(40_000), "long": noise(CHUNK_BYTES)},
    )
    for step in range(12):
        logs = {name: log + noise(1000, step) for name, log in logs.items()}
        snapshot = snapshots.write_files("new", snapshot, logs)
    assert all(len(snapshots.entry(snapshot, name).pieces) > 2 for name in logs)

    command = [sys.executable, "-c", COPY_AND_EDIT, store.url, snapshot.model_dump_json()]
    copied = subprocess.check_output(command, cwd=last_release, env=releases.environment(last_release))
    store.delete(found.key for found in store.list("tasks/") if found.key.startswith("tasks/new-"))
    read = {f"{name}.read": log for name, log in logs.items()}
    assert contents(Snapshots(store), Snapshot.model_validate_json(copied)) == {
        **logs,
        **read,
        "other": bytes(19),
    }


def test_the_last_release_passes_on_a_task_whose_grown_file_it_could_not_move(last_release, tmp_path):
    store, log = open_store(str(tmp_path)), noise(CHUNK_BYTES + 1_000_000)
    snapshots, task_store, snapshot = Snapshots(store), TaskStore(store, "t"), Snapshot()
    state = TaskState(agent="a", next="model", nonce="n")
    for step, size in enumerate([300_000, 400_000, len(log) - 1000, len(log)]):
        snapshot = snapshots.write_files("t", snapshot, {"log": log[:size]})
        snapshot = snapshots.write_files("t", snapshot, {"other": bytes(step)})
        checkpoint = Checkpoint(
            task="t", step=step, kind="tool", agent="a", summary="", state=state, workspace=snapshot
        )
        task_store.add_checkpoint(checkpoint)
        assert task_store.at(step) == checkpoint

    command = [sys.executable, "-c", MOVE_THE_LOG, store.url]
    said = subprocess.check_output(
        command, cwd=last_release, env=releases.environment(last_release), text=True
    )
    assert said.split() == ["moved", "moved", "moved", "newer_format"]
