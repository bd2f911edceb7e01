"""`outlast batch`."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from outlast.cli import options, terminal
from outlast.cli.apps import reloading
from outlast.cli.running import Exit
from outlast.cli.stack import Services, connected, new_client
from outlast.core.contracts import Status
from outlast.core.errors import Outage, OutlastError
from outlast.core.jsonl import BadLines
from outlast.core.projects import Project

if TYPE_CHECKING:
    from outlast.agents.reloading import ReloadingApp
    from outlast.client.batch import BatchTask, Result

LOOK_EVERY_S = 3

Concurrency = Annotated[int, Option("--concurrency", "-j", metavar="N", min=1, help="Tasks at once.")]
RetryFailed = Annotated[
    bool, Option("--retry-failed", help="Resume the tasks that failed, from their last checkpoints.")
]


async def batch(
    file: Annotated[Path, Argument(metavar="FILE", help='JSON Lines, each like {"prompt": "…"}.')],
    app: options.AppToServe = None,
    concurrency: Concurrency = 4,
    retry_failed: RetryFailed = False,
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="Tells this batch from others. By default, the file's path."),
    ] = None,
    check: Annotated[bool, Option("--check", help="Print the tasks and their ids, and start none.")] = False,
) -> None:
    """Run a file of tasks, and print a line of JSON for each. Run again, it picks up where it was.

    Exits with 0 if all completed, 1 if some did not, and 2 if a line is bad.
    """
    from outlast.client.batch import read_batch

    try:
        loaded = await _own_app(app)
        tasks = read_batch(file, name=name, agents=loaded.app.agents if loaded else None)
        if check:
            for task in tasks:
                terminal.result_json(_as_json(task), indent=None)
            return
        unprinted, results = deque(tasks), dict[str, "Result"]()

        def print_in_order(result: "Result") -> None:
            results[result.id] = result
            while unprinted and unprinted[0].id in results:
                terminal.result_json(results[unprinted.popleft().id], indent=None)

        with connected(may_serve=True) as services:
            # Without an app, forks go on in the project of the task that they come from.
            origin = None if app else next((task.fork.task for task in tasks if task.fork), None)
            async with services.working(
                app, await _first_unfinished(services, tasks) or origin, loaded=loaded
            ):
                if services.server or app:
                    await _wait_for_worker(services)
                await follow_batch(services, tasks, concurrency, retry_failed, print_in_order)
    except BadLines as error:
        for problem in error.problems:
            terminal.complain(f"{file}, {problem}")
        terminal.note("Nothing was started.")
        raise typer.Exit(Exit.REFUSED) from None
    if any(result.state != "completed" for result in results.values()):
        raise typer.Exit(Exit.FAILED)


async def follow_batch(
    services: Services,
    tasks: Sequence["BatchTask"],
    concurrency: int,
    retry_failed: bool,
    on_result: Callable[["Result"], object] = lambda result: None,
) -> list["Result"]:
    """Run the batch, with a progress bar on a terminal and a line for each task elsewhere."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from outlast.client.batch import run_batch

    states: Counter[str] = Counter()
    at_work: set[str] = set()
    progress = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
        console=terminal.err,
        disable=not terminal.err.is_terminal,
        redirect_stdout=terminal.stdout().isatty(),
        transient=True,
    )
    bar = progress.add_task("", total=len(tasks))

    def tally() -> str:
        return ", ".join(f"{number:,} {state}" for state, number in sorted(states.items()))

    def report(result: "Result") -> None:
        states[result.state] += 1
        at_work.discard(result.id)
        progress.update(bar, advance=1, description=tally())
        if result.state != "completed" or progress.disable:
            cause = f": {result.error.message} ({result.error.kind})" if result.error else ""
            reused = " in an earlier run" if result.reused else ""
            terminal.note(f"[{states.total()}/{len(tasks)}] {result.id} {result.state}{reused}{cause}")
        on_result(result)

    looking = asyncio.create_task(_say_what_waits(services, at_work))
    try:
        with progress:
            results = await run_batch(
                services.client,
                tasks,
                concurrency=concurrency,
                retry_failed=retry_failed,
                on_start=lambda task: at_work.add(task.id),
                on_result=report,
            )
    except asyncio.CancelledError:
        with suppress(OSError):
            terminal.note("The batch is left as it is. The same command goes on with it.")
        raise
    finally:
        looking.cancel()
    terminal.note(tally() + ("; --retry-failed resumes what failed" if states["failed"] else ""), "bold")
    _say_what_was_reused(results)
    return results


