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
from outlast.storage.checkpoints.task_store import Archive
from outlast.storage.stores.base import Store

MAX_CACHED_TASKS = 1000


@dataclass(frozen=True)
class Head:
    """A checkpoint, and the model's context at it."""

    checkpoint: Checkpoint
    context: tuple[Message, ...]
    archive: Archive
    loaded_at: float = field(default_factory=time.monotonic)

    @property
    def reply(self) -> Reply:
        """The reply whose calls are pending."""
        return next(message for message in reversed(self.context) if isinstance(message, Reply))

    def then(self, checkpoints: Iterable[Checkpoint]) -> "Head":
        last, context = self.checkpoint, list(self.context)
        for last in checkpoints:
            if last.state.context_from == last.step:
                context.clear()
            context += last.messages
        return Head(last, tuple(context), self.archive)


class Journal:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._heads: OrderedDict[str, Head] = OrderedDict()
        self._committed: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    def cached(self, task: str, step: int) -> Head | None:
        head = self._heads.get(task)
        return head if head and head.checkpoint.step == step else None

    async def load(self, task: str, step: int) -> Head:
        """Read the checkpoint from the store, and as much of its context as is not at hand."""
        return self._remember(await asyncio.to_thread(self._read, task, step, self._heads.get(task)))

    async def commit(self, parent: Head, checkpoint: Checkpoint) -> Head:
        """Write the step after `parent`. The head returned is the one that stands, which may be another's."""
        fault_point("checkpoint.before_write", checkpoint.step)
        standing = await asyncio.to_thread(parent.archive.add_checkpoint, checkpoint)
        fault_point("checkpoint.written", checkpoint.step)
        head = self._remember(parent.then([standing]))
        if waiters := self._committed.pop(checkpoint.task, None):
            waiters.set()
        return head

    async def wait_for(self, parent: Head, step: int) -> Head:
        """The head at a later step, once this worker or another has committed it."""
        task = parent.checkpoint.task
        while not (head := self.cached(task, step)):
            committed = self._committed.setdefault(task, asyncio.Event())
            if await asyncio.to_thread(parent.archive.checkpoint, step):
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

    def _read(self, task: str, step: int, known: Head | None) -> Head:
        archive = Archive(self._store, task)
        checkpoint = archive.at(step)
        first = checkpoint.state.context_from
        if known and first <= known.checkpoint.step <= step:
            # The id may have been collected and used again since, so what is known must still be stored.
            stored = checkpoint if known.checkpoint.step == step else archive.at(known.checkpoint.step)
            if stored.at == known.checkpoint.at:
                return known.then(archive.between(known.checkpoint.step + 1, step))
        return Head(checkpoint, (), archive).then([*archive.between(first, step - 1), checkpoint])

    def _remember(self, head: Head) -> Head:
        self._heads[head.archive.task] = head
        self._heads.move_to_end(head.archive.task)
        if len(self._heads) > MAX_CACHED_TASKS:
            self._heads.popitem(last=False)
        return head
