"""Who started, steered or decided for a task. Blocking.

Each action is an object of its own beside the checkpoints, so that an older release can still read the task.
It is stored before the request is sent: a crash may leave an action with no effect, but never the reverse.
"""

import getpass
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Literal

from pydantic import Field

from outlast.core.contracts import Decided, Name, Question, Say
from outlast.core.text import digest, preview
from outlast.storage.checkpoints.codec import encode
from outlast.storage.checkpoints.records import Record, now
from outlast.storage.checkpoints.task_store import TaskStore

ActionKind = Literal[
    "start", "fork", "resume", "message", "interrupt", "answer", "pause", "cancel", "approve", "reject"
]

FIRST = "first"
"""The id of the action that made the task: its start, or its fork."""
_FOLDER = "actions/"
_READERS = 16


class Actor(Record):
    name: Name
    verified: bool = False
    """Whether the desk took the name from the request's token. Otherwise the sender only claimed it."""

    @classmethod
    def claimed(cls, name: str) -> "Actor":
        return cls(name=preview(name, 200) or "unknown")

    @classmethod
    def user(cls) -> "Actor":
        """The user that this program runs as."""
        try:
            return cls(name=getpass.getuser())
        except (KeyError, OSError):  # A container's user may have no name.
            return cls(name=f"uid {os.getuid()}")


class Action(Record):
    kind: ActionKind
    by: str
    verified: bool = False
    approval: str | None = None
    """For a decision, the approval's id. A decision that came too late is recorded too."""
    after: int | None = None
    """The task's last step at that time, if it had one."""
    at: datetime = Field(default_factory=now)


def kind_of(say: Say, question: Question | None) -> ActionKind:
    """`question` is the open one, if the message may answer it."""
    return "interrupt" if say.interrupt else "answer" if question else "message"


class ActionLog:
    def __init__(self, task_store: TaskStore) -> None:
        self._task_store = task_store

    def add(self, kind: ActionKind, by: Actor, id: str | None = None, *, approval: str | None = None) -> None:
        """Of several actions with one `id`, the first stands. So a request that is sent again counts once."""
        after = None if id == FIRST else self._task_store.highest("steps")
        action = Action(kind=kind, by=by.name, verified=by.verified, approval=approval, after=after)
        self._task_store.store.create(
            self._task_store.prefix + _key(id or secrets.token_hex(8)), encode(action)
        )

    def add_decision(self, decided: Decided) -> None:
        """Records the decision that won, if a service sent it straight to Temporal and so left no action."""
        kind: ActionKind = "approve" if decided.approved else "reject"
        sent = (each for each in self.all() if (each.kind, each.approval) == (kind, decided.approval))
        if not (decided.expired or any(decided.by in (None, each.by) for each in sent)):
            self.add(
                kind, Actor.claimed(decided.by or ""), f"won/{decided.approval}", approval=decided.approval
            )

    def first(self) -> Action | None:
        """The task's start or fork. None for a task that began before actions were recorded."""
        return self._task_store.get(Action, _key(FIRST))

    def all(self) -> list[Action]:
        """All of the task's actions, oldest first."""
        task_store, prefix = self._task_store, self._task_store.prefix
        names = [found.key.removeprefix(prefix) for found in task_store.store.list(prefix + _FOLDER)]
        with ThreadPoolExecutor(_READERS) as readers:
            found = readers.map(lambda name: task_store.get(Action, name), names)
            return sorted(filter(None, found), key=lambda action: action.at)


def _key(id: str) -> str:
    return _FOLDER + digest(id, 32)
