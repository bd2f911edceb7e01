"""One task's records in the store. Blocking."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from outlast.core.contracts import Decided
from outlast.core.errors import OutlastError
from outlast.core.text import digest
from outlast.storage.checkpoints.checkpoint import CallResult, Checkpoint, PendingFrom
from outlast.storage.checkpoints.codec import R, decode, encode
from outlast.storage.checkpoints.records import (
    CallStarted,
    End,
    Live,
    Record,
    Request,
    StoredCharges,
    StoredDecision,
    StoredMessage,
    Upgrade,
)
from outlast.storage.checkpoints.state import Pending
from outlast.storage.checkpoints.uses import Uses
from outlast.storage.stores.base import Store
from outlast.storage.stores.keys import countdown_name, number_in, task_prefix

_READERS = 16
_LONG_PENDING = 8


class TaskStore:
    def __init__(self, store: Store, task: str) -> None:
        self.store = store
        self.task = task
        self.prefix = task_prefix(task)
        self.uses = Uses(store, self.prefix)
        self._long_pending: tuple[int, tuple[Pending, ...]] = (-1, ())
        """The last step that was seen to store a long list of pending calls in full, and that list."""

    def request(self) -> Request | None:
        return self.get(Request, "request")

    def add_request(self, request: Request) -> Request:
        return self.add("request", request)

    def step_key(self, step: int) -> str:
        return self.prefix + numbered("steps", step)

    def checkpoint(self, step: int) -> Checkpoint | None:
        """One of the task's own checkpoints, if it has been written."""
        stored = self.get(Checkpoint, numbered("steps", step))
        return stored and self._expanded(stored)

    def at(self, step: int) -> Checkpoint:
        """A checkpoint that must exist, which may be one of the task that this one was forked from."""
        if checkpoint := self.checkpoint(step):
            return checkpoint
        if self._parent and step <= self._parent[1]:
            return self._parent[0].at(step)
        self.uses.refuse_if_collected()
        raise OutlastError(
            "missing_checkpoint",
            f"{self.store.url} has no step {step} of task {self.task}; "
            "all workers and clients need the same OUTLAST_STORE",
        )

    def between(self, first: int, last: int) -> Iterator[Checkpoint]:
        """The checkpoints from `first` to `last`, both included."""
        if first >= last:
            yield from map(self.at, range(first, last + 1))
            return
        if self._parent and first <= (forked_at := self._parent[1]):
            yield from self._parent[0].between(first, min(last, forked_at))
            first = forked_at + 1
        with ThreadPoolExecutor(_READERS) as readers:
            for start in range(first, last + 1, 8 * _READERS):
                yield from readers.map(self.at, range(start, min(start + 8 * _READERS, last + 1)))

    def latest(self) -> Checkpoint | None:
        """The task's own newest checkpoint."""
        step = self.highest("steps")
        if step is None:
            self.uses.refuse_if_collected()
            return None
        return self.at(step)

    def add_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the step's stored checkpoint, which is whichever was written first."""
        ours = self._shortened(checkpoint)
        if any(snapshot.split_chunks for snapshot in checkpoint.snapshots):
            ours = ours.but(split_chunks=True)
        stored = self.add(numbered("steps", checkpoint.step), ours)
        expanded = self._expanded(stored)
        return checkpoint if stored is ours else expanded

    def call_started(self, call: str) -> CallStarted | None:
        return self.get(CallStarted, f"calls/{call}.mark")

    def has_mark(self, call: str | None = None) -> bool:
        """Whether that call, or by default any call, may have written outside the workspace."""
        if call:
            return self.call_started(call) is not None
        return any(self.store.list(f"{self.prefix}calls/", limit=1))

    def add_call_started(self, call: str, call_started: CallStarted) -> CallStarted:
        return self.add(f"calls/{call}.mark", call_started)

    def call_result(self, call: str) -> CallResult | None:
        return self.get(CallResult, f"calls/{call}.returned")

    def add_call_result(self, call: str, call_result: CallResult) -> CallResult:
        return self.add(f"calls/{call}.returned", call_result)

    def decision(self, approval: str) -> Decided | None:
        stored = self.get(StoredDecision, f"decisions/{digest(approval)}")
        return stored.decision if stored else None

    def add_decision(self, decision: Decided) -> None:
        self.add(f"decisions/{digest(decision.approval)}", StoredDecision(decision=decision))

    def upgrade(self, run: str) -> Upgrade | None:
        return self.get(Upgrade, f"upgrades/{run}")

    def add_upgrade(self, run: str, upgrade: Upgrade) -> None:
        self.add(f"upgrades/{run}", upgrade)

    def text(self, name: str) -> StoredMessage | None:
        return self.get(StoredMessage, f"texts/{name}")

    def add_text(self, message: StoredMessage) -> str:
        """Store a message that is too large for a signal, and return its hash."""
        name = digest(message.model_dump_json()) if message.merge else content_digest(message)
        self.add(f"texts/{name}", message)
        return name

    def end(self, step: int | None) -> End | None:
        """How the task ended at `step`. None stands for before its first checkpoint."""
        return self.get(End, f"ends/{'start' if step is None else step}")

    def put_end(self, step: int | None, end: End) -> None:
        self.store.put(f"{self.prefix}ends/{'start' if step is None else step}", encode(end))

    def charges(self, after: int) -> StoredCharges | None:
        return self.get(StoredCharges, f"charges/{after}")

    def put_charges(self, after: int, charges: StoredCharges) -> None:
        self.store.put(f"{self.prefix}charges/{after}", encode(charges))

    def live(self) -> Live | None:
        return self.get(Live, "live")

    def put_live(self, live: Live) -> None:
        self.store.put(f"{self.prefix}live", encode(live))

    @cached_property
    def _parent(self) -> "tuple[TaskStore, int] | None":
        request = self.request()
        origin = request.forked_from if request else None
        return (TaskStore(self.store, origin.task), origin.step) if origin else None

    def _shortened(self, checkpoint: Checkpoint) -> Checkpoint:
        """Replace a long list of pending calls by a reference to an earlier step that has it.

        Otherwise each of a reply's N steps would store up to N calls.
        """
        (step, earlier), pending = self._long_pending, checkpoint.state.pending
        if len(pending) < _LONG_PENDING or step >= checkpoint.step or earlier[-len(pending) :] != pending:
            return checkpoint
        source = PendingFrom(step=step, count=len(pending))
        return checkpoint.but(state=checkpoint.state.but(pending=()), pending_from=source)

    def _expanded(self, stored: Checkpoint) -> Checkpoint:
        stored = stored.but(split_chunks=None) if stored.split_chunks else stored
        if source := stored.pending_from:
            step, earlier = self._long_pending
            earlier = earlier if step == source.step else self.at(source.step).state.pending
            return stored.but(state=stored.state.but(pending=earlier[-source.count :]), pending_from=None)
        if len(stored.state.pending) >= _LONG_PENDING:
            self._long_pending = stored.step, stored.state.pending
        return stored

    def get(self, kind: type[R], name: str) -> R | None:
        data = self.store.get(self.prefix + name)
        return None if data is None else decode(kind, self.prefix + name, data)

    def add(self, name: str, record: R) -> R:
        """Store the record unless its name is taken.

        Returns the stored record, which may be an earlier one.
        """
        if self.store.create(self.prefix + name, encode(record)):
            return record
        stored: Record | None = self.get(type(record), name)
        if not isinstance(stored, type(record)):
            raise OutlastError(
                "missing_checkpoint", f"{self.prefix}{name} was removed while task {self.task} ran"
            )
        return stored

    def highest(self, folder: str) -> int | None:
        newest = next(self.store.list(f"{self.prefix}{folder}/", limit=1), None)
        return number_in(newest.key) if newest else None


def numbered(folder: str, number: int) -> str:
    return f"{folder}/{countdown_name(number)}"


def content_digest(message: StoredMessage) -> str:
    return digest("\0".join([message.text, *(file.model_dump_json() for file in message.media)]))
