"""Tasks with real checkpoints, whose steps are shell scripts in a plain directory. No worker is needed."""

import os
import shutil
import uuid

import pytest

from outlast import Client, Manifest
from outlast.client.apply import ApplyHistory
from outlast.manifests.resolve import resolve
from outlast.storage.checkpoints.records import Checkpoint, Origin, Request, TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshot
from outlast.storage.snapshots.disk import read_tree
from tests.support.checkouts import as_new_user, repository, sh

LINES = "".join(f"line {number}\n" for number in range(1, 21))


class Task:
    def __init__(self, scratch, **request):
        self.client, self.id = Client(), f"task-{uuid.uuid4().hex[:8]}"
        self._scratch, self._store = scratch, TaskStore(self.client.store, self.id)
        self._store.add_request(Request(task=self.id, prompt="Fix the bug", **request))
        self.step = -1

    def attach(self, manifest):
        self._commit(resolve(manifest, self.id, self.client.snapshots, self.client.store).snapshot)
        ApplyHistory(self.client.settings.home).remember_sources(self._store, manifest)
        return self

    def does(self, script, inside="repo"):
        sandbox = self._scratch / "sandbox"
        shutil.rmtree(sandbox, ignore_errors=True)
        self.client.snapshots.export(self._store.at(self.step).workspace, sandbox)
        sh(sandbox / inside, script, HOME=os.devnull, GIT_AUTHOR_NAME="Agent")
        self._commit(self.client.snapshots.extend(self.id, Snapshot(), read_tree(sandbox, "")))
        return self

    def fork(self, step):
        fork = Task(self._scratch, forked_from=Origin(task=self.id, step=step))
        fork.step = step
        return fork

    async def apply(self, *directory, **options):
        return await self.client.apply(self.id, *directory, **options)

    async def applied(self, *directory, **options):
        return {file.path.name: file.change for file in (await self.apply(*directory, **options)).files}

    async def diff(self, **options):
        return [change.path for change in await self.client.diff(self.id, **options)]

    def _commit(self, workspace):
        self.step += 1
        state = TaskState(agent="coder", next="model", nonce="")
        fields = {"kind": "tool", "agent": "coder", "summary": "", "state": state}
        self._store.add_checkpoint(Checkpoint(task=self.id, step=self.step, workspace=workspace, **fields))


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    return as_new_user(tmp_path / "user", monkeypatch)


@pytest.fixture
def start(tmp_path):
    def start(*paths, manifest=None):
        return Task(tmp_path).attach(manifest or Manifest.of_files(paths))

    return start


@pytest.fixture
def repo(tmp_path):
    files = {".gitignore": "out/\n*.log\n.env\n", "a.txt": LINES, "src/b.txt": LINES, "kept.log": "1\n"}
    return repository(tmp_path / "repo", files)


def contents(root):
    """Every path, with its mode and content."""
    return {
        change.path: (change.kind, change.mode, change.target, b"".join(change.content))
        for change in read_tree(root, "")
    }
