"""Shows a task's progress on stderr: its steps, and below them the step that is under way."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from outlast.cli import views
from outlast.cli.conversation import OUTPUT_MARGIN, Conversation, uncoloured
from outlast.cli.terminal import block, command, count, err, line, note, show, warn
from outlast.core.contracts import Status

if TYPE_CHECKING:
    from outlast.client import LogEntry, Output

ENDED = ("completed", "failed", "cancelled")
LIVE_LINES = 10
LIVE_CHARACTERS = 4000


class Display:
    """A terminal shows the step under way in a region that is redrawn. A file gets it line by line."""

    def __init__(self) -> None:
        self.status: Status | None = None
        self.step = -1
        self.last_reply = ""
        self._conversation = Conversation(err, brief=True)
        self._live = self._streamed = ""
        self._spinner = Spinner("dots", style="cyan")
        self._redraws = err.is_terminal and not err.is_dumb_terminal
        self._region: Live | None = None

    def open(self) -> None:
        if self._redraws:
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
        show(err, self._conversation.step(entry, streamed))

    def add_output(self, output: "Output") -> None:
        if output.restart:
            if self._streamed:
                note("     (from the start again, or after a gap)")
            self._live = self._streamed = ""
        self._live += output.text
        if self._redraws:
            self._live = self._live[-LIVE_CHARACTERS:]
            return
        lines, newline, self._live = self._live.rpartition("\n")
        if newline:
            if not self._streamed:
                note(f"{output.step:>4} under way")
            self._streamed += lines + newline
            show(err, block(err, OUTPUT_MARGIN, uncoloured(lines).removesuffix("\r")))

    def set_status(self, status: Status) -> None:
        before, self.status = self.status or Status(id=status.id, state="running"), status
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
        if status.sandbox and status.sandbox != before.sandbox and not self._redraws:
            note(f"     sandbox: {views.sandbox(status.sandbox)}")

    def _under_way(self) -> RenderableType:
        parts: list[RenderableType] = []
        if self._live.strip():
            parts += [*block(err, OUTPUT_MARGIN, uncoloured(self._live).strip("\n"), "dim")][-LIVE_LINES:]
        self._spinner.text = self._summary()
        return Group(*parts, self._spinner)

    def _summary(self) -> Text:
        if not (status := self.status):
            return Text("starting")
        doing = status.doing if status.state == "running" and status.step >= self.step else None
        facts = [f"{status.usage.tokens:,} tokens"]
        if at_work := sum(child.state not in ENDED for child in status.children):
            facts.append(f"{count(at_work, 'sub-agent')} at work")
        if status.sandbox:
            facts.append(f"sandbox {views.sandbox(status.sandbox)}")
        summary, rest = line((doing or status.state, "cyan")), line((f" · {' · '.join(facts)}", "dim"))
        summary.truncate(max(err.width - 3 - len(rest), 20), overflow="ellipsis")
        return summary + rest
