"""Shows a task's progress on stderr: its steps, and below them the step that is under way."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from outlast.cli import views
from outlast.cli.conversation import MARGIN, OUTPUT_MARGIN, Conversation, uncoloured
from outlast.cli.terminal import block, command, count, err, line, note, show, warn
from outlast.core.contracts import Question, Status

if TYPE_CHECKING:
    from outlast.client import LogEntry, Output
    from outlast.storage.snapshots import FileDiff

ENDED = ("completed", "failed", "cancelled")
LIVE_LINES = 10
LIVE_CHARACTERS = 4000
EDITED_FILES = 8
EDITED_LINES = 30


class Display:
    """A terminal shows the step under way in a region that is redrawn. A file gets it line by line."""

    def __init__(self) -> None:
        self.status: Status | None = None
        self._reported: Status | None = None
        """The last status whose news was printed. A chat clears `status` at each turn, but not this."""
        self.step = -1
        self.last_reply = ""
        self.was_interrupted = False
        self._conversation = Conversation(err, brief=True)
        self._live = self._streamed = ""
        self._spinner = Spinner("dots", style="cyan")
        self.redraws = self._conversation.is_drawn
        self._since = time.monotonic()
        self._open_calls: set[str] = set()
        self._is_reply_next = False
        self._region: Live | None = None

    def open(self) -> None:
        if self.redraws:
            self._region = Live(
                console=err, get_renderable=self._under_way, transient=True, redirect_stdout=False
            )
            self._region.start()

    def close(self) -> None:
        if self._region:
            self._region.stop()
            self._region = None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Leave the terminal to a question."""
        self.close()
        yield
        self.open()

    def add_step(self, entry: "LogEntry") -> None:
        streamed, self._live, self._streamed, self.step = self._streamed, "", "", entry.step
        self.last_reply = next((m.text for m in entry.messages if m.role == "assistant"), "")
        if entry.kind in ("message", "model"):  # An interrupt with no text is a message that says nothing.
            self.was_interrupted = entry.kind == "message"
        for message in entry.messages:
            if message.role == "assistant":
                self._open_calls = {call.id for call in message.calls}
            elif message.role == "tool":
                self._open_calls.discard(message.call_id)
        self._is_reply_next = entry.kind != "model" and not self._open_calls
        self._since = time.monotonic()
        show(err, self._conversation.step(entry, streamed))

    def add_edits(self, entry: "LogEntry", changes: Sequence["FileDiff"], others: int) -> None:
        """Show a step's `changes`, and count its `others`. Files sent with a message are only named."""
        if entry.kind == "message":
            names = ", ".join(change.path for change in changes) + (f" and {others:,} more" if others else "")
            show(err, block(err, MARGIN, f"with changes to {names}", "dim", words=True))
            return
        show(err, views.edits(err, changes, EDITED_LINES))
        if others:
            note(f"{MARGIN}and {count(others, 'more file')}", "dim")

    def add_output(self, output: "Output") -> None:
        if output.restart:
            if self._streamed:
                note("     (from the start again, or after a gap)")
            self._live = self._streamed = ""
        self._live += output.text
        if self.redraws:
            self._live = self._live[-LIVE_CHARACTERS:]
            return
        lines, newline, self._live = self._live.rpartition("\n")
        if newline:
            if not self._streamed:
                note(f"{output.step:>4} under way")
            self._streamed += lines + newline
            show(err, block(err, OUTPUT_MARGIN, uncoloured(lines).removesuffix("\r")))

    def set_status(self, status: Status) -> None:
        before = self._reported or Status(id=status.id, state="running")
        self.status = self._reported = status
        for warning in status.warnings:
            if warning not in before.warnings:
                warn(warning)
        if status.retrying and status.retrying != before.retrying:
            note(f"     retrying {views.retrying(status.retrying)}", "yellow")
        known = {child.id: child.state in ENDED for child in before.children}
        show(
            err,
            (views.child(each) for each in status.children if known.get(each.id) != (each.state in ENDED)),
        )
        if status.waiting_for and status.waiting_for != before.waiting_for:
            note(f"     waits for {status.waiting_for}", "yellow")
        if status.state == "paused" != before.state:
            note(f"     paused; `{command('resume', status.id)}` goes on", "yellow")
        if status.state != before.state:
            self._since = time.monotonic()
        if status.sandbox and status.sandbox != before.sandbox and not self.redraws:
            note(f"     sandbox: {views.sandbox(status.sandbox)}")

    def question(self, task: str, asked: Question) -> Iterator[Text]:
        return views.question(err, task, asked)

    def live_lines(self, most: int = LIVE_LINES) -> list[Text]:
        """The end of what the step under way has written so far."""
        if not self._live.strip():
            return []
        if self._is_reply_next:
            return [*self._conversation.reply(self._live)][-most:]
        lines = [*block(err, OUTPUT_MARGIN, uncoloured(self._live).strip("\n"), "dim")]
        return lines[-min(most, LIVE_LINES) :]

    def summary(self, width: int, hint: str = "") -> Text:
        """One line on what the task is doing. Its last facts give way in a narrow window."""
        if not (status := self.status):
            return Text("starting", "cyan")
        doing = status.doing if status.state == "running" and status.step >= self.step else None
        facts = [views.duration(time.monotonic() - self._since), hint, f"{status.usage.tokens:,} tokens"]
        if at_work := sum(child.state not in ENDED for child in status.children):
            facts.append(f"{count(at_work, 'sub-agent')} at work")
        if status.sandbox and not hint:
            facts.append(f"sandbox {views.sandbox(status.sandbox)}")
        summary = line((doing or status.state, "cyan"))
        rest = line((f" · {' · '.join(filter(None, facts))}", "dim"))
        summary.truncate(max(width - len(rest), width // 3), overflow="ellipsis")
        summary += rest
        summary.truncate(width, overflow="ellipsis")
        return summary

    def _under_way(self) -> RenderableType:
        self._spinner.text = self.summary(err.width - 3)
        return Group(*self.live_lines(), self._spinner)