def _say_what_was_reused(results: Sequence["Result"]) -> None:
    if not (reused := [result for result in results if result.reused]):
        return
    text = f"Reused {terminal.count(len(reused), 'result')} from an earlier run."
    if changed := sum(result.agent_changed is True for result in reused):
        terminal.warn(
            f"{text} The agent has changed since {changed:,} of them started. "
            "To run those again, give the batch a new --name, and a new `id` to each line that has one."
        )
    elif any(result.agent_changed is None for result in reused):
        terminal.note(f"{text} Whether the agent has changed since is not known.")
    else:
        terminal.note(f"{text} The agent is the same as then.")


async def _say_what_waits(services: Services, at_work: Collection[str]) -> None:
    """Warn once of each thing that holds a task up, so that a batch never stands still in silence."""
    said: set[str] = set()
    while True:
        await asyncio.sleep(LOOK_EVERY_S)
        with suppress(Outage, OutlastError):
            news = []
            if not await services.has_worker():
                news.append("No worker serves the batch: start one, or pass --app")
            for task in list(at_work):
                with suppress(OutlastError):  # Its files may still be on their way.
                    news += _waits_for(await services.client.status(task))
            for text in news:
                if text not in said:
                    said.add(text)
                    terminal.warn(text)


def _waits_for(status: Status) -> Iterator[str]:
    task = status.id
    for approval in status.approvals:
        yield f"{task} waits for approval {approval.id}: see `{terminal.command('status', task)}`"
    if status.awaiting_input:
        yield f"{task} waits for a message: {terminal.command('say', task, 'TEXT')}"
    if status.state == "paused":
        yield f"{task} is paused: {terminal.command('resume', task)}"
    if status.retrying:
        yield f"{task} is retrying: {status.retrying.why}"


async def _wait_for_worker(services: Services) -> None:
    """The batch asks the workers about their agents, and Temporal takes a moment to list a new worker."""
    with suppress(TimeoutError):
        async with asyncio.timeout(LOOK_EVERY_S):
            while not await services.has_worker():
                await asyncio.sleep(0.02)


async def _own_app(app: str | None) -> "ReloadingApp | None":
    """The app that will serve the batch, unless it is another process's."""
    from outlast.temporal import embedded, rpc

    if app is None and rpc.is_configured():
        return None
    if app is None and embedded.running(new_client().settings.home):
        with connected() as services:
            if await services.project_with_worker():
                return None
    return reloading(Project.of_app(app))


async def _first_unfinished(services: Services, tasks: Sequence["BatchTask"]) -> str | None:
    """The first task that is still open. A batch that is run again goes on in that task's project."""
    unfinished = {row.summary.id for row in await services.client.index.open()}
    return next((task.id for task in tasks if task.id in unfinished), None)


def _as_json(task: "BatchTask") -> dict[str, object]:
    files = list(task.manifest.entries) if task.manifest else []
    limits = task.limits.model_dump(exclude_none=True)
    fields = {"id": task.id, "prompt": task.prompt, "agent": task.agent, "verify": task.verify}
    origin = {"fork": task.fork.task, "step": task.fork.step, "model": task.model} if task.fork else {}
    shown = {**fields, **origin, "files": files, "limits": limits}
    return {name: value for name, value in shown.items() if value or value == 0}
