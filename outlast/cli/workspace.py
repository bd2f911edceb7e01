"""Commands that read a task's files, or apply its changes."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text
from typer import Argument, Option

from outlast.cli import options
from outlast.cli.running import Exit
from outlast.cli.stack import new_client
from outlast.cli.terminal import (
    command,
    complain,
    count,
    err,
    line,
    note,
    out,
    result_json,
    show,
    visible,
    warn,
)
from outlast.core.errors import OutlastError

if TYPE_CHECKING:
    from outlast.client import Applied, Client

MAX_FILES_SHOWN = 10
_STYLES = {"+": "green", "-": "red", "@": "cyan", " ": ""}


async def files(
    task: options.Task,
    dest: Annotated[str, Argument(metavar="DEST", help="The directory to write into.")],
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH]...", help="Only these paths of the workspace.")
    ] = None,
    step: Annotated[int | None, Option(metavar="N", help="As of this step. By default, the last.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite files in DEST that differ.")] = False,
) -> None:
    """Write a task's workspace into a directory."""
    if not dest:  # An unset shell variable must not stand for the current directory.
        raise OutlastError("bad_input", "DEST is empty; name a directory")
    await new_client().files(task, dest, paths=paths or (), step=step, overwrite=force)
    note(f"Wrote {', '.join(paths or ['the workspace'])} of {task} into {dest}")


