"""A status, an approval and a decision, as lines for a person."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from outlast.cli.terminal import block, command, count, line, visible
from outlast.core.contracts import Approval, Child, Decided, Question, Retrying, SandboxStatus, Status, Usage

if TYPE_CHECKING:
    from outlast.client import Action
    from outlast.storage.snapshots import FileDiff

MAX_EDIT_LINE = 400
_ACTIONS = {
    "start": "started",
    "fork": "forked",
    "resume": "resumed",
    "message": "message sent",
    "interrupt": "interrupt sent",
    "answer": "answered",
    "pause": "paused",
    "cancel": "cancelled",
    "approve": "approval sent for",
    "reject": "rejection sent for",
}
STATE_STYLES = {
    "running": "cyan",
    "waiting": "yellow",
    "paused": "yellow",
    "completed": "green",
    "failed": "red",
    "cancelled": "magenta",
}


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def age(since: datetime) -> str:
    return duration((datetime.now(UTC) - since).total_seconds())


def moment(at: datetime) -> str:
    return f"{at.astimezone():%Y-%m-%d %H:%M:%S %Z}"


def action(done: "Action") -> str:
    what = _ACTIONS[done.kind] + (f" {done.approval}" if done.approval else "")
    return f"{what} by {done.by} ({'verified' if done.verified else 'claimed'}) at {moment(done.at)}"


def usage(used: Usage) -> str:
    return f"{count(used.turns, 'turn')}, {spending(used)}, {duration(used.seconds)} of work"


def spending(used: Usage) -> str:
    cached = f" ({used.cached_tokens:,} cached)" if used.cached_tokens else ""
    cost = f", cost {used.cost:,.{4 if used.cost >= 0.001 else 6}f}" if used.cost else ""
    return count(used.tokens, "token") + cached + cost


def sandbox(box: SandboxStatus) -> str:
    return f"{box.provider}, {box.state}, {age(box.started_at)} old"


def retrying(retry: Retrying) -> str:
    return f"{retry.what}, attempt {retry.attempt}: {retry.why}"


def answer(status: Status) -> str:
    return _text_or_json(status.result)


def _text_or_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def child(each: Child) -> Text:
    what = f": {each.error.message}" if each.error else f": {each.title}" if each.kind == "subagent" else ""
    state = (each.state, STATE_STYLES[each.state])
    return line(("     ↳ ", "dim"), (each.id, "bold"), f"  {each.agent}  ", state, what)


def decision(decided: Decided) -> str:
    verdict = "expired" if decided.expired else "approved" if decided.approved else "rejected"
    edited = " with edited arguments" if decided.approved and decided.arguments is not None else ""
    by = f" by {decided.by}" if decided.by else ""
    reason = f": {decided.reason}" if decided.reason else ""
    return f"{verdict}{edited}{by} at {moment(decided.at)}{reason}"


def arguments(console: Console, margin: str, given: Mapping[str, Any]) -> Iterator[Text]:
    """A call's arguments, with nothing left out. A string with an invisible character is shown as JSON."""
    for name, value in given.items():
        is_plain = isinstance(value, str) and value.strip() and visible(value) == value
        text = value if is_plain else json.dumps(value, ensure_ascii=not _is_printable(value))
        label = name if name.isidentifier() else json.dumps(name)
        if "\n" not in text and len(f"{margin}{label}: {text}") <= console.width:
            yield line((f"{margin}{label}: ", "dim"), text)
        else:
            yield line((f"{margin}{label}:", "dim"))
            yield from block(console, f"{margin}│ ", text)


def _is_printable(value: Any) -> bool:
    return json.dumps(value, ensure_ascii=False).isprintable()


def approval(console: Console, task: str, asked: Approval) -> Iterator[Text]:
    """`task` is the task that is being shown. The approval may come from one of its sub-agents."""
    expiry = f", until {moment(asked.expires_at)}" if asked.expires_at else ""
    about = (f"  approval {asked.id}{expiry}", "dim")
    who = asked.agent if asked.task in (None, task) else f"{asked.agent}, in {asked.task},"
    what = ("to keep a ", "change") if asked.review else ("to run ", asked.tool)
    yield line(("   ? ", "bold yellow"), f"{who} asks {what[0]}", (what[1], "bold yellow"), about)
    yield from arguments(console, "     ", asked.arguments)
    if asked.review:
        yield from block(console, "     ", f"to review: {', '.join(asked.review.paths)}", words=True)
        yield from patch(console, "     │ ", asked.review.diff)
    if asked.truncated:
        yield line(("     These arguments are cut short, since the store could not be read.", "bold red"))
    if asked.notice:
        yield from block(console, "   ! ", asked.notice, "bold yellow", words=True)


def patch(console: Console, margin: str, text: str) -> Iterator[Text]:
    styles = {"+": "green", "-": "red", "@": "cyan", "d": "bold"}
    for each in text.removesuffix("\n").split("\n") if text else ():
        if not (console.is_terminal and each.startswith("index ")):
            yield from block(console, margin, each, styles.get(each[:1], ""))


