"""How a task's users and the collector agree on whether it may be deleted. Blocking.

Whoever starts, resumes, forks or copies a task first takes the next number in its list of uses. The collector
reads the list, judges the task, and takes the next number with a seal. The first write for a number wins, so
either the use is seen and the task is spared, or the user is refused before it has relied on anything.
"""

from datetime import datetime
from typing import Literal

from pydantic import Field

from outlast.core import error_kinds
from outlast.core.errors import OutlastError
from outlast.storage.checkpoints.codec import decode, encode
from outlast.storage.checkpoints.records import Record, now
from outlast.storage.stores.base import Store
from outlast.storage.stores.keys import TASKS, countdown_name, number_in

USES = "uses/"
COLLECTED = "collected/"


class Use(Record):
    kind: Literal["start", "run", "fork", "copy", "seal"]
    """What is about to happen.

    - "start": a client starts a workflow.
    - "run": a worker begins one.
    - "fork": a fork, a sub-agent or an attempt is made.
    - "copy": another task takes this one's files.
    - "seal": the task is deleted.
    """
    of: str = ""
    """The id of the run, of the other task, or of the sealed task."""
    at: datetime = Field(default_factory=now)


class Uses:
    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._folder = store, prefix + USES
        self._tombstone = COLLECTED + prefix.removeprefix(TASKS).removesuffix("/")

    def add(self, use: Use) -> None:
        """Once this returns, a collector that has not seen the use cannot delete the task."""
        while True:
            newest = next(self._store.list(self._folder, limit=1), None)
            if newest and (last := self._get(newest.key)) and last.kind == "seal":
                raise _collected(last)
            if self._store.create(self._key(number_in(newest.key) + 1 if newest else 0), encode(use)):
                break
        self.refuse_if_collected()  # The number may have been free because the list has been deleted.

    def all(self) -> dict[int, Use]:
        """The task's uses by their number, oldest first."""
        keys = [found.key for found in self._store.list(self._folder)]
        return {number_in(key): use for key in reversed(keys) if (use := self._get(key))}

    def seal(self, task: str, seen: dict[int, Use]) -> Use | None:
        """Refuse every later use, unless there has been one since `all` returned `seen`. Returns the seal."""
        last = max(seen, default=-1)
        key = self._key(last if seen and seen[last].kind == "seal" else last + 1)
        self._store.create(key, encode(Use(kind="seal", of=task)))
        standing = self._get(key)
        return standing if standing and standing.kind == "seal" else self.tombstone()

    def add_tombstone(self, seal: Use) -> None:
        """Record that nothing needs the task's folder any more."""
        self._store.create(self._tombstone, encode(seal))

    def tombstone(self) -> Use | None:
        """The copy of the seal that outlasts the task's folder. It is stored before anything is deleted."""
        return self._get(self._tombstone)

    def refuse_if_collected(self) -> None:
        if seal := self.tombstone():
            raise _collected(seal)

    def _key(self, number: int) -> str:
        return f"{self._folder}{countdown_name(number)}"

    def _get(self, key: str) -> Use | None:
        data = self._store.get(key)
        return None if data is None else decode(Use, key, data)


def _collected(seal: Use) -> OutlastError:
    what = f"task {seal.of}" if seal.of else "an unfinished upload with this id"
    return OutlastError(
        error_kinds.COLLECTED,
        f"`outlast delete` or `outlast gc` removed {what} on {seal.at:%Y-%m-%d}; "
        "start a new task with another id",
    )
