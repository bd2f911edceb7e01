"""The task behind a chat: sending it the person's turns, going back in it, and finding it again."""

import os
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from pydantic import BaseModel, ValidationError

from outlast.cli.options import who
from outlast.core.contracts import Limits
from outlast.core.error_kinds import TASK_ENDED
from outlast.core.errors import OutlastError
from outlast.core.text import digest

if TYPE_CHECKING:
    from outlast.client import Client


class Bookmark(BaseModel):
    """Where a directory's chat stands. It is kept in the home, for `--continue`."""

    task: str | None = None
    rewound_to: int | None = None
    """After a rewind, the step of the turn that the next message replaces."""
    draft: str = ""

    @classmethod
    def load(cls, home: Path, directory: Path) -> Self:
        try:
            return cls.model_validate_json(_file(home, directory).read_bytes())
        except (FileNotFoundError, ValidationError):
            return cls()

    def save(self, home: Path, directory: Path) -> None:
        file = _file(home, directory)
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (new := file.with_suffix(f".{os.getpid()}")).write_text(self.model_dump_json())
        new.replace(file)

    @property
    def step(self) -> int | None:
        """The step whose files the chat has now. None stands for the task's last."""
        return None if self.rewound_to is None else max(self.rewound_to - 1, 0)


def _file(home: Path, directory: Path) -> Path:
    return home / "chats" / f"{digest(os.fsencode(directory), 32)}.json"


class Turn(NamedTuple):
    step: int
    text: str


class Thread:
    """A rewind only moves the bookmark. The next message then forks, so the old task keeps all its steps."""

    def __init__(
        self,
        client: "Client",
        directory: Path,
        bookmark: Bookmark,
        start: Callable[[str], Awaitable[str]],
        limits: Limits,
    ) -> None:
        """`start` makes a new task from a prompt."""
        self.client, self.directory, self.bookmark = client, directory, bookmark
        self._start, self._limits = start, limits

    @property
    def task(self) -> str:
        if not self.bookmark.task:
            raise OutlastError("no_task", "There is no task yet; say what the agent should do")
        return self.bookmark.task

    def move(self, bookmark: Bookmark) -> None:
        self.bookmark = bookmark
        if bookmark.task or bookmark.draft:  # A chat in which nothing was said replaces no other.
            bookmark.save(self.client.settings.home, self.directory)

    def keep_draft(self, draft: str) -> None:
        self.move(self.bookmark.model_copy(update={"draft": draft}))

    async def send(self, text: str, reply_to: str | None = None) -> bool:
        """Sends the text with the person's edits. Returns whether that set a task going."""
        client, task, by = self.client, self.bookmark.task, who(None)
        if task is None or self.bookmark.rewound_to == 0:
            self.move(Bookmark(task=await self._start(text)))
            return True
        status, project = await client.status(task), client.settings.project
        # Until its first step, a task has nothing to merge into. The next turn then carries the edits.
        sync = bool(status.agent and await client.attached(task))
        if (step := self.bookmark.step) is not None:
            fork = await client.fork(task, step, say=text, limits=self._limits, project=project, sync=sync)
            self.move(Bookmark(task=fork))
            return True
        id = secrets.token_hex(8)
        if not status.ended and status.state != "paused":
            # A message that was typed before a question showed is no answer to it.
            asker = status.question.task if reply_to and status.question else task
            said = client.say(
                asker, text, by=by, id=id, reply_to=reply_to, answers=False, sync=sync and asker == task
            )
            if await _unless_ended(said) or not text:
                return False
        limits = self._limits if status.ended else None
        await client.resume(task, text, by=by, message_id=id, limits=limits, project=project, sync=sync)
        return True

    async def interrupt(self) -> None:
        await _unless_ended(self.client.say(self.task, "", by=who(None), interrupt=True))

    async def turns(self) -> list[Turn]:
        """What the person has said. Messages that were read together make one turn."""
        if (rewound_to := self.bookmark.rewound_to) == 0:
            return []
        turns = []
        for entry in await self.client.log(self.task, last=rewound_to and rewound_to - 1):
            said = [part.text for part in entry.describe().parts if part.kind in ("prompt", "person")]
            if said and entry.kind in ("start", "message"):
                turns.append(Turn(entry.step, "\n".join(said)))
        return turns

    async def stop(self) -> bool:
        """Cancels the task if it is still open. Returns whether it was."""
        return await _unless_ended(self.client.cancel(self.task, by=who(None)))


async def _unless_ended(request: Awaitable[None]) -> bool:
    """Returns False if the task had ended."""
    try:
        await request
    except OutlastError as error:
        if error.kind != TASK_ENDED:
            raise
        return False
    return True
