"""For a program of your own that should look and behave like the command line."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import typer

from outlast.cli import batch, terminal
from outlast.cli.follow import Follower
from outlast.cli.running import Command, as_command
from outlast.cli.stack import Services
from outlast.core.contracts import Status

if TYPE_CHECKING:
    from outlast.client import Client
    from outlast.client.batch import BatchTask, Result


def run(main: Command) -> None:
    """Run `main`, sync or async, with its parameters as options. Our errors become one line each."""
    program = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    program.command()(as_command(main))
    program()


async def follow(client: "Client", task: str, *, from_step: int = 0) -> Status:
    """Show the task's steps until it ends, and put its questions to the person at the terminal."""
    try:
        status = await Follower(Services(client, None), task).follow(from_step)
    except asyncio.CancelledError:
        with suppress(OSError):  # The terminal may be what has gone.
            terminal.note("")
            cancel = terminal.command("cancel", task)
            terminal.note(f"Task {task} goes on when this program next runs; `{cancel}` ends it.")
        raise
    if status.error:
        terminal.complain(f"{status.error.message} ({status.error.kind})")
    return status


async def follow_batch(
    client: "Client", tasks: Sequence["BatchTask"], *, concurrency: int = 4, retry_failed: bool = False
) -> list["Result"]:
    """`run_batch`, with a progress bar."""
    return await batch.follow_batch(Services(client, None), tasks, concurrency, retry_failed)
