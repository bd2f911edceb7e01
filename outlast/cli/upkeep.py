"""Commands that look after the store."""

import re
from datetime import timedelta
from typing import Annotated

import typer
from rich.filesize import decimal
from typer import Option

from outlast.cli import options
from outlast.cli.running import Exit
from outlast.cli.stack import connected, new_client
from outlast.cli.terminal import count, note, result, result_json
from outlast.core.errors import OutlastError

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


async def gc(
    older_than: Annotated[str, Option(metavar="AGE", help="How long ago they ended, such as 30d or 12h.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be removed.")] = False,
    as_json: options.Json = False,
) -> None:
    """Remove ended tasks from the store, keeping all that other tasks need."""
    from outlast.client import maintenance

    if not (age := re.fullmatch(r"(\d{1,6}(?:\.\d+)?)([smhdw])", older_than)):
        raise OutlastError("bad_input", "--older-than takes a number and one of s, m, h, d or w, such as 30d")
    with connected() as stack:
        report = await maintenance.gc(stack.client, timedelta(**{_UNITS[age[2]]: float(age[1])}), dry_run)
    if as_json:
        result_json(report)
        return
    for task in report.tasks:
        result(task)
    amounts = (
        f"{count(len(report.tasks), 'task')}: {count(report.objects, 'object')}, {decimal(report.bytes)}"
    )
    note(f"{'Would remove' if dry_run else 'Removed'} {amounts}.")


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
