"""A checkpoint together with the model's context at it, which is spread over the steps before."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from outlast.core.conversation import Message, Reply
from outlast.storage.checkpoints.checkpoint import Checkpoint, Relayed
from outlast.storage.checkpoints.records import Request
from outlast.storage.checkpoints.task_store import TaskStore


@dataclass(frozen=True)
class LoadedCheckpoint:
    checkpoint: Checkpoint
    request: Request
    task_store: TaskStore
    context: tuple[Message, ...] = ()
    context_bytes: int = 0
    relayed: Relayed = field(default_factory=Relayed)

    @property
    def reply(self) -> Reply:
        """The reply whose calls are pending."""
        return next(message for message in reversed(self.context) if isinstance(message, Reply))

    def then(self, checkpoints: Iterable[Checkpoint]) -> "LoadedCheckpoint":
        """The last of `checkpoints`, loaded. They must be the steps that follow this one, in order."""
        last, context, size = self.checkpoint, list(self.context), self.context_bytes
        relayed = self.relayed
        for last in checkpoints:
            relayed = relayed.then(last.relayed) if last.relayed else relayed
            if last.state.context_from == last.step:
                context, size = [], 0
            context += last.messages
            size += sum(len(message.model_dump_json()) for message in last.messages)
        return replace(self, checkpoint=last, context=tuple(context), context_bytes=size, relayed=relayed)


def load(task_store: TaskStore, step: int, known: LoadedCheckpoint | None = None) -> LoadedCheckpoint:
    """Load a step. If `known` is an earlier step of the same context, only later steps are read. Blocking."""
    checkpoint = task_store.at(step)
    first = checkpoint.state.context_from
    if known and first <= known.checkpoint.step <= step:
        return known.then(task_store.between(known.checkpoint.step + 1, step))
    return without_context(task_store, checkpoint).then([*task_store.between(first, step - 1), checkpoint])


def without_context(task_store: TaskStore, checkpoint: Checkpoint) -> LoadedCheckpoint:
    """Enough to make the checkpoint's sandbox, with no earlier step read. Blocking."""
    request = task_store.request()
    assert request, "A task's request is stored before its first checkpoint"
    return LoadedCheckpoint(checkpoint, request, task_store)
