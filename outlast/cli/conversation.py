"""A task's steps, as lines that read as its conversation."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from outlast.cli import views
from outlast.cli.options import who
from outlast.cli.terminal import block, count, line
from outlast.core.media import Media

if TYPE_CHECKING:
    from outlast.client.log import Description, LogEntry, Part

MARGIN = "     "
OUTPUT_MARGIN = "     │ "
PERSON = "   \N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK} "
BRIEF_LINES = 12
BRIEF_LINE_CHARACTERS = 400


def uncoloured(output: str) -> str:
    """The output without colour codes. We print control characters as escapes, which would be noise."""
    return re.sub(r"\x1b\[[0-9;]*m", "", output)


def _marked(mark: Text, lines: Iterator[Text]) -> Iterator[Text]:
    for place, each in enumerate(lines):
        yield Text.assemble(MARGIN if place else mark, each) if each or not place else each


class Conversation:
    """`brief` is for following a task: it shortens output, and shows each call once, with its result.

    At a terminal, it also marks who speaks in place of a heading, and draws replies as Markdown.
    """

    def __init__(self, console: Console, *, brief: bool) -> None:
        self._console, self._brief = console, brief
        self.is_drawn = brief and console.is_terminal and not console.is_dumb_terminal
        self._agent: str | None = None
        self._is_new_turn = False

    def step(self, entry: "LogEntry", streamed: str = "") -> Iterator[Text]:
        """`streamed` is the start of the step's text, which has been shown already."""
        description = entry.describe()
        self._is_new_turn = self._is_new_turn or entry.kind == "resume"
        body = [*self._decision(entry)]
        for part in description.parts:
            body += [*self._part(part, streamed), *self._media(part)]
        if not self.is_drawn:
            has_heading = bool(body) or not (self._brief and entry.kind == "model" and entry.messages)
        elif entry.kind == "model" and not entry.messages:
            has_heading = True
        elif entry.kind in ("start", "message", "model") or entry.summary == "resumed":
            has_heading = self._agent not in (None, entry.agent)
        else:
            has_heading = True
        self._agent = entry.agent
        if self.is_drawn and (has_heading or body):
            yield Text()
        if has_heading:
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
            heading.truncate(max(self._console.width - len(remarks), 20), overflow="ellipsis")
        return heading + remarks

    def _decision(self, entry: "LogEntry") -> Iterator[Text]:
        if entry.call and (decided := entry.call.decision):
            style = "green" if decided.approved else "red"
            yield line((MARGIN + views.decision(decided), style))
            if decided.approved and decided.arguments is not None and entry.call.outcome != "refused":
                yield line((f"{MARGIN}ran with:", "dim"))
                yield from views.arguments(self._console, MARGIN + "  ", decided.arguments)

    def _part(self, part: "Part", streamed: str) -> Iterator[Text]:
        from outlast.agents.prompts import NEW_SANDBOX

        match part.kind:
            case "reply" if self.is_drawn:
                yield from self.reply(part.text)
            case "person" | "prompt" if self.is_drawn:
                yield from self._said(part)
            case "reply":
                yield from self._prose(part.text.removeprefix(streamed))
            case "output":
                yield from self._output(part.text.removeprefix(streamed))
            case "notice" if self.is_drawn and self._is_new_turn and NEW_SANDBOX in part.text:
                self._is_new_turn = False  # Each turn has a new sandbox, which is news only to the model.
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

    def reply(self, text: str) -> Iterator[Text]:
        from outlast.cli.markdown import markdown

        lines = markdown(self._console, text, max(self._console.width - len(MARGIN), 20))
        return _marked(Text("   • "), lines)

    def _said(self, part: "Part") -> Iterator[Text]:
        text = part.text if part.name in (None, who(None)) else f"{part.name}: {part.text}"
        lines = block(self._console, MARGIN, self._shortened(text.strip("\n")), "bold", words=True)
        return _marked(Text(PERSON, "bold cyan"), (each[len(MARGIN) :] for each in lines))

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
