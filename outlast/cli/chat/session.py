"""One sitting of a chat: it follows the task, asks its questions, and carries out what the person types."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.spinner import Spinner
from rich.text import Text

from outlast.cli.chat import slash
from outlast.cli.chat.screen import Menu, Screen
from outlast.cli.chat.slash import tell
from outlast.cli.chat.thread import Bookmark, Thread
from outlast.cli.conversation import PERSON
from outlast.cli.display import Display
from outlast.cli.follow import Follower
from outlast.cli.questions import MAX_REASON, Choice, chosen
from outlast.cli.stack import Services
from outlast.cli.terminal import count, err, line, note, show
from outlast.core.contracts import Approval, Question, Status
from outlast.core.errors import Error

if TYPE_CHECKING:
    from outlast.client import Update

RECENT_STEPS = 20
UNREAD_SHOWN = 3
_PLACEHOLDERS = {
    "question": "Your answer",
    "go_on": "Say what to do, or press Enter to go on",
    "accept": "Say what to change, or press Enter to accept",
}


class _Transcript(Display):
    """The screen draws the step under way, so this only prints what is finished."""

    def open(self) -> None:
        pass

    def question(self, task: str, asked: Question) -> Iterator[Text]:
        if asked.kind == "go_on" and self.was_interrupted:
            yield line(("   ■ ", "bold yellow"), ("Interrupted", "yellow"))
        elif asked.kind != "accept":
            yield from super().question(task, asked)


@dataclass
class _Asked:
    """The approval or the question that is open, and where its outcome goes."""

    about: Approval | Question
    outcome: "asyncio.Future[Choice | None]"
    menu: Menu | None = None
    wants_reason: bool = False


class ChatSession:
    """What the person types is carried out one thing at a time and in order, while they go on typing."""

    def __init__(self, services: Services, thread: Thread, hosts_directory: Path | None) -> None:
        self._services, self.thread, self._hosts_directory = services, thread, hosts_directory
        self._screen, self._display = Screen(self), _Transcript()
        self._spinner = Spinner("dots", style="cyan")
        self._jobs: asyncio.Queue[tuple[Callable[[], Awaitable[None]], str]] = asyncio.Queue()
        self._unfinished: list[str] = []
        """The text of each job that is queued or under way."""
        self._unread: list[str] = []
        self._asked: _Asked | None = None
        self._following: asyncio.Task[None] | None = None
        self._has_resumed = self._is_interrupting = False

    async def run(self, prompt: str | None) -> None:
        """Run until the person leaves. What they have sent is still delivered, and their draft is kept."""
        bookmark = self.thread.bookmark
        self.thread.move(bookmark)  # `--continue` then finds this chat even if its process is killed.
        self._screen.put_back(bookmark.draft)
        if bookmark.task:
            self._queue(self._catch_up)
        if prompt:
            self._queue(partial(self._send, prompt), prompt)
        try:
            async with asyncio.TaskGroup() as self._group:
                working = self._group.create_task(self._work())
                await self._screen.run(self._is_busy)
                await self._stop_following()
                await self._jobs.join()
                await self._stop_following()
                working.cancel()
        finally:
            unsent = (text for text in self._unfinished if not slash.is_command(text))
            self.thread.keep_draft("\n".join(filter(None, [*unsent, self._screen.draft])))

    def leave(self) -> None:
        self._screen.leave()

    async def turn_to(self, bookmark: Bookmark) -> None:
        """Leaves the present task, and ends it if it is still open."""
        if await self.thread.stop():
            tell(f"Stopped {self.thread.task}.", "dim")
        await self._stop_following()
        await self._forget_what_is_read()
        for text in filter(str.strip, self._unread):
            tell(f"The agent did not read: {text}", "yellow")
        self.thread.move(bookmark)
        self._display, self._unread, self._is_interrupting = _Transcript(), [], False
        self._screen.put_back(bookmark.draft)

    # What the person types

    def on_enter(self, text: str) -> None:
        asked = self._open()
        if asked and asked.wants_reason and len(text.strip()) > MAX_REASON:
            tell(
                f"A reason can have {MAX_REASON:,} characters. Esc, then Enter, sends it as a message.", "red"
            )
            self._screen.put_back(text)
        elif asked and asked.wants_reason:
            asked.outcome.set_result(Choice(False, text.strip()))
        elif slash.is_command(text):
            self._queue(partial(self._command, text.strip()), text)
        elif asked and isinstance(question := asked.about, Question):
            if text.strip() or question.kind != "question":
                self._queue(partial(self._answer, asked, question, chosen(question, text.strip())), text)
        elif text.strip():
            self._queue(partial(self._send, text.rstrip()), text.rstrip())

    def on_escape(self) -> bool:
        asked = self._open()
        if asked and asked.wants_reason:
            asked.wants_reason = False
            return True
        is_held = asked and isinstance(asked.about, Question) and asked.about.kind != "question"
        if is_held or self._is_interrupting or not (self._is_following() or any(self._messages())):
            return False
        self._is_interrupting = True
        self._queue(partial(self._interrupt, asked))
        return True

    def completed(self, draft: str) -> str:
        names = slash.beginning_with(draft)
        return f"/{names[0]}" if names else draft

    def _queue(self, job: Callable[[], Awaitable[None]], text: str = "") -> None:
        """Run the job after the earlier ones. If it fails, `text` is put back into the person's draft."""
        self._unfinished.append(text)
        self._jobs.put_nowait((job, text))

    async def _work(self) -> None:
        while True:
            job, text = await self._jobs.get()
            try:
                await job()
            except (Error, OSError) as error:
                tell(f"error: {error}", "red")
                if not slash.is_command(text):
                    self._screen.put_back(text)
            self._unfinished.pop(0)
            self._jobs.task_done()
            self._screen.redraw()

    async def _command(self, text: str) -> None:
        show(err, [Text(), line((PERSON, "bold cyan"), (text, "bold"))])
        command, argument = slash.parse(text)
        await command.run(self, argument)

    async def _send(self, text: str, reply_to: str | None = None) -> None:
        step = self.thread.bookmark.rewound_to
        if await self.thread.send(text, reply_to):
            self._follow(step)
        self._unread.append(text)
        await self._forget_what_is_read()

    async def _answer(self, asked: _Asked, question: Question, text: str) -> None:
        """A second line that was typed for the same question is an ordinary message."""
        if not asked.outcome.done():
            await self._send(text, question.id)
            _settle(asked, None)
        elif text:
            await self._send(text)

    async def _interrupt(self, asked: _Asked | None) -> None:
        try:
            self._is_interrupting = self._is_following()
            if self._is_interrupting:
                await self.thread.interrupt()
        except Error:
            self._is_interrupting = False
            raise
        if asked:
            _settle(asked, None)

    # Following the task

    async def _catch_up(self) -> None:
        """Shows the end of the conversation that the chat returns to."""
        thread = self.thread
        if (rewound_to := thread.bookmark.rewound_to) is None:
            self._follow(max((await thread.client.status(thread.task)).step - RECENT_STEPS, 0))
        elif rewound_to:
            first, last = max(rewound_to - RECENT_STEPS, 0), rewound_to - 1
            for entry in await thread.client.log(thread.task, first=first, last=last):
                self._display.add_step(entry.model_copy(update={"actions": []}))

    def _follow(self, first: int | None) -> None:
        self._has_resumed = True
        if not self._is_following():
            self._display.status = None
            first = self._display.step + 1 if first is None else first
            self._following = self._group.create_task(self._follow_until_ended(first))
            self._following.add_done_callback(lambda _: self._screen.redraw())

    async def _follow_until_ended(self, first: int) -> None:
        thread, display = self.thread, self._display
        try:
            # A message may start the task again while the end of its last run is still on its way here.
            while self._has_resumed:
                self._has_resumed = False
                follower = Follower(
                    self._services,
                    thread.task,
                    self._on_update,
                    directory=self._hosts_directory,
                    display=display,
                    person=self,
                )
                status = await follower.follow(first)
                first, self._is_interrupting = display.step + 1, False
                if not self._has_resumed:
                    await self._report(status)
        except Error as error:
            tell(f"error: {error}", "red")

    async def _on_update(self, update: "Update") -> None:
        if update.type == "step":
            self._is_interrupting = False
            await self._forget_what_is_read()

    async def _forget_what_is_read(self) -> None:
        if known := len(self._unread):
            with suppress(Error):
                pending = await self.thread.client.pending(self.thread.task)
                self._unread[:known] = [each.text for each in pending if each.action == "say"]

    async def _report(self, status: Status) -> None:
        if status.error:
            note("")
            advice = re.sub(r"`outlast resume( ID)?", "`outlast chat --continue", status.error.message)
            tell(f"{advice} ({status.error.kind})", "red")
        if status.state != "completed":
            ended = "failed" if status.state == "failed" else "was cancelled"
            tell(f"The task {ended}. A message starts it again.")
        if status.agent and (changes := await self._unapplied()):
            note("")
            tell(f"{count(changes, 'file')} to apply · /diff · /apply", "dim")

    async def _unapplied(self) -> int:
        with suppress(Error):  # The task may have been given no directory.
            return len(await self.thread.client.unapplied(self.thread.task))
        return 0

    def _is_following(self) -> bool:
        return self._following is not None and not self._following.done()

    async def _stop_following(self) -> None:
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])

    # The task's questions

    async def decide(self, approval: Approval, offer_always: bool) -> Choice | None:
        asked = _Asked(approval, asyncio.get_running_loop().create_future())
        always = {"a": ("always, for this directory", partial(_settle, asked, Choice(True, always=True)))}
        asked.menu = {
            "y": ("keep it" if approval.review else "approve", partial(_settle, asked, Choice(True))),
            **(always if offer_always else {}),
            "n": ("refuse, and say why", partial(setattr, asked, "wants_reason", True)),
        }
        return await self._ask(asked)

    async def answer(self, question: Question) -> None:
        """Ask the question. This sends the answer itself, so that the person's edits to files go with it."""
        asked = _Asked(question, asyncio.get_running_loop().create_future())

        def choose(choice: str) -> None:
            self._screen.hold_keys()
            self._queue(partial(self._answer, asked, question, choice), choice)

        if 0 < len(question.choices) <= 9:
            asked.menu = {str(n): ("", partial(choose, each)) for n, each in enumerate(question.choices, 1)}
        await self._ask(asked)

    async def _ask(self, asked: _Asked) -> Choice | None:
        self._asked, self._is_interrupting = asked, False
        self._screen.hold_keys()
        try:
            return await asked.outcome
        finally:
            self._screen.redraw()

    def _open(self) -> _Asked | None:
        return self._asked if self._asked and not self._asked.outcome.done() else None

    # What the screen shows

    def menu(self) -> Menu | None:
        asked = self._open()
        return asked.menu if asked and not asked.wants_reason else None

    def placeholder(self, takes_keys: bool) -> str:
        if not (asked := self._open()):
            return "Type to steer" if self._is_following() else "Say what to do, or /help"
        if isinstance(asked.about, Question) and takes_keys:
            return (
                "Press a number, or type your own answer" if asked.menu else _PLACEHOLDERS[asked.about.kind]
            )
        return "Why not? The agent reads it. Enter refuses." if asked.wants_reason else ""

    def lines_above(self, width: int, height: int) -> Iterator[Text]:
        if self._is_following() and (live := self._display.live_lines(max(height - 12, 1))):
            yield from (Text(), *live)
        if messages := [*filter(str.strip, self._messages())]:
            yield Text()
            yield from (
                line((f"   ↳ {' '.join(text[:width].split())}", "dim")) for text in messages[-UNREAD_SHOWN:]
            )
        if self._is_busy():
            doing = line(("interrupting" if self._is_interrupting else "working", "cyan"))
            if self._is_following() and not self._is_interrupting:
                doing = self._display.summary(width - 5, "Esc interrupts")
            self._spinner.text = doing
            frame = self._spinner.render(time.monotonic())
            yield from (Text(), Text("   ") + frame) if isinstance(frame, Text) else ()

    def lines_below(self, draft: str) -> Iterator[Text]:
        for name in slash.beginning_with(draft):
            yield line((f"     /{name:<8}", "bold"), (slash.COMMANDS[name].does, "dim"))

    def _messages(self) -> Iterator[str]:
        """The messages that the person has sent, and the agent has not read."""
        yield from self._unread
        yield from (
            text for text in self._unfinished if not slash.is_command(text) and text not in self._unread
        )

    def _is_busy(self) -> bool:
        return bool(self._unfinished) or (self._is_following() and not self._open())


def _settle(asked: _Asked, outcome: Choice | None) -> None:
    if not asked.outcome.done():
        asked.outcome.set_result(outcome)
