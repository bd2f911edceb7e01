"""Following a task until it ends: showing what it does, and passing on what it asks."""

import asyncio
import re
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.text import Text

from outlast.cli import questions, terminal, views, workspace
from outlast.cli.display import EDITED_FILES, Display
from outlast.cli.running import Exit
from outlast.cli.stack import Services
from outlast.core.contracts import Approval, Status
from outlast.core.errors import Outage, OutlastError

if TYPE_CHECKING:
    from outlast.client import LogEntry, Update
    from outlast.storage.snapshots import FileDiff

QUIET_S = 0.25
"""Questions wait until nothing has come for this long, so that they follow the steps that led to them."""
REFRESH_S = 1
NO_WORKER_AFTER_S = 3


class Follower:
    def __init__(
        self,
        services: Services,
        task: str,
        on_update: Callable[["Update"], Awaitable[None]] | None = None,
        unattended: Callable[[Approval], Awaitable[None]] | None = None,
        *,
        directory: Path | None = None,
        display: Display | None = None,
        person: questions.Person | None = None,
    ) -> None:
        """`unattended` gets the approvals that nobody can be asked about. By default, a hint is shown.

        `directory` is the one for which hosts are allowed always.
        """
        self._services, self._client, self._task = services, services.client, task
        self._on_update, self._unattended = on_update, unattended or self._say_how_to_decide
        self.display = display or Display()
        self._asker = questions.Asker(services.client, task, person or questions.AtPrompt(), directory)
        self._can_ask = terminal.has_a_person()
        self._passed_on: set[str] = set()
        """The ids of the approvals and questions that have already been put to the person."""
        self._last_question = ""
        self._warned: set[str] = set()
        self._last_update = self._last_refresh = time.monotonic()

    async def follow(self, from_step: int = 0) -> Status:
        updates, display = self._client.watch(self._task, from_step=from_step), self.display
        display.step = from_step - 1
        coming = asyncio.ensure_future(anext(updates))
        display.open()
        try:
            while True:
                if not (await asyncio.wait([coming], timeout=QUIET_S))[0]:
                    await self._refresh(may_ask=True)
                    continue
                update, self._last_update = coming.result(), time.monotonic()
                if update.type == "step":
                    await self._show_step(update)
                elif update.type == "output":
                    display.add_output(update)
                    if display.redraws:  # Output may never pause, and the status line must still change.
                        await self._refresh(may_ask=False)
                else:
                    display.set_status(update.status)
                    if update.status.ended:
                        return update.status
                if self._on_update:
                    await self._on_update(update)
                coming = asyncio.ensure_future(anext(updates))
        finally:
            coming.cancel()
            display.close()

    async def _show_step(self, entry: "LogEntry") -> None:
        self.display.add_step(entry)
        if entry.kind == "message":  # A task that is interrupted twice before a reply asks with the same id.
            self._passed_on.discard(self._last_question)
        if not self.display.redraws:
            return
        self._last_refresh = 0
        if entry.files_changed:
            with suppress(Outage):
                self.display.add_edits(entry, *await asyncio.to_thread(self._first_edits, entry.step))

    def _first_edits(self, step: int) -> tuple[list["FileDiff"], int]:
        """The diffs of the first files that the step changed, and the number of the others."""
        from outlast.client.changes import changes_between
        from outlast.storage.checkpoints.task_store import TaskStore

        snapshots, task_store = self._client.snapshots, TaskStore(self._client.store, self._task)
        before, after = (task_store.at(each).workspace for each in (step - 1, step))
        paths = changes_between(snapshots, before, after).work
        first = paths[:EDITED_FILES]
        return snapshots.diff(before, after, lambda path: path not in first), len(paths) - len(first)

    async def _refresh(self, may_ask: bool) -> None:
        shown = self.display.status
        if shown is None or (time.monotonic() - self._last_refresh < REFRESH_S and not self._asks(shown)):
            return
        self._last_refresh = time.monotonic()
        try:
            status = await self._client.status(self._task)
            if status.step <= self.display.step or not status.agent:
                self.display.set_status(status)
                if may_ask:
                    await self._pass_on(status)
            if "worker" not in self._warned and time.monotonic() - self._last_update > NO_WORKER_AFTER_S:
                self._last_update = time.monotonic()
                if status.state == "running" and await self._services.warn_if_no_worker(self._task):
                    self._warned.add("worker")
        except Outage as outage:
            if outage.kind not in self._warned:
                self._warned.add(outage.kind)
                terminal.warn(f"{outage} (still trying)")

    def _asks(self, status: Status) -> bool:
        return any(each.id not in self._passed_on for each in (*status.approvals, status.question) if each)

    async def _pass_on(self, status: Status) -> None:
        """Put one approval or question to the person. Only one, since its answer may settle the rest."""
        if approval := next((each for each in status.approvals if each.id not in self._passed_on), None):
            if not await self._is_allowed_always(approval):
                self._show_question(views.approval(terminal.err, self._task, approval))
                if not await self._ask(lambda: self._asker.ask_for_decision(approval)):
                    await self._unattended(approval)
            self._passed_on.add(approval.id)
        elif (question := status.question) and question.id not in self._passed_on:
            self._show_question(self.display.question(self._task, question))
            if not await self._ask(lambda: self._asker.ask_for_answer(question)):
                terminal.show(terminal.err, views.how_to_answer(question))
            self._passed_on.add(question.id)
            self._last_question = question.id if question.task == self._task else ""

    async def _is_allowed_always(self, approval: Approval) -> bool:
        try:
            return await self._asker.approve_if_allowed(approval)
        except OutlastError as error:
            terminal.warn(str(error))
            return False

    def _show_question(self, lines: Iterable[Text]) -> None:
        if lines := [*lines]:
            terminal.show(terminal.err, [Text(), *lines] if self.display.redraws else lines)

    async def _say_how_to_decide(self, approval: Approval) -> None:
        terminal.show(terminal.err, views.how_to_decide(self._task, approval))

    async def _ask(self, question: Callable[[], Awaitable[None]]) -> bool:
        if self._can_ask:
            with self.display.held():
                try:
                    await question()
                except EOFError:
                    terminal.note("")
                    self._can_ask = False
                except OutlastError as error:  # The task has moved on since the question showed.
                    terminal.warn(str(error))
        return self._can_ask


