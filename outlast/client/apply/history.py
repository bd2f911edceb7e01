"""What this machine remembers: where each task's attachments came from, and what was applied where.

It is kept in the home and not in the store, where whoever starts a task could choose the paths that `apply`
then writes to.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from outlast.client.apply.branch import BranchTip
from outlast.client.apply.targets import ApplyTarget
from outlast.manifests import Local, Manifest
from outlast.storage.checkpoints.records import Request
from outlast.storage.checkpoints.task_store import TaskStore


class ApplyHistory:
    def __init__(self, home: Path) -> None:
        self._directory = home / "applied"

    def remember_sources(self, task_store: TaskStore, manifest: Manifest) -> None:
        sources = {
            at: os.path.realpath(entry.path)
            for at, entry in manifest.entries.items()
            if isinstance(entry, Local) and entry.trusted and not entry.mount
        }
        if sources and (request := task_store.request()):
            with suppress(
                OSError
            ):  # The task has started. With no home to write to, `apply` needs a directory.
                self._write(("sources", _identity(request)), sources)

    def sources(self, task_store: TaskStore) -> dict[str, Path]:
        """The local paths that the task's files came from, by their path in the workspace."""
        request = task_store.request()
        if request is None:
            return {}
        found: dict[str, Path] = {}
        for origin in filter(None, [request.forked_from, *request.workspaces[:1]]):
            found |= self.sources(TaskStore(task_store.store, origin.task))
        return found | {at: Path(path) for at, path in self._read(("sources", _identity(request))).items()}

    def applied_step(self, task_store: TaskStore, step: int, target: ApplyTarget) -> int:
        """The last step up to `step` that the target has had, from this task or from a relative of a fork."""
        had = self._read(("steps", target.at, str(target.local)))
        return max((min(last, had.get(task, 0)) for task, last in _fork_chain(task_store, step)), default=0)

    def remember_applied(self, task_store: TaskStore, step: int, target: ApplyTarget) -> None:
        had = self._read(key := ("steps", target.at, str(target.local)))
        self._write(
            key, had | {task: max(last, had.get(task, 0)) for task, last in _fork_chain(task_store, step)}
        )

    def branch(self, request: Request, directory: Path, name: str) -> BranchTip | None:
        found = self._read(("branch", _identity(request), str(directory), name))
        return BranchTip(**found) if found else None

    def remember_branch(self, request: Request, directory: Path, name: str, tip: BranchTip) -> None:
        self._write(("branch", _identity(request), str(directory), name), tip._asdict())

    def _read(self, key: tuple[str, ...]) -> dict[str, Any]:
        file = self._file(key)
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def _write(self, key: tuple[str, ...], value: dict[str, Any]) -> None:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=self._directory, delete=False) as draft:
            json.dump(value, draft)
        os.replace(draft.name, self._file(key))

    def _file(self, key: tuple[str, ...]) -> Path:
        return self._directory / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def _identity(request: Request) -> str:
    """An id alone may be used again, after `gc` or in another store."""
    return f"{request.task} {request.at.isoformat()}"


def _fork_chain(task_store: TaskStore, step: int) -> Iterator[tuple[str, int]]:
    """The task and those that it was forked from, each with the last of its steps that leads to `step`."""
    if request := task_store.request():
        yield _identity(request), step
        if origin := request.forked_from:
            yield from _fork_chain(TaskStore(task_store.store, origin.task), min(step, origin.step))
