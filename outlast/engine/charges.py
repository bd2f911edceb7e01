"""What a task has paid for model requests, until a committed checkpoint has counted it.

A checkpoint counts every charge that its parent had not counted. So a step that is dropped needs no refund:
whichever checkpoint takes its place counts the same charges.

When the next checkpoint may be far off, or made by another worker, the charges are also stored beside the
last checkpoint. Only one checkpoint can follow it, so the charges still count once.
"""

import asyncio
from datetime import datetime

from outlast.core.contracts import Usage
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.records import StoredCharges
from outlast.storage.checkpoints.task_store import TaskStore


class Charges:
    def __init__(self, task_store: TaskStore) -> None:
        self._task_store = task_store
        self._paid: dict[int, Usage] = {}
        """This worker's charges, numbered in order."""
        self._last = 0
        self._counted: dict[tuple[int, datetime], int] = {}
        """The number of the last charge that each of our checkpoints counts, by its step and time."""
        self._stored: dict[int, int] = {}
        """For each step, the number of the last charge that we have tried to store beside its checkpoint."""
        self._written: tuple[int, int] | None = None
        """The step and the charge's number of the last write that is known to have succeeded."""
        self._found: dict[int, StoredCharges] = {}
        """What earlier workers stored beside a checkpoint, by its step. We add our broken replies to it."""

    def add(self, usage: Usage) -> None:
        self._last += 1
        self._paid[self._last] = usage

    def since(self, parent: Checkpoint) -> Usage:
        """What the checkpoint after `parent` has to count."""
        counted = self._counted.get((parent.step, parent.at), 0)
        ours = (usage for number, usage in self._paid.items() if number > counted)
        return sum(ours, self._found_beside(parent).usage)

    def broken_replies_since(self, parent: Checkpoint) -> int:
        return self._found_beside(parent).broken_replies

    def note_counted(self, checkpoint: Checkpoint) -> None:
        """Note that a step has made this checkpoint, which counts all charges so far."""
        self._counted[checkpoint.step, checkpoint.at] = self._last

    def note_committed(self, checkpoint: Checkpoint) -> None:
        """Forget the charges that the checkpoint counts.

        A checkpoint that another worker made counts only the charges that we had stored.
        """
        step = checkpoint.step
        stored = max((last for beside, last in self._stored.items() if beside < step), default=0)
        counted = self._counted.get((step, checkpoint.at), stored)
        self._paid = {number: usage for number, usage in self._paid.items() if number > counted}
        self._counted = {key: last for key, last in self._counted.items() if key[0] >= step}
        self._stored = {beside: last for beside, last in self._stored.items() if beside >= step}
        self._found = {beside: found for beside, found in self._found.items() if beside >= step}

    async def load(self, step: int) -> None:
        """Read the charges that are stored beside a checkpoint, unless this worker stored them itself."""
        found = await asyncio.to_thread(self._task_store.charges, step)
        if found and step not in self._stored:
            self._found[step] = found

    async def store(self, parent: Checkpoint, *, broken_replies: int = 0) -> None:
        """Store the uncounted charges beside `parent`, unless they are already there."""
        write = parent.step, self._last
        if not broken_replies and (not self._paid or self._written == write):
            return
        found = self._found_beside(parent)
        self._found[parent.step] = found = found.but(broken_replies=found.broken_replies + broken_replies)
        # A write that fails may still have landed, and `load` must not count our own charges a second time.
        self._stored[parent.step] = self._last
        await asyncio.to_thread(
            self._task_store.put_charges, parent.step, found.but(usage=self.since(parent))
        )
        self._written = write

    def _found_beside(self, parent: Checkpoint) -> StoredCharges:
        return self._found.get(parent.step) or StoredCharges()