async def follow(
    services: Services,
    task: str,
    *,
    from_step: int = 0,
    as_json: bool = False,
    on_update: Callable[["Update"], Awaitable[None]] | None = None,
    directory: Path | None = None,
) -> None:
    """Follow the task, with progress on stderr, the result on stdout, and the outcome in the exit code."""
    follower = Follower(services, task, on_update, directory=directory)
    try:
        status = await follower.follow(from_step)
    except asyncio.CancelledError:
        with suppress(OSError):  # The terminal may be what has gone.
            terminal.note("")
            terminal.note(f"Task {task} is left as it is. Come back with: {services.watch_command(task)}")
        raise

    if follower.display.redraws:
        terminal.note("")
    ending = f"{task} {status.state}"
    terminal.show(
        terminal.err,
        [
            terminal.line(
                (ending, f"bold {views.STATE_STYLES[status.state]}"),
                (f"  {views.usage(status.usage)}", "dim"),
            )
        ],
    )
    if status.error:
        message = re.sub(
            r"`outlast resume ID([^`]*)`",
            lambda found: f"`{terminal.command('resume', task, options=found[1].split())}`",
            status.error.message,
        )
        terminal.complain(f"{message} ({status.error.kind})")
    is_on_screen = (
        terminal.stdout().isatty() and sys.stderr.isatty() and status.result == follower.display.last_reply
    )
    if as_json:
        terminal.result_json(status)
    elif status.state == "completed" and not is_on_screen:
        terminal.result(views.answer(status))
    with suppress(OutlastError, Outage):  # A task that never began has no files, and its error is shown.
        await workspace.summarise(services.client, task)
    raise typer.Exit(exit_code(status))


def exit_code(status: Status) -> Exit:
    return {"completed": Exit.OK, "cancelled": Exit.CANCELLED}.get(status.state, Exit.FAILED)
