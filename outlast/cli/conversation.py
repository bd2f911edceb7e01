"""A task's steps, as lines that read as its conversation."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from outlast.cli import views
from outlast.cli.terminal import block, count, line
from outlast.core.media import Media

if TYPE_CHECKING:
    from outlast.client.log import Description, LogEntry, Part

MARGIN = "     "
OUTPUT_MARGIN = "     │ "
BRIEF_LINES = 12
BRIEF_LINE_CHARACTERS = 400


def uncoloured(output: str) -> str:
    """A command's colours would only be spelt out, and get in the way."""
    return re.sub(r"\x1b\[[0-9;]*m", "", output)


class Conversation:
    """`brief` is for following a task: it shortens output, and shows each call once, with its result."""

    def __init__(self, console: Console, *, brief: bool) -> None:
        self._console, self._brief = console, brief

    def step(self, entry: "LogEntry", streamed: str = "") -> Iterator[Text]:
        """`streamed` is the start of the step's text, which has been shown already."""
        description = entry.describe()
        body = [*self._decision(entry)]
        for part in description.parts:
            body += [*self._part(part, streamed), *self._media(part)]
        if body or not (self._brief and entry.kind == "model"):
            yield self._heading(entry, description)
            yield from body
        if entry.usage and not self._brief:
            yield line((MARGIN + ", ".join(filter(None, [entry.model, views.spending(entry.usage)])), "dim"))
        for action in entry.actions:
            yield line((MARGIN + views.action(action), "magenta"))

    def _heading(self, entry: "LogEntry", description: "Description") -> Text:
        style = "bold cyan" if entry.kind == "model" else "bold"
        heading = line((f"{entry.step:>4} ", "dim"), (description.title, style))
        remarks = line(
            (f"  {description.outcome}" if description.outcome else "", "red"),
            ("  files changed" if entry.files_changed else "", "green"),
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

    def _part(self, part: "Part", streamed: str) -> Iterator[Text]:
        match part.kind:
            case "reply":
                yield from self._prose(part.text.removeprefix(streamed))
            case "output":
                yield from self._output(part.text.removeprefix(streamed))
            case "notice":
                yield from self._prose(part.text, "yellow")
            case "person":
                yield from self._prose(f"{part.name}: {part.text}" if part.name else part.text)
            case "prompt":
                yield from self._prose(self._shortened(part.text))
            case "project" if self._brief:
                yield line((f"{MARGIN}told about {part.name}", "dim"))
            case "call" if not self._brief:
                yield from self._call(part)
            case _ if not self._brief:
                yield from self._prose(part.text, "dim")

    def _media(self, part: "Part") -> Iterator[Text]:
        files = [each for each in part.media if isinstance(each, Media)]
        for file in files:
            yield line((f"{MARGIN}with {file.name}", "dim"))
        if images := len(part.media) - len(files):
            yield line((f"{OUTPUT_MARGIN}({count(images, 'image')})", "dim"))

    def _call(self, call: "Part") -> Iterator[Text]:
        yield line((f"{MARGIN}→ ", "dim"), (call.name or "", "bold"))
        try:
            given = json.loads(call.text)
        except (ValueError, RecursionError):
            given = None
        if isinstance(given, dict):
            yield from views.arguments(self._console, MARGIN + "  ", given)
        else:
            yield from block(self._console, MARGIN + "  │ ", call.text)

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
