"""What this machine remembers: where each task's attachments came from, and where it left each branch.

This is kept in `OUTLAST_HOME`. If it were in the store, whoever starts a task could choose the paths that
`apply` writes to.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from outlast.client.apply.branch import BranchTip
from outlast.client.apply.targets import ApplyTarget
from outlast.core.text import digest
from outlast.manifests import Dir, Local, Manifest
from outlast.storage.checkpoints.records import Request
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.stores.base import Store


class ApplyHistory:
    def __init__(self, home: Path) -> None:
        self._directory = home / "applied"

    def remember_sources(self, task_store: TaskStore, manifest: Manifest) -> None:
        sources = {
            at: os.path.realpath(entry.path)
            for at, entry in manifest.entries.items()
            if isinstance(entry, Local) and entry.trusted and not entry.mount
        }
        others = [
            at for at, entry in manifest.entries.items() if not (at in sources or isinstance(entry, Dir))
        ]
        if sources and (request := task_store.request()):
            # The task has started, so a failure is ignored. `apply` then has to be given a directory.
            with suppress(OSError):
                if others:
                    self._write(("others", _identity(request)), {"paths": others})
                self._write(("sources", _identity(request)), sources)

    def sources(self, task_store: TaskStore) -> dict[str, Path]:
        """The local paths that the task's files came from, by their path in the workspace."""
        request = task_store.request()
        if request is None:
            return {}
        found: dict[str, Path] = {}
        for origin in filter(None, [request.forked_from, *request.workspaces[:1]]):
            found |= self.sources(TaskStore(task_store.store, origin.task))
        return found | self.own_sources(request)

    def move_source(self, request: Request, target: ApplyTarget) -> None:
        key = ("sources", _identity(request))
        self._write(key, self._read(key) | {target.at: str(target.local)})

    def own_sources(self, request: Request) -> dict[str, Path]:
        """The local paths that were attached to this task itself, and not to one that it came from."""
        return {at: Path(path) for at, path in self._read(("sources", _identity(request))).items()}

    def other_entries(self, request: Request) -> list[str]:
        """The paths of the manifest's entries that are not attachments.

        They may lie inside an attached directory.
        """
        return list(self._read(("others", _identity(request))).get("paths", ()))

    def folder(self, task_store: TaskStore) -> Path:
        """Where the task's ledger is."""
        request = task_store.request()
        assert request, "A task with a checkpoint has a request"
        return self._file(("ledgers", request.task)) / digest(_identity(request), 16)

    def forget(self, store: Store, tasks: Iterable[str]) -> None:
        """Removes the ledgers of tasks that have left the store, since they hold copies of its files."""
        for task in tasks:
            for mark in self._file(("ledgers", task)).glob(f"*/{store_mark(store)}"):
                shutil.rmtree(mark.parent, ignore_errors=True)

    def applied_steps(
        self, task_store: TaskStore, target: ApplyTarget
    ) -> Iterator[tuple[TaskStore, int, int]]:
        """What release 0.2.0 applied of a task and its forks: each task, its first step and its last."""
        had = self._read(("steps", target.at, str(target.local)))
        family = [task_store]
        for member in family:
            request = member.request()
            if request and _identity(request) in had:
                first = request.forked_from.step if request.forked_from else 0
                if (last := had[_identity(request)]) > first:
                    yield member, first, last
                forks = (use.of for use in member.uses.all().values() if use.kind == "fork")
                family += (TaskStore(member.store, fork) for fork in dict.fromkeys(forks))

    def branch(self, request: Request, directory: Path, name: str) -> BranchTip | None:
        found = self._read(("branch", _identity(request), str(directory), name))
        return BranchTip(**found) if found else None

    def remember_branch(self, request: Request, directory: Path, name: str, tip: BranchTip | None) -> None:
        self._write(("branch", _identity(request), str(directory), name), tip._asdict() if tip else {})

    def _read(self, key: tuple[str, ...]) -> dict[str, Any]:
        file = self._file(key)
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def _write(self, key: tuple[str, ...], value: dict[str, Any]) -> None:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=self._directory, delete=False) as draft:
            json.dump(value, draft)
        os.replace(draft.name, self._file(key))

    def _file(self, key: tuple[str, ...]) -> Path:
        return self._directory / digest(json.dumps(key), 32)


def store_mark(store: Store) -> str:
    """The name of an empty file in a ledger's folder. Another store may have a task with the same id."""
    return f"store-{digest(store.url, 16)}"


def _identity(request: Request) -> str:
    """Names one task for good. Its id alone may be used again, after `gc` or in another store."""
    return f"{request.task} {request.at.isoformat()}"
