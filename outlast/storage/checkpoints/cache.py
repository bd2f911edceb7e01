"""A worker's way to checkpoints: it keeps each busy task's context in memory, so a step reads nothing."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from outlast.core.conversation import Message, Reply
from outlast.core.faults import fault_point
from outlast.storage.checkpoints.records import Checkpoint
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.stores.base import Store

MAX_CACHED_TASKS = 1000


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A checkpoint, and the model's context at it."""

    checkpoint: Checkpoint
    context: tuple[Message, ...]
    task_store: TaskStore
    loaded_at: float = field(default_factory=time.monotonic)

    @property
    def reply(self) -> Reply:
        """The reply whose calls are pending."""
        return next(message for message in reversed(self.context) if isinstance(message, Reply))

    def then(self, checkpoints: Iterable[Checkpoint]) -> "LoadedCheckpoint":
        last, context = self.checkpoint, list(self.context)
        for last in checkpoints:
            if last.state.context_from == last.step:
                context.clear()
            context += last.messages
        return LoadedCheckpoint(last, tuple(context), self.task_store)


class CheckpointCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._heads: OrderedDict[str, LoadedCheckpoint] = OrderedDict()
        self._committed: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    def cached(self, task: str, step: int) -> LoadedCheckpoint | None:
        head = self._heads.get(task)
        return head if head and head.checkpoint.step == step else None

    async def load(self, task: str, step: int) -> LoadedCheckpoint:
        """Read the checkpoint from the store, and as much of its context as is not at hand."""
        return self._remember(await asyncio.to_thread(self._read, task, step, self._heads.get(task)))

    async def commit(self, parent: LoadedCheckpoint, checkpoint: Checkpoint) -> LoadedCheckpoint:
        """Write the step after `parent`. The head returned is the one that stands, which may be another's."""
        fault_point("checkpoint.before_write", checkpoint.step)
        standing = await asyncio.to_thread(parent.task_store.add_checkpoint, checkpoint)
        fault_point("checkpoint.written", checkpoint.step)
        head = self._remember(parent.then([standing]))
        if waiters := self._committed.pop(checkpoint.task, None):
            waiters.set()
        return head

    async def wait_for(self, parent: LoadedCheckpoint, step: int) -> LoadedCheckpoint:
        """The head at a later step, once this worker or another has committed it."""
        task = parent.checkpoint.task
        while not (head := self.cached(task, step)):
            committed = self._committed.setdefault(task, asyncio.Event())
            if await asyncio.to_thread(parent.task_store.checkpoint, step):
                return await self.load(task, step)
            with suppress(TimeoutError):
                await asyncio.wait_for(committed.wait(), timeout=1)
        return head

    def forget(self, task: str) -> None:
        self._heads.pop(task, None)

    def forget_idle(self, idle_s: float) -> None:
        for task, head in list(self._heads.items()):
            if time.monotonic() - head.loaded_at > idle_s:
                self.forget(task)

    def _read(self, task: str, step: int, known: LoadedCheckpoint | None) -> LoadedCheckpoint:
        task_store = TaskStore(self._store, task)
        checkpoint = task_store.at(step)
        first = checkpoint.state.context_from
        if known and first <= known.checkpoint.step <= step:
            # The id may have been collected and used again since, so what is known must still be stored.
            stored = checkpoint if known.checkpoint.step == step else task_store.at(known.checkpoint.step)
            if stored.at == known.checkpoint.at:
                return known.then(task_store.between(known.checkpoint.step + 1, step))
        return LoadedCheckpoint(checkpoint, (), task_store).then(
            [*task_store.between(first, step - 1), checkpoint]
        )

    def _remember(self, head: LoadedCheckpoint) -> LoadedCheckpoint:
        self._heads[head.task_store.task] = head
        self._heads.move_to_end(head.task_store.task)
        if len(self._heads) > MAX_CACHED_TASKS:
            self._heads.popitem(last=False)
        return head
