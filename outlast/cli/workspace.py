"""Commands that read a task's files."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.text import Text
from typer import Argument, Option

from outlast.cli import options
from outlast.cli.running import Exit
from outlast.cli.stack import new_client
from outlast.cli.terminal import count, note, out, result_json, show, visible, warn
from outlast.core.errors import OutlastError

BY_PRODUCTS = {".git": ".git/", "__pycache__": "__pycache__/"}
_STYLES = {"+": "green", "-": "red", "@": "cyan", " ": ""}


async def files(
    task: options.Task,
    dest: Annotated[str, Argument(metavar="DEST", help="The directory to write into.")],
    step: Annotated[int | None, Option(metavar="N", help="As of this step. By default, the last.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite files in DEST that differ.")] = False,
) -> None:
    """Write a task's workspace into a directory."""
    if not dest:  # An unset shell variable must not stand for the current directory.
        raise OutlastError("bad_input", "DEST is empty; name a directory")
    await new_client().files(task, dest, step=step, overwrite=force)
    note(f"Wrote the workspace of {task} into {dest}")


async def diff(
    task: options.Task,
    step: Annotated[int | None, Option(metavar="N", help="Up to this step. Alone, just its change.")] = None,
    since: Annotated[int | None, Option(metavar="N", help="From this step. By default, the start.")] = None,
    everything: Annotated[bool, Option("--all", help="Show .git/ and __pycache__/ too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what a task changed. Piped, it is a patch for `git apply`."""
    from outlast.client import stored
    from outlast.storage.checkpoints.task_store import TaskStore

    client = new_client()
    if since is None and step is not None:
        # So that a missing step is named, and not the one before it.
        stored.checkpoint_at(TaskStore(client.store, task), step)
        since = max(step - 1, 0)
    left_out: list[str] = []

    def skip(path: str) -> bool:
        folder = next((BY_PRODUCTS[name] for name in path.split("/")[:-1] if name in BY_PRODUCTS), None)
        if folder:
            left_out.append(folder)
        return folder is not None

    changes = await client.diff(task, since=since or 0, step=step, skip=None if everything else skip)
    if as_json:
        result_json(changes)
    elif sys.stdout.isatty():
        for change in changes:
            show(out, _coloured(change.patch))
    else:
        sys.stdout.buffer.writelines(change.patch.encode() for change in changes if not change.truncated)
        sys.stdout.buffer.flush()

    if not changes:
        note("No changes.", "dim")
    if left_out:
        folders = " and ".join(sorted(set(left_out)))
        note(f"Left out {count(len(left_out), 'file')} in {folders}; --all shows them.", "dim")
    if too_large := [change.path for change in changes if change.truncated]:
        names = ", ".join(too_large[:5]) + (f" and {len(too_large) - 5:,} more" if too_large[5:] else "")
        warn(f"The patch is incomplete. Too large for it: {names}. `outlast files` has them whole.")
        raise typer.Exit(Exit.FAILED)


def _coloured(patch: str) -> Iterator[Text]:
    text, binary, _ = patch.partition("\nGIT binary patch\n")
    in_hunks = False
    for row in visible(text).removesuffix("\n").split("\n"):
        in_hunks = in_hunks or row.startswith("@@")
        yield Text(row, _STYLES.get(row[:1], "dim") if in_hunks else "bold")
    if binary:
        yield Text("The binary content differs.", "dim")