async def diff(
    task: options.Task,
    step: Annotated[int | None, Option(metavar="N", help="Up to this step. Alone, just its change.")] = None,
    since: Annotated[int | None, Option(metavar="N", help="From this step. By default, the start.")] = None,
    everything: Annotated[bool, Option("--all", help="Show ignored files and .git/ too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what a task changed. Piped, it is a patch for `git --work-tree=. apply -p2`."""
    from outlast.client import stored
    from outlast.client.changes import changes_between
    from outlast.storage.checkpoints.task_store import TaskStore

    client = new_client()
    task_store = TaskStore(client.store, task)
    if since is None and step is not None:
        # This raises for a missing step, so that the error names that step and not the one before it.
        stored.checkpoint_at(task_store, step)
        since = max(step - 1, 0)
    changes = await client.diff(task, since=since or 0, step=step, everything=everything)
    before, after = (stored.checkpoint_at(task_store, each).workspace for each in (since or 0, step))
    sorted_out = changes_between(client.snapshots, before, after)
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
    elif not (as_json or sys.stdout.isatty()) and await _was_given_a_folder(client, task):
        note("A folder of a repository: pipe this to `git --work-tree=. apply -p2`, inside that folder.")
    if sorted_out.ignored and not everything:
        by_products = sorted(sorted_out.by_products, key=lambda path: (path.endswith("__pycache__"), path))
        also = f", or that tools made: {_few(by_products)}" if by_products else ""
        amount = count(len(sorted_out.ignored), "file")
        note(f"Left out {amount} that git ignores or owns{also}; --all shows them.", "dim")
    if too_large := [change.path for change in changes if change.truncated]:
        is_work = set(too_large) <= set(sorted_out.work)
        way = "`outlast apply` takes them" if is_work else "`outlast files` has them"
        warn(f"The patch is incomplete. Too large for it: {_few(too_large)}. {way}.")
        raise typer.Exit(Exit.FAILED)


async def apply(
    task: options.Task,
    directory: Annotated[
        str | None, Argument(metavar="[DIR]", help="By default, the directories that were attached.")
    ] = None,
    branch: Annotated[
        str | None,
        Option(metavar="NAME", help="Make this branch, with the agent's commits. No file changes."),
    ] = None,
    source: Annotated[
        str | None, Option("--from", metavar="FOLDER", help="The folder of the workspace to apply.")
    ] = None,
    step: Annotated[
        int | None, Option(metavar="N", help="The files of this step. By default, the last.")
    ] = None,
    since: Annotated[
        int | None, Option(metavar="N", help="Only the changes after this step; 0 brings everything again.")
    ] = None,
    markers: Annotated[
        bool, Option("--markers", help="Apply the rest, and write conflicts as markers.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Also discard work that git has no copy of.")] = False,
    undo: Annotated[bool, Option("--undo", help="Take the last apply back.")] = False,
    as_json: options.Json = False,
) -> None:
    """Merge a task's changes into your directory. On a conflict, it changes nothing and exits with 1."""
    from outlast.client import ApplyConflict

    try:
        applied = await new_client().apply(
            task,
            directory,
            branch=branch,
            source=source,
            step=step,
            since=since,
            markers=markers,
            force=force,
            undo=undo,
        )
    except ApplyConflict as error:
        _show_conflicts(error.conflicts.items())
        flags = ["--undo", "--markers"] if undo else ["--markers"]
        with_markers = command("apply", task, *filter(None, [directory]), options=flags)
        complain(f"Nothing was changed. To resolve them in your editor: {with_markers}")
        if not (undo or directory):
            with_sync = command("resume", task, "MESSAGE", options=["--sync"])
            note(f"To let the agent resolve them: {with_sync}")
        raise typer.Exit(Exit.FAILED) from None
    if as_json:
        result_json(applied.model_dump())
    else:
        show(out, _applied_lines(applied))
    if not (applied.files or applied.branches or applied.conflicts or applied.withheld):
        note("The files are as they were before the apply." if undo else "Nothing new to apply.", "dim")
    for warning in applied_warnings(applied):
        warn(warning)
    if applied.conflicts:
        _show_conflicts((conflict.path, conflict.reason) for conflict in applied.conflicts)
        complain("The rest was applied. Resolve these conflicts yourself.")
        raise typer.Exit(Exit.FAILED)


def applied_warnings(applied: "Applied") -> Iterator[str]:
    """Each way in which the directory or the branch differs from what was reviewed, except conflicts."""
    of_files = (
        (applied.kept, "Kept your work in {}, which the task dropped. --force discards it."),
        (
            applied.overwritten,
            "The task changed lines that you had not committed, in {}. --undo restores them.",
        ),
        (applied.again, "What an earlier apply brought was gone from {}, and has been applied again."),
        (applied.gone, "What an earlier apply brought is gone from {}. --since 0 brings it again."),
        (applied.marked, "The task left conflict markers in {}."),
        (applied.carried, "The branch also has work that you had not committed, in {}."),
    )
    of_workspace = (
        (applied.builds_on, "The task began with the files of {}. Apply their changes too."),
        (applied.outside, "Not applied, as it lies elsewhere: {}. `outlast files` has it."),
        (applied.ignored, "Not applied, as git ignores it: {}. `outlast files` has it."),
        (applied.by_products, "Not applied, as a tool seems to have made it: {}. `outlast files` has it."),
    )
    yield from (text.format(", ".join(map(_near, paths))) for paths, text in of_files if paths)
    yield from (text.format(_few(paths)) for paths, text in of_workspace if paths)
    if exposed := _few([*map(_near, applied.exposed)]):
        yield f"With the task's .gitignore, git no longer ignores your {exposed}. Check before you `git add`."
    by_reason: dict[str, list[str]] = {}
    for change in applied.withheld:
        by_reason.setdefault(change.reason, []).append(_near(change.path))
    yield from (f"Not applied: {_few(paths)}. {reason}." for reason, paths in by_reason.items())


async def note_if_moved_on(client: "Client", task: str) -> None:
    with suppress(OutlastError, OSError):  # A directory that cannot be read is no reason not to go on.
        if paths := [_near(path) for path in await client.unsynced(task)]:
            note(f"The task does not have your changes to {_few(paths)}. `resume --sync` sends them.")


def _show_conflicts(conflicts: Iterable[tuple[Path, str]]) -> None:
    show(err, (line(("conflict  ", "red"), f"{_near(path)}: {why}") for path, why in conflicts))


async def summarise(client: "Client", task: str) -> None:
    """What the task changed, and the command that takes it."""
    from outlast.manifests.paths import within

    if not (changes := await client.diff(task)):
        return
    added, removed = (sum(counts) for counts in zip(*(change.line_counts for change in changes), strict=True))
    lines = [line((f"Changed {count(len(changes), 'file')}", "bold"), f" (+{added:,} -{removed:,})")]
    lines += (line((f"  {change.change:<9}", "dim"), change.path) for change in changes[:MAX_FILES_SHOWN])
    if more := len(changes[MAX_FILES_SHOWN:]):
        lines.append(line((f"  and {more:,} more", "dim")))
    show(err, lines)
    attached = await client.attached(task)
    can_apply = any(within(change.path, at) for change in changes for at in attached)
    way = f"Apply it: {command('apply', task)}" if can_apply else f"Get it: {command('files', task, 'DIR')}"
    note(f"Review it: {command('diff', task)}    {way}")


def _applied_lines(applied: "Applied") -> Iterator[Text]:
    for file in applied.files:
        yield line((f"{file.change:<9}", "dim"), _near(file.path))
    for branch in applied.branches:
        state = "is now at" if branch.moved else "has it all already, at"
        state = f"{state} {branch.commit[:12]}" if branch.commit else "is removed"
        yield line(f"The branch {branch.name} in {_near(branch.directory)} {state}")


def _near(path: Path) -> str:
    """The path, relative to the current directory if it lies there."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


async def _was_given_a_folder(client: "Client", task: str) -> bool:
    """Whether a subfolder of a checkout was attached. There, plain `git apply` silently skips the patch."""
    attached = await client.attached(task)
    return any((parent / ".git").exists() for path in attached.values() for parent in path.parents)


def _few(paths: list[str]) -> str:
    return ", ".join(paths[:5]) + (f" and {len(paths) - 5:,} more" if paths[5:] else "")


def _coloured(patch: str) -> Iterator[Text]:
    text, binary, _ = patch.partition("\nGIT binary patch\n")
    in_hunks = False
    for row in visible(text).removesuffix("\n").split("\n"):
        in_hunks = in_hunks or row.startswith("@@")
        yield Text(row, _STYLES.get(row[:1], "dim") if in_hunks else "bold")
    if binary:
        yield Text("The binary content differs.", "dim")
