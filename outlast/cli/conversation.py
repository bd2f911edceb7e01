"""A task's steps, as lines that read as its conversation."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from outlast.cli import views
from outlast.cli.terminal import block, count, line
from outlast.core.conversation import Reply, ToolCall, ToolResult, UserMessage

if TYPE_CHECKING:
    from outlast.client import LogEntry

MARGIN = "     "
OUTPUT_MARGIN = "     │ "
BRIEF_LINES = 12
BRIEF_LINE_CHARACTERS = 400

_OUTCOMES = {"refused": "not run", "rejected": "not run", "unknown": "outcome unknown"}


def uncoloured(output: str) -> str:
    """A command's colours would only be spelt out, and get in the way."""
    return re.sub(r"\x1b\[[0-9;]*m", "", output)


class Conversation:
    """`brief` is for following a task: it shortens output, and shows each call once, with its result."""

    def __init__(self, console: Console, *, brief: bool) -> None:
        self._console, self._brief = console, brief
        self._workspace: str | None = None

    def step(self, entry: "LogEntry", streamed: str = "") -> Iterator[Text]:
        """`streamed` is the start of the step's text, which has been shown already."""
        changed = self._workspace not in (None, entry.workspace)
        self._workspace = entry.workspace
        body = [*self._decision(entry), *self._messages(entry, streamed)]
        if body or not (self._brief and entry.kind == "model"):
            yield self._heading(entry, changed)
            yield from body
        if entry.usage and not self._brief:
            yield line((MARGIN + ", ".join(filter(None, [entry.model, views.spending(entry.usage)])), "dim"))
        for action in entry.actions:
            yield line((MARGIN + views.action(action), "magenta"))

    def _heading(self, entry: "LogEntry", changed: bool) -> Text:
        title, style = {
            "start": (f"task for {entry.agent}", "bold"),
            "model": (entry.agent, "bold cyan"),
            "message": ("message", "bold"),
            "compaction": ("the conversation was compacted", "bold"),
        }.get(entry.kind, (entry.summary, "bold"))
        failed = any(isinstance(message, ToolResult) and message.is_error for message in entry.messages)
        outcome = _OUTCOMES.get(entry.call.outcome if entry.call else "", "failed" if failed else "")
        heading = line((f"{entry.step:>4} ", "dim"), (title, style))
        remarks = line(
            (f"  {outcome}" if outcome and entry.kind == "tool" else "", "red"),
            ("  files changed" if changed else "", "green"),
            ("" if self._brief else f"  {views.moment(entry.at)}", "dim"),
        )
        if self._console.is_terminal:
            heading.truncate(max(self._console.width - len(remarks), 30), overflow="ellipsis")
        return heading + remarks

    def _decision(self, entry: "LogEntry") -> Iterator[Text]:
        if entry.call and (decided := entry.call.decision):
            style = "green" if decided.approved else "red"
            yield line((MARGIN + views.decision(decided), style))
            if decided.approved and decided.arguments is not None and entry.call.outcome != "refused":
                yield line((f"{MARGIN}ran with:", "dim"))
                yield from views.arguments(self._console, MARGIN + "  ", decided.arguments)

    def _messages(self, entry: "LogEntry", streamed: str) -> Iterator[Text]:
        for message in entry.messages:
            if isinstance(message, Reply):
                yield from self._prose(message.text.removeprefix(streamed))
                if message.rejection:
                    yield from self._prose(f"The server rejected a call: {message.rejection}", "yellow")
                if message.cut_off:
                    yield line((f"{MARGIN}The reply was cut off at the model's limit.", "yellow"))
                for call in () if self._brief else message.calls:
                    yield from self._call(call)
            elif isinstance(message, ToolResult):
                for notice in message.notices:
                    yield from self._prose(f"[{notice}]", "yellow")
                yield from self._output(message.text.removeprefix(streamed))
                if message.images:
                    yield line((f"{OUTPUT_MARGIN}({count(len(message.images), 'image')})", "dim"))
            else:
                yield from self._said(entry, message, streamed)
                for file in message.media:
                    yield line((f"{MARGIN}with {file.name}", "dim"))

    def _said(self, entry: "LogEntry", message: UserMessage, streamed: str) -> Iterator[Text]:
        if message.source == "person":
            yield from self._prose(f"{message.by}: {message.text}" if message.by else message.text)
        elif message.source == "project" and self._brief:
            yield line((f"{MARGIN}told about {message.by}", "dim"))
        elif message.source == "prompt":
            yield from self._prose(self._shortened(message.text))
        elif entry.kind == "tool" and message is entry.messages[0]:  # Of a code block, or of `verify`.
            yield from self._output(message.text.removeprefix(streamed))
        elif not self._brief:
            yield from self._prose(message.text, "dim")

    def _call(self, call: ToolCall) -> Iterator[Text]:
        yield line((f"{MARGIN}→ ", "dim"), (call.name, "bold"))
        try:
            given = json.loads(call.arguments)
        except (ValueError, RecursionError):
            given = None
        if isinstance(given, dict):
            yield from views.arguments(self._console, MARGIN + "  ", given)
        else:
            yield from block(self._console, MARGIN + "  │ ", call.arguments)

    def _prose(self, text: str, style: str = "") -> Iterator[Text]:
        if text.strip():
            yield from block(self._console, MARGIN, text.strip("\n"), style, words=True)

    def _output(self, text: str) -> Iterator[Text]:
        if text.strip():
            yield from block(self._console, OUTPUT_MARGIN, self._shortened(uncoloured(text).strip("\n")))

    def _shortened(self, text: str) -> str:
        if not self._brief:
            return text
        lines, half = text.split("\n"), BRIEF_LINES // 2
        if len(lines) > BRIEF_LINES + 1:
            lines[half:-half] = [f"… {len(lines) - BRIEF_LINES:,} more lines in `outlast log` …"]
        limit = BRIEF_LINE_CHARACTERS
        return "\n".join(each if len(each) <= limit else f"{each[:limit]}…" for each in lines)
