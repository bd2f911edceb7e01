"""How every command runs: its event loop, its signals, its errors and its exit code."""

import asyncio
import dataclasses
import functools
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import typer

from outlast.cli import terminal
from outlast.core.errors import Outage, OutlastError

Work = Coroutine[Any, Any, None]
Command = Callable[..., Work | None]

CLEANUP_S = 10
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_COMMAND_LINE_FIXES = {"ask to overwrite": "pass --force to overwrite"}


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    """The task failed, a check found a problem, or another decision stands."""
    REFUSED = 2
    """The command could not be carried out as given."""
    CANCELLED = 3
    OUTAGE = 4
    """A service cannot be reached. The same command may work later."""
    CLOSED_PIPE = 128 + signal.SIGPIPE


class OptionGroup:
    """The base of a dataclass whose fields are options that several commands take.

    A command has one parameter of the dataclass's type, and the command line shows the fields in its place.
    """


def as_command(function: Command) -> Callable[..., None]:
    """Runs a function, or the coroutine that it returns, and turns our errors into one line each."""
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    groups = {each.name: each.annotation for each in parameters if _is_group(each.annotation)}

    @functools.wraps(function)
    def command(**options: Any) -> None:
        with errors_as_lines():
            grouped = {
                name: group(**{field.name: options.pop(field.name) for field in dataclasses.fields(group)})
                for name, group in groups.items()
            }
            if inspect.iscoroutine(work := function(**options, **grouped)):
                asyncio.run(_until_signalled(work))
            sys.stdout.flush()

    # Typer reads a command's options from its signature and its annotations.
    shown = [
        option.replace(kind=option.KEYWORD_ONLY)
        for each in parameters
        for option in (
            inspect.signature(each.annotation).parameters.values() if each.name in groups else [each]
        )
    ]
    command.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    command.__annotations__ = {
        each.name: each.annotation for each in shown if each.annotation is not each.empty
    }
    return command


def _is_group(annotation: object) -> bool:
    return isinstance(annotation, type) and OptionGroup in annotation.__mro__


@contextmanager
def errors_as_lines() -> Iterator[None]:
    try:
        yield
    except (OutlastError, Outage) as error:
        message = str(error)
        for general, ours in _COMMAND_LINE_FIXES.items():
            message = message.replace(general, ours)
        terminal.complain(message)
        raise typer.Exit(Exit.OUTAGE if isinstance(error, Outage) else Exit.REFUSED) from None
    except BrokenPipeError:
        for stream in (sys.stdout, sys.stderr):  # Or Python complains when it flushes them on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise typer.Exit(Exit.CLOSED_PIPE) from None


async def _until_signalled(work: Work) -> None:
    """Run the work until a signal cancels it. A second signal ends the process if the clean-up drags on."""
    loop, task, received = asyncio.get_running_loop(), asyncio.ensure_future(work), list[int]()
    patient_until = 0.0

    def stop(number: int, _: object) -> None:
        nonlocal patient_until
        if not received:
            received.append(number)
            patient_until = time.monotonic() + CLEANUP_S
            loop.call_soon_threadsafe(task.cancel)
        elif time.monotonic() > patient_until:
            os._exit(128 + number)

    if threading.current_thread() is threading.main_thread():
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                loop.add_signal_handler(number, lambda: None)  # Wakes the loop, whichever thread is hit.
                signal.signal(number, stop)  # Runs even while the loop is blocked.
    try:
        await task
    except asyncio.CancelledError:
        if not received:
            raise
        raise typer.Exit(128 + received[0]) from None
