"""Commands that look after the store, and account for what is in it."""

import re
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal
from rich.text import Text
from typer import Argument, Option

from outlast.cli import options
from outlast.cli.running import Exit
from outlast.cli.stack import connected, listing, new_client
from outlast.cli.terminal import count, line, note, out, result, result_json, show, table
from outlast.core.errors import OutlastError

if TYPE_CHECKING:
    from outlast.client import Spending
    from outlast.client.maintenance import GcReport

_LONGEST_AGE = timedelta(days=36_500)
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


async def gc(
    older_than: Annotated[str, Option(metavar="AGE", help="How long ago they ended, such as 30d or 12h.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be removed.")] = False,
    as_json: options.Json = False,
) -> None:
    """Remove ended tasks from the store, keeping all that other tasks need."""
    from outlast.client import maintenance

    age = _age("--older-than", older_than)
    with connected() as services:
        report = await maintenance.gc(services.client, age, dry_run)
    _show_removed(report, "Would remove" if dry_run else "Removed", as_json)


async def delete(
    # With a prefix, a mistyped `fix-1` would destroy `fix-12`.
    task: Annotated[str, Argument(metavar="ID", help="The task's whole id.")],
    as_json: options.Json = False,
) -> None:
    """Remove an ended task and its sub-agents from the store and from Temporal. It cannot be undone."""
    with connected() as services:
        _show_removed(await services.client.delete(task), "Removed", as_json)


async def usage(
    by: Annotated[str, Option(metavar="GROUP", help="person, agent or label:KEY.")] = "agent",
    since: Annotated[
        str | None, Option(metavar="AGE", help="Only that far back, such as 30d or 12h.")
    ] = None,
    labels: options.Labels = None,
    as_json: options.Json = False,
) -> None:
    """Report what the stored tasks have spent on models."""
    start, wanted = datetime.now(UTC) - _age("--since", since) if since else None, options.labels(labels)
    with listing() as client:
        rows = await client.usage(by, since=start, labels=wanted)
    if as_json:
        result_json(rows)
    elif not rows:
        note("Nothing has been spent.")
    else:
        headings = [by.removeprefix("label:").upper(), "TASKS", "TURNS", "TOKENS IN", "TOKENS OUT", "COST"]
        show(out, table(out, headings, map(_spending_row, rows)))


def _spending_row(row: "Spending") -> list[Text]:
    counts = (row.tasks, row.turns, row.input_tokens, row.output_tokens)
    cost = f"{'at least ' if row.cost_is_partial else ''}{row.cost:,.4f}"
    return [line(text) for text in (row.name or "(none)", *(f"{each:,}" for each in counts), cost)]


def _age(option: str, text: str) -> timedelta:
    if not (age := re.fullmatch(r"(\d{1,6}(?:\.\d+)?)([smhdw])", text)):
        raise OutlastError("bad_input", f"{option} takes a number and one of s, m, h, d or w, such as 30d")
    return min(timedelta(**{_UNITS[age[2]]: float(age[1])}), _LONGEST_AGE)


def _show_removed(report: "GcReport", verb: str, as_json: bool) -> None:
    if as_json:
        result_json(report)
        return
    for task in report.tasks:
        result(task)
    what = count(len(report.tasks), "task")
    if stored := report.environments + report.environments_kept:
        what += f" and {report.environments} of {count(stored, 'environment')}"
    note(f"{verb} {what}: {count(report.objects, 'object')}, {decimal(report.bytes)}.")


async def check(as_json: options.Json = False) -> None:
    """Verify that every task in the store can be read back."""
    from outlast.client import maintenance
    from outlast.storage.stores import ROOT_KEY

    client = new_client()
    report = await maintenance.check(client)
    if not (report.objects or report.problems or client.store.exists(ROOT_KEY)):
        raise OutlastError("bad_store", f"There is no store at {client.store.url}; check OUTLAST_STORE")
    if as_json:
        result_json(report)
    else:
        for problem in report.problems:
            result(problem)
        checked = f"{count(report.tasks, 'task')} and {count(report.objects, 'object')}"
        note(f"Checked {checked}: {count(len(report.problems), 'problem')}.")
    raise typer.Exit(Exit.FAILED if report.problems else Exit.OK)
