"""Shows attachments on their way to the store."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from outlast.cli.terminal import err, note
from outlast.core.error_kinds import INTERRUPTED
from outlast.core.errors import OutlastError

LINE_EVERY_S = 5
"""How often a line of progress is printed when there is no progress bar."""


@contextmanager
def upload_progress(has_bar: bool = True) -> Iterator[Callable[[int, int | None], None]]:
    has_bar = has_bar and err.is_terminal
    columns = ("Attaching", BarColumn(), DownloadColumn(), TransferSpeedColumn())
    bar = Progress(*columns, console=err, transient=True, redirect_stdout=False, disable=not has_bar)
    row, left = bar.add_task("", total=None, visible=False), threading.Event()
    stored, last_line = 0, time.monotonic()

    def report(done: int, total: int | None) -> None:
        nonlocal stored, last_line
        if left.is_set():  # Ctrl-C cannot reach the thread that uploads in any other way.
            raise OutlastError(INTERRUPTED, "The upload was stopped")
        stored = done
        bar.update(row, completed=done, total=total, visible=True)
        if not has_bar and time.monotonic() - last_line > LINE_EVERY_S:
            last_line = time.monotonic()
            note(f"Attaching: {decimal(done)}" + (f" of {decimal(total)}" if total else ""))

    bar.start()
    try:
        yield report
    finally:
        left.set()
        if has_bar:
            bar.stop()
    if stored:
        note(f"Attached {decimal(stored)}", "dim")