def edits(console: Console, changes: Sequence["FileDiff"], max_lines: int | None = None) -> Iterator[Text]:
    """Each file's name and its hunks, with line numbers. `max_lines` is the most to show of one file."""
    for change in changes:
        added, removed = change.line_counts
        kind = "too large to show" if change.truncated else "binary" if change.binary else ""
        counts = [(f"  {kind}", "dim")] if kind else [(f"  +{added:,}", "green"), (f" -{removed:,}", "red")]
        yield line((f"     {change.change} ", "dim"), (change.path, "bold"), *counts)
        rows = [] if kind else [*_numbered(change.patch)]
        shown = rows if max_lines is None else rows[:max_lines]
        digits = max((len(number) for number, _ in shown), default=0)
        for number, row in shown:
            style = {"+": "green", "-": "red", " ": ""}.get(row[:1], "dim")
            if max_lines is not None and len(row) > MAX_EDIT_LINE:
                row = f"{row[:MAX_EDIT_LINE]}…"
            first, *rest = block(console, f"     {'':>{digits}} │ ", row, style)
            yield Text.assemble((f"     {number:>{digits}}", "dim"), first[5 + digits :])
            yield from rest
        if left_out := len(rows) - len(shown):
            yield line((f"     … {count(left_out, 'more line')}", "dim"))


def _numbered(patch: str) -> Iterator[tuple[str, str]]:
    """A patch's rows. A removed line has its old number, and any other its new one."""
    old = new = None
    for row in patch.removesuffix("\n").split("\n"):
        if hunk := re.match(r"@@ -(\d+)\S* \+(\d+)", row):
            if new is not None:
                yield "", "⋮"
            old, new = int(hunk[1]), int(hunk[2])
        elif row.startswith("diff --git "):
            old = new = None
        elif old is None or new is None:
            if row.startswith(("old mode", "new mode")):
                yield "", row
        elif row.startswith("\\"):
            yield "", row
        else:
            yield str(old if row.startswith("-") else new), row.removesuffix("\r")
            old, new = old + (not row.startswith("+")), new + (not row.startswith("-"))


def how_to_decide(task: str, asked: Approval) -> Iterator[Text]:
    for verb in ("approve", "reject"):
        yield line((f"     $ {command(verb, task, asked.id)}", "dim"))


def question(console: Console, task: str, asked: Question) -> Iterator[Text]:
    """`task` is the task that is being shown. The question may come from one of its sub-agents."""
    who = "the agent" if asked.task == task else asked.task
    what = "asks" if asked.kind == "question" else "waits for a message"
    yield line(("   ? ", "bold yellow"), f"{who} {what}", (f"  question {asked.id}", "dim"))
    # A person who lets a held reply go on must see the calls that will then run.
    if asked.kind == "question" or (asked.kind == "go_on" and console.is_terminal):
        yield from block(console, "     │ ", asked.text, words=True)
    for number, choice in enumerate(asked.choices, 1):
        yield line((f"     {number}. ", "bold yellow"), choice)


def how_to_answer(asked: Question) -> Iterator[Text]:
    reply_to = ("--reply-to", asked.id) if asked.id else ()
    for text in ["TEXT"] if asked.kind == "question" else ["TEXT", ""]:
        yield line((f"     $ {command('say', asked.task, text, options=reply_to)}", "dim"))


def status(console: Console, now: Status) -> Iterator[Text]:
    yield line((now.id, "bold"), "  ", (now.state, STATE_STYLES[now.state]))
    facts = [
        ("agent", now.agent, ""),
        ("step", str(now.step) if now.agent else None, ""),
        ("part of", now.root, ""),
        ("labels", " ".join(f"{key}={value}" for key, value in now.labels.items()), ""),
        ("doing", now.doing, ""),
        ("retrying", now.retrying and retrying(now.retrying), "yellow"),
        ("usage", usage(now.usage), ""),
        ("sandbox", now.sandbox and sandbox(now.sandbox), ""),
        *(("warning", warning, "yellow") for warning in now.warnings),
        ("error", now.error and f"{now.error.kind}: {now.error.message}", "red"),
        ("waits for", now.waiting_for, "yellow"),
        ("answer", now.answer is not None and _text_or_json(now.answer), ""),
        ("result", now.state == "completed" and answer(now), ""),
    ]
    for name, value, style in facts:
        if isinstance(value, str) and value:
            first, *rest = block(console, " " * 12, value, style, words=True)
            yield Text.assemble((f"  {name:<10}", "dim"), first[12:])
            yield from rest
    yield from map(child, now.children)
    for asked in now.approvals:
        yield Text()
        yield from approval(console, now.id, asked)
        yield from how_to_decide(now.id, asked)
    if now.question:
        yield Text()
        yield from question(console, now.id, now.question)
        yield from how_to_answer(now.question)
