"""Commands that set a task going, or follow one."""

import asyncio
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from outlast.cli import options, terminal, workspace
from outlast.cli.follow import exit_code, follow
from outlast.cli.new_task import EXISTS, LocalTask, NewTask, NewTaskOptions, exists
from outlast.cli.running import Work
from outlast.cli.stack import Services, connected
from outlast.core.errors import OutlastError

if TYPE_CHECKING:
    from outlast.client import Update

FIRST_CHECKPOINT_WAIT_S = 5
RECENT_STEPS = 20


def start(given: NewTaskOptions, limits: options.LimitOptions, app: options.AppOfTask = None) -> Work:
    """Start a task, and print its id."""
    new, prompt = NewTask(given, limits), options.prompt(given.prompt, given.prompt_file)

    async def work() -> None:
        with connected() as services:
            await services.choose_project(app, given.agent)
            task = await new.start(services, prompt)
            await _wait_until_begun(services, task)
            terminal.result(task)

    return work()


def run(
    given: NewTaskOptions,
    general: options.GeneralOptions,
    limits: options.LimitOptions,
    app: options.AppToServe = None,
    as_json: Annotated[bool, Option("--json", help="Print the last status, not just the result.")] = False,
) -> Work:
    """Start a task and follow it. Needs nothing else to be running.

    Exits with 0 if the task completed, 1 if it failed and 3 if it was cancelled. Ctrl-C leaves it alone.
    """
    new, prompt = LocalTask(given, limits, general, app), options.prompt(given.prompt, given.prompt_file)

    async def work() -> None:
        with connected(may_serve=True) as services:
            served = await new.app_to_serve(services)
            async with services.working(served, given.id, given.agent):
                task = await new.start(services, prompt, attended=app is None and terminal.has_a_person())
                terminal.note(f"Task {task}", "bold")
                on_update = None if given.mounts else _say_if_checkout_is_not_attached
                await follow(
                    services, task, as_json=as_json, on_update=on_update, directory=new.hosts_directory
                )

    return work()


async def _say_if_checkout_is_not_attached(update: "Update") -> None:
    """Warn if a task that is run in a checkout has no files. Other coding agents work in the checkout."""
    if update.type == "step" and update.step == 0 and update.workspace == "empty":
        here = Path.cwd()
        if any(os.path.exists(directory / ".git") for directory in (here, *here.parents)):
            terminal.warn(
                "Nothing is attached, so the agent cannot see this checkout; `--file .` attaches it."
            )


async def watch(
    task: options.Task,
    app: options.AppToServe = None,
    first: Annotated[
        int | None,
        Option("--from", metavar="STEP", min=0, help=f"By default, the last {RECENT_STEPS} steps are shown."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print each update as a line of JSON.")] = False,
) -> None:
    """Follow a task as `run` does, and carry it on if nothing else is running."""
    with connected() as services:
        status = await services.client.status(task)
        if first is None:
            first = 0 if as_json else max(status.step - RECENT_STEPS, 0)
        following = _print_updates if as_json else follow
        if status.ended:
            await following(services, task, from_step=first)
        else:
            async with services.working(app, task):
                await following(services, task, from_step=first)


async def resume(
    task: options.Task,
    message: Annotated[str | None, Argument(metavar="MESSAGE", help="What the agent reads first.")] = None,
    media: options.MediaFiles = None,
    message_id: Annotated[
        str | None, Option(metavar="ID", help="A message that is sent twice with one id is read once.")
    ] = None,
    agent: options.AgentName = None,
    app: options.AppToServe = None,
    sync: Annotated[
        bool, Option("--sync", help="First merge in what you have changed in the directory.")
    ] = False,
    watch: Annotated[bool, Option("--watch", help="Follow the task, as `run` does.")] = False,
    *,
    limit_options: options.LimitOptions,
) -> None:
    """Go on with a paused or ended task, from its last checkpoint.

    With nothing configured and no worker running, it serves and follows the task itself.
    """
    limits = limit_options.parse()
    with connected() as services:
        client, before = services.client, await services.client.status(task)
        is_idle = before.state == "completed" and not (message or media) and agent in (None, before.agent)
        if is_idle and not (sync and await client.unsynced(task)):
            raise OutlastError("task_ended", f"Task {task} is completed; give it a message to go on with")
        if not sync:
            await workspace.note_if_moved_on(client, task)
        if watch or app or (services.server and not await services.has_worker(task)):
            async with services.working(app, task, agent):
                project = client.settings.project
                await client.resume(
                    task,
                    message,
                    media=media or [],
                    message_id=message_id,
                    limits=limits,
                    agent=agent,
                    project=project,
                    sync=sync,
                )
                await follow(services, task, from_step=before.step + 1 if before.agent else 0)
        else:
            await client.resume(
                task, message, media=media or [], message_id=message_id, limits=limits, agent=agent, sync=sync
            )
            if before.ended:
                await _wait_until_begun(services, task, after=before.step if before.agent else -1)
            else:
                await services.warn_if_no_worker(task)
            terminal.note(f"Resumed {task}.")


async def fork(
    task: options.Task,
    step: Annotated[int, Option(metavar="N", help="The step whose conversation and files it starts with.")],
    say: Annotated[str | None, Option(metavar="TEXT", help="What the agent reads first.")] = None,
    media: options.MediaFiles = None,
    app: options.AppOfTask = None,
    agent: options.AgentName = None,
    model: Annotated[
        str | None, Option("--model", metavar="NAME", help="Another model of the agent's server.")
    ] = None,
    id: options.NewId = None,
    verify: options.Verify = None,
    attempts: options.Attempts = 1,
    *,
    limit_options: options.LimitOptions,
) -> None:
    """Start a new task from a step of another, and print its id."""
    limits = limit_options.parse()
    with connected() as services:
        existed = await exists(services, id)
        if app:
            await services.choose_project(app, agent)
        project = services.client.settings.project
        new = await services.client.fork(
            task,
            step,
            say=say,
            media=media or [],
            agent=agent,
            id=id,
            limits=limits,
            verify=verify,
            attempts=attempts,
            project=project,
            model=model,
        )
        if existed:
            terminal.note(EXISTS.format(new))
        await _wait_until_begun(services, new, after=step)
        terminal.result(new)


async def _wait_until_begun(services: Services, task: str, after: int = -1) -> None:
    """Wait briefly for the first checkpoint, since only a worker can tell that an agent or key is missing."""
    if not (await services.client.status(task)).ended and await services.warn_if_no_worker(task):
        return
    deadline = time.monotonic() + FIRST_CHECKPOINT_WAIT_S
    while time.monotonic() < deadline:
        status = await services.client.status(task)
        if status.agent and status.step > after:
            return
        if status.error:
            raise OutlastError(status.error.kind, f"Task {task} could not begin: {status.error.message}")
        if status.ended:
            return
        await asyncio.sleep(0.05)
    terminal.warn(f"No worker has begun the task yet; see `{terminal.command('status', task)}`")


async def _print_updates(services: Services, task: str, from_step: int) -> None:
    async for update in services.client.watch(task, from_step=from_step):
        terminal.result_json(update, indent=None)
        if update.type == "status" and update.status.ended:
            raise typer.Exit(exit_code(update.status))
