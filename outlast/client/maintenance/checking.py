"""Verifying a store. It needs no Temporal, writes nothing, and may run beside tasks and `gc`."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import filterfalse

from pydantic import BaseModel, ValidationError

from outlast.client.maintenance.folders import ATTACHMENTS, THREADS, task_prefixes
from outlast.client.reader import TaskReader
from outlast.core.error_kinds import CORRUPT_OBJECT
from outlast.core.errors import OutlastError
from outlast.storage.checkpoints.actions import Action
from outlast.storage.checkpoints.checkpoint import CallResult, Checkpoint
from outlast.storage.checkpoints.codec import decode
from outlast.storage.checkpoints.records import (
    CallStarted,
    End,
    Live,
    MessageId,
    Origin,
    Record,
    Request,
    StoredCharges,
    StoredDecision,
    StoredMessage,
    Upgrade,
)
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Use, Uses
from outlast.storage.snapshots import Snapshot, embedded, layers
from outlast.storage.snapshots.objects import SHARED, unpack
from outlast.storage.stores import ROOT_KEY, identify
from outlast.storage.stores.base import Store
from outlast.storage.stores.keys import task_prefix

_RECORDS: dict[str, type[Record]] = {
    "request": Request,
    "steps": Checkpoint,
    "ends": End,
    "live": Live,
    "said": StoredMessage,
    "texts": StoredMessage,
    "uses": Use,
    "events": StoredMessage,
    "ids": MessageId,
    "signals": MessageId,
    "decisions": StoredDecision,
    "upgrades": Upgrade,
    "charges": StoredCharges,
    "actions": Action,
}
_CALL_RECORDS: dict[str, type[Record]] = {"mark": CallStarted, "returned": CallResult}


class CheckReport(BaseModel):
    tasks: int
    objects: int
    problems: list[str]
    """One line for each object that is damaged or missing."""


async def check(client: TaskReader) -> CheckReport:
    """Read every object once, and verify its hash and all that it refers to."""
    return await asyncio.to_thread(_Check(client.store).run)


@dataclass
class _Read:
    """What is kept of an object once it has been read."""

    key: str
    found: bool = True
    problem: str | None = None
    needs: set[str] = field(default_factory=set)
    layers: dict[str, set[str]] = field(default_factory=dict)
    """The object's layers, each with the keys that it needs.

    These count only if a record leads to the layer.
    """
    request: Request | None = None
    step: int | None = None


class _Check:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pool = ThreadPoolExecutor(THREADS)
        self._found: set[str] = set()
        self._needed_by: defaultdict[str, set[str]] = defaultdict(set)
        self._unfollowed: set[str] = set()
        """The keys that have gained a user since their own needs were last looked at."""
        self._layers: dict[str, set[str]] = {}
        self._problems: dict[str, str] = {}
        self._origins: dict[str, Origin | None] = {}
        """What each task was forked from, for the tasks whose request could be read."""

    def run(self) -> CheckReport:
        store = self._store
        if store.exists(ROOT_KEY):
            try:
                identify(store)
            except OutlastError as error:
                if error.kind != CORRUPT_OBJECT:
                    raise
                self._problems[ROOT_KEY] = error.message
        # Folders have threads of their own, because each one waits for its reads in the other pool.
        with self._pool, ThreadPoolExecutor(THREADS) as folders:
            prefixes = task_prefixes(store)
            tasks = sum(map(self._task, prefixes, folders.map(self._read_folder, prefixes)))
            for read in self._pool.map(self._read, (found.key for found in store.list(SHARED))):
                self._note(read, set())
            self._follow_references()
        problems = [problem for _, problem in sorted(self._problems.items())]
        return CheckReport(tasks=tasks, objects=len(self._found), problems=problems)

    def _read_folder(self, prefix: str) -> list[_Read]:
        if self._is_collected(prefix):
            return []
        # Mounted attachments are the user's own files, and carry no hash of ours.
        keys = [found.key for found in self._store.list(prefix)]
        return [
            *self._pool.map(self._read, (key for key in keys if not key.startswith(prefix + ATTACHMENTS)))
        ]

    def _task(self, prefix: str, reads: list[_Read]) -> bool:
        """Whether the folder holds a task, and not only an upload or what `gc` has yet to delete."""
        for read in reads:
            self._note(read, {prefix})
        request = next((read.request for read in reads if read.request), None)
        steps = [read.step for read in reads if read.step is not None]
        if steps:
            self._need([prefix + "request"], {prefix})
        if request:
            task_store, origin = TaskStore(self._store, request.task), request.forked_from
            own_steps = range(origin.step + 1 if origin else 0, max(steps, default=-1) + 1)
            self._need(map(task_store.step_key, own_steps), {prefix})
            if built_on := origin.task if origin else request.parent:
                self._need([task_prefix(built_on) + "request"], {prefix})
            self._origins[request.task] = origin
        return bool(request or steps)

    def _follow_references(self) -> None:
        """Read each needed object that no listing showed. It is either newer than the listing, or missing."""
        for fork, origin in self._origins.items():
            if origin and origin.task in self._origins:
                earlier = self._origins[origin.task]
                # A step that the origin inherited is checked with the origin.
                if not earlier or origin.step > earlier.step:
                    key = TaskStore(self._store, origin.task).step_key(origin.step)
                    self._need([key], {task_prefix(fork)})

        missing: set[str] = set()
        while self._unfollowed:
            keys, self._unfollowed = self._unfollowed, set()
            for read in self._pool.map(
                self._read, set(map(embedded.object_key, keys)) - self._found - missing
            ):
                self._note(read, self._needed_by.get(read.key, set()))
                if not read.found:
                    missing.add(read.key)
            for key in keys:
                self._need(self._layers.get(key, ()), self._needed_by[key])

        for key, users in self._needed_by.items():
            container = embedded.object_key(key)
            lacks_layer = container != key and key not in self._layers and container not in self._problems
            if container in missing or lacks_layer:
                self._report_missing(container if container in missing else key, users)

    def _need(self, keys: Iterable[str], users: set[str]) -> None:
        for key in keys:
            if not users <= self._needed_by[key]:
                self._needed_by[key] |= users
                self._unfollowed.add(key)

    def _report_missing(self, key: str, users: set[str]) -> None:
        """Report a missing object, unless `gc` has meanwhile removed every task that needed it."""
        if user := next(filterfalse(self._is_collected, sorted(users)), None):
            self._problems[key] = f"The object {key} is missing; {user} needs it"

    def _note(self, read: _Read, users: set[str]) -> None:
        if read.found:
            self._found.add(read.key)
        if read.problem:
            self._problems[read.key] = read.problem
        self._layers |= read.layers
        self._need(read.needs, users)

    def _read(self, key: str) -> _Read:
        data = self._store.get(key)
        if data is None:
            return _Read(key, found=False)
        try:
            return self._verified(key, data)
        except OutlastError as error:
            return _Read(key, problem=error.message)
        except ValidationError:
            return _Read(key, problem=f"The object {key} is not the kind of record that its key names")

    def _is_collected(self, prefix: str) -> bool:
        return Uses(self._store, prefix).tombstone() is not None

    def _verified(self, key: str, data: bytes) -> _Read:
        read = _Read(key)
        part, _, name = key.split("/", 2)[-1].partition("/")
        kind = _CALL_RECORDS.get(name.rpartition(".")[2]) if part == "calls" else _RECORDS.get(part)
        if part == "layers":
            read.layers = {key: self._needs_of_layer(key, data)}
        elif kind:
            record = decode(kind, key, data)
            for layer in (
                snapshot.layer for snapshot in _snapshots_of(record) if snapshot and snapshot.layer
            ):
                if embedded.is_unplaced(layer):
                    read.needs |= self._needs_of_layer(layer, embedded.decode_text(embedded.text_of(layer)))
                else:
                    read.needs.add(layer)
            if isinstance(record, Request):
                read.request = record
            elif isinstance(record, Checkpoint):
                read.step = record.step
                for name, text in (record.layers or {}).items():
                    layer = f"{key}/{name}"
                    read.layers[layer] = self._needs_of_layer(layer, embedded.decode_text(text))
                if TaskStore(self._store, record.task).step_key(record.step) != key:
                    read.step, read.problem = None, f"The object {key} holds another step's checkpoint"
            elif isinstance(record, End) and name.isdecimal():
                read.step = int(name)
        elif part == "claims" or key.startswith(SHARED):
            unpack(self._store, key, data)
        return read

    def _needs_of_layer(self, key: str, stored: bytes) -> set[str]:
        layer, _ = layers.decode(key, unpack(self._store, key, stored))
        pieces = (piece for entry in layer.index.values() if entry for piece in entry.pieces)
        return {*layer.below, *(piece.key for piece in pieces)} - {key}


def _snapshots_of(record: Record) -> list[Snapshot | None]:
    if isinstance(record, Request):
        return [record.manifest.snapshot]
    if isinstance(record, StoredMessage):
        return [snapshot for each in record.merge or () for snapshot in (each.base, each.files)]
    if isinstance(record, Checkpoint):
        return [*record.snapshots]
    if isinstance(record, CallResult):
        return [record.workspace, record.home, *(record.sandbox.snapshots if record.sandbox else ())]
    return []
