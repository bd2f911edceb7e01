"""Tasks with real checkpoints, whose steps are shell scripts in a plain directory. No worker is needed."""

import os
import shutil
import uuid

import pytest
from platformdirs import user_cache_path

from outlast import Client, Manifest
from outlast.client.apply import ApplyHistory
from outlast.client.apply.sync import store_changes
from outlast.engine.steps.incoming import merge_incoming
from outlast.manifests.resolve import resolve
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.records import Origin, Request
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Use
from outlast.storage.snapshots import Snapshot
from outlast.storage.snapshots.disk import read_tree
from tests.support.checkouts import as_new_user, repository, sh

LINES = "".join(f"line {number}\n" for number in range(1, 21))
AGENT = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Agent"), ("EMAIL", "agent@sandbox.invalid"))
}


class Task:
    def __init__(self, scratch):
        self.client, self.id = Client(), f"task-{uuid.uuid4().hex[:8]}"
        self._scratch, self._store = scratch, TaskStore(self.client.store, self.id)
        self.step = -1

    def attach(self, manifest):
        resolved = resolve(manifest, self.id, self.client.snapshots, self.client.store)
        self._store.add_request(Request(task=self.id, prompt="Fix the bug", manifest=resolved))
        self._commit(resolved.snapshot, TaskState(agent="coder", next="model", nonce=""))
        ApplyHistory(self.client.settings.home).remember_sources(self._store, manifest)
        return self

    def does(self, script, inside="repo"):
        sandbox = self._scratch / "sandbox"
        shutil.rmtree(sandbox, ignore_errors=True)
        self.client.snapshots.export(self._store.at(self.step).workspace, sandbox)
        sh(sandbox / inside, script, HOME=os.devnull, **AGENT)
        self._commit(
            self.client.snapshots.extend(self.id, Snapshot(), read_tree(sandbox, "")), self.last.state
        )
        return self

    def with_state(self, **changes):
        self._commit(self.last.workspace, self.last.state.but(**changes))
        return self

    def syncs(self):
        """What `resume --sync` and the step that reads its message do. Returns what the model is told."""
        snapshots, last = self.client.snapshots, self.last
        incoming = store_changes(self._store, snapshots, self.client.settings.home)
        workspace, state, notices = merge_incoming(snapshots, self.id, last, last.state, incoming)
        self._commit(workspace, state)
        return "\n".join(notices)

    @property
    def last(self):
        return self._store.at(self.step)

    def files(self, step=None):
        """Those in `repo`, but for its `.git`."""
        snapshot = self._store.at(self.step if step is None else step).workspace
        entries = self.client.snapshots.entries(snapshot)
        paths = (path for path in entries if entries[path].kind == "file" and "/.git/" not in path)
        return {
            path.removeprefix("repo/"): b"".join(self.client.snapshots.read(snapshot, path)).decode()
            for path in paths
        }

    def fork(self, step):
        fork = Task(self._scratch)
        self._store.uses.add(Use(kind="fork", of=fork.id))
        origin = Origin(task=self.id, step=step)
        fork._store.add_request(Request(task=fork.id, prompt="Fix the bug", forked_from=origin))
        fork.step = step
        return fork

    async def apply(self, *directory, **options):
        return await self.client.apply(self.id, *directory, **options)

    async def applied(self, *directory, **options):
        return {file.path.name: file.change for file in (await self.apply(*directory, **options)).files}

    async def diff(self, **options):
        return [change.path for change in await self.client.diff(self.id, **options)]

    def _commit(self, workspace, state):
        self.step += 1
        fields = {"kind": "tool", "agent": "coder", "summary": "", "state": state}
        self._store.add_checkpoint(Checkpoint(task=self.id, step=self.step, workspace=workspace, **fields))


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(user_cache_path()))  # The installed programs are there.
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


def files_in(root):
    """The text of each file outside `.git`."""
    paths = (path for path in root.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(root)): path.read_text() for path in paths}


def contents(root):
    """Every path, with its mode and content."""
    return {
        change.path: (change.kind, change.mode, change.target, b"".join(change.content))
        for change in read_tree(root, "")
    }
