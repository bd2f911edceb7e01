"""A status, an approval and a decision, as lines for a person."""

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from rich.console import Console
from rich.text import Text

from outlast.cli.terminal import block, command, count, line, visible
from outlast.core.contracts import Approval, Decided, Retrying, SandboxStatus, Status, Usage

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


def usage(used: Usage) -> str:
    cached = f" ({used.cached_tokens:,} cached)" if used.cached_tokens else ""
    parts = [
        count(used.turns, "turn"),
        count(used.tokens, "token") + cached,
        f"{duration(used.seconds)} of work",
    ]
    return ", ".join([*parts, f"cost {used.cost:,.4f}"] if used.cost else parts)


def sandbox(box: SandboxStatus) -> str:
    return f"{box.provider}, {box.state}, {age(box.started_at)} old"


def retrying(retry: Retrying) -> str:
    return f"{retry.what}, attempt {retry.attempt}: {retry.why}"


def answer(status: Status) -> str:
    if isinstance(status.result, str):
        return status.result
    return json.dumps(status.result, indent=2, ensure_ascii=False)


def decision(decided: Decided) -> str:
    verdict = "expired" if decided.expired else "approved" if decided.approved else "rejected"
    edited = " with edited arguments" if decided.approved and decided.arguments is not None else ""
    by = f" by {decided.by}" if decided.by else ""
    return f"{verdict}{edited}{by} at {moment(decided.at)}" + (
        f": {decided.reason}" if decided.reason else ""
    )


def arguments(console: Console, margin: str, given: Mapping[str, Any]) -> Iterator[Text]:
    """Whole, and with nothing hidden: a string that holds an invisible character is shown as JSON."""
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


def approval(console: Console, asked: Approval) -> Iterator[Text]:
    expiry = f", until {moment(asked.expires_at)}" if asked.expires_at else ""
    about = (f"  approval {asked.id}{expiry}", "dim")
    yield line(("   ? ", "bold yellow"), f"{asked.agent} asks to run ", (asked.tool, "bold yellow"), about)
    yield from arguments(console, "     ", asked.arguments)
    if asked.truncated:
        yield line(("     These arguments are cut short, since the store could not be read.", "bold red"))


def how_to_decide(task: str, asked: Approval) -> Iterator[Text]:
    for verb in ("approve", "reject"):
        yield line((f"     $ {command(verb, task, asked.id)}", "dim"))


def status(console: Console, now: Status) -> Iterator[Text]:
    yield line((now.id, "bold"), "  ", (now.state, STATE_STYLES[now.state]))
    facts = [
        ("agent", now.agent, ""),
        ("step", str(now.step) if now.agent else None, ""),
        ("doing", now.doing, ""),
        ("retrying", now.retrying and retrying(now.retrying), "yellow"),
        ("usage", usage(now.usage), ""),
        ("sandbox", now.sandbox and sandbox(now.sandbox), ""),
        *(("warning", warning, "yellow") for warning in now.warnings),
        ("error", now.error and f"{now.error.kind}: {now.error.message}", "red"),
        ("waits for", now.awaiting_input and f"a message: {command('say', now.id, 'TEXT')}", "yellow"),
        ("result", now.state == "completed" and answer(now), ""),
    ]
    for name, value, style in facts:
        if isinstance(value, str) and value:
            first, *rest = block(console, " " * 12, value, style, words=True)
            yield Text.assemble((f"  {name:<10}", "dim"), first[12:])
            yield from rest
    for asked in now.approvals:
        yield Text()
        yield from approval(console, asked)
        yield from how_to_decide(now.id, asked)
