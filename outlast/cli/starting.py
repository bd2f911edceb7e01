"""Commands that set a task going, or follow one."""

import asyncio
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from outlast.cli import options, terminal, workspace
from outlast.cli.follow import exit_code, follow
from outlast.cli.running import OptionGroup, Work
from outlast.cli.stack import Services, connected
from outlast.cli.uploads import upload_progress
from outlast.core.error_kinds import UNKNOWN_TASK
from outlast.core.errors import OutlastError

if TYPE_CHECKING:
    from outlast.client import Update

FIRST_CHECKPOINT_WAIT_S = 5
RECENT_STEPS = 20
_EXISTS = "Task {} exists already, so nothing new is started."


@dataclass(frozen=True)
class TaskOptions(OptionGroup):
    """What every command that starts a task from a prompt takes."""

    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="What to do. With -, it is read from stdin.")
    ] = None
    prompt_file: Annotated[Path | None, Option(metavar="PATH", help="Read the prompt from this file.")] = None
    agent: options.AgentName = None
    id: options.NewId = None
    files: Annotated[
        list[str] | None,
        Option(
            "--file", metavar="PATH", help="Copy a file or directory to /workspace/<its name>. Repeatable."
        ),
    ] = None
    include: Annotated[
        list[str] | None,
        Option(
            "--include",
            metavar="PATH",
            help="Attach a path that would be left out, such as .env. Repeatable.",
        ),
    ] = None
    media: options.MediaFiles = None
    mounts: Annotated[
        list[str] | None,
        Option("--mount", metavar="PATH", help="Mount a directory there, read-only, from the S3 store."),
    ] = None
    git: Annotated[
        str | None, Option(metavar="URL", help="Have the worker clone a repository to /workspace/<its name>.")
    ] = None
    git_ref: Annotated[str | None, Option(metavar="REF", help="The branch, tag or commit to clone.")] = None
    context: Annotated[
        str | None, Option(metavar="JSON", help="What tools and instructions read as `ctx.context`.")
    ] = None
    verify: options.Verify = None
    attempts: options.Attempts = 1
    labels: options.Labels = None


class NewTask:
    """A task to start. Making one reads its prompt and checks its options, before any service is started."""

    def __init__(self, given: TaskOptions, limits: options.LimitOptions) -> None:
        self._given = given
        self._limits = limits.parse()
        self._prompt = options.prompt(given.prompt, given.prompt_file)
        self._labels = options.labels(given.labels)
        self._context = None if given.context is None else options.json_value("--context", given.context)
        if given.git_ref and not given.git:
            raise OutlastError("bad_input", "--git-ref needs --git")
        ref = {"ref": given.git_ref} if given.git_ref else {}
        self._git = None if given.git is None else {"url": given.git, **ref}

    async def start(self, stack: Services, *, attended: bool = False) -> str:
        """`attended` tells the general agent that a person is there to answer its questions."""
        from outlast.agents.general import ATTENDED
        from outlast.manifests import Manifest
        from outlast.storage.checkpoints.task_store import TaskStore

        given = self._given
        existed = await _exists(stack, given.id)
        if existed and given.id:
            # The same command is the same request, whether or not it is typed at a terminal.
            earlier = await asyncio.to_thread(TaskStore(stack.client.store, given.id).request)
            attended = earlier is not None and earlier.context == ATTENDED
        with upload_progress() as progress:
            task = await stack.client.start(
                self._prompt,
                agent=given.agent,
                id=given.id,
                files=given.files or [],
                include=given.include or [],
                media=given.media or [],
                manifest=Manifest.of_files(given.mounts, mount=True) if given.mounts else None,
                limits=self._limits,
                verify=given.verify,
                attempts=given.attempts,
                labels=self._labels,
                git=self._git,
                context=ATTENDED if attended and self._context is None else self._context,
                progress=progress,
                notice=terminal.note,
            )
        if existed:
            terminal.note(_EXISTS.format(task))
        return task


def start(given: TaskOptions, limits: options.LimitOptions, app: options.AppOfTask = None) -> Work:
    """Start a task, and print its id."""
    new = NewTask(given, limits)

    async def work() -> None:
        with connected() as stack:
            await stack.choose_project(app, given.agent)
            task = await new.start(stack)
            await _wait_until_begun(stack, task)
            terminal.result(task)

    return work()


def run(
    given: TaskOptions,
    general: options.GeneralOptions,
    limits: options.LimitOptions,
    app: options.AppToServe = None,
    as_json: Annotated[bool, Option("--json", help="Print the last status, not just the result.")] = False,
) -> Work:
    """Start a task and follow it. Needs nothing else to be running.

    Exits with 0 if the task completed, 1 if it failed and 3 if it was cancelled. Ctrl-C leaves it alone.
    """
    new, source = NewTask(given, limits), general.app_source(app)

    async def work() -> None:
        with connected(may_serve=True) as stack:
            if source != app and not stack.server:
                raise OutlastError(
                    "bad_input",
                    "With TEMPORAL_ADDRESS set, `run` starts no worker for the general agent: "
                    "give --model, --network, --prepare, --setup and --image to `outlast worker`",
                )
            served = source
            # Whoever starts the general agent may say what it clones. A running worker has its own list.
            may_serve_general = stack.server and not app
            if (
                given.git
                and may_serve_general
                and (source or not await stack.project_with_worker(given.agent))
            ):
                served = replace(general, cloneable=[*(general.cloneable or ()), given.git]).app_source(None)
            async with stack.working(served, given.id, given.agent):
                task = await new.start(stack, attended=app is None and terminal.has_a_person())
                terminal.note(f"Task {task}", "bold")
                on_update = None if given.mounts else _say_if_checkout_is_not_attached
                await follow(stack, task, as_json=as_json, on_update=on_update)

    return work()


async def _say_if_checkout_is_not_attached(update: "Update") -> None:
    """Other coding agents work in the current directory, so people expect that here too."""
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
    with connected() as stack:
        status = await stack.client.status(task)
        if first is None:
            first = 0 if as_json else max(status.step - RECENT_STEPS, 0)
        following = _print_updates if as_json else follow
        if status.ended:
            await following(stack, task, from_step=first)
        else:
            async with stack.working(app, task):
                await following(stack, task, from_step=first)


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
    with connected() as stack:
        client, before = stack.client, await stack.client.status(task)
        is_idle = before.state == "completed" and not (message or media) and agent in (None, before.agent)
        if is_idle and not (sync and await client.unsynced(task)):
            raise OutlastError("task_ended", f"Task {task} is completed; give it a message to go on with")
        if not sync:
            await workspace.note_if_moved_on(client, task)
        if watch or app or (stack.server and not await stack.has_worker(task)):
            async with stack.working(app, task, agent):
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
                await follow(stack, task, from_step=before.step + 1 if before.agent else 0)
        else:
            await client.resume(
                task, message, media=media or [], message_id=message_id, limits=limits, agent=agent, sync=sync
            )
            if before.ended:
                await _wait_until_begun(stack, task, after=before.step if before.agent else -1)
            else:
                await stack.warn_if_no_worker(task)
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
    with connected() as stack:
        existed = await _exists(stack, id)
        if app:
            await stack.choose_project(app, agent)
        project = stack.client.settings.project
        new = await stack.client.fork(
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
            terminal.note(_EXISTS.format(new))
        await _wait_until_begun(stack, new, after=step)
        terminal.result(new)


async def _exists(stack: Services, task: str | None) -> bool:
    if task is None:
        return False
    await stack.client.temporal()
    try:
        await stack.client.status(task)
    except OutlastError as error:
        if error.kind == UNKNOWN_TASK:
            return False
        raise
    return True


async def _wait_until_begun(stack: Services, task: str, after: int = -1) -> None:
    """Only a worker can tell that an agent or a key is missing, so give it a moment to."""
    if not (await stack.client.status(task)).ended and await stack.warn_if_no_worker(task):
        return
    deadline = time.monotonic() + FIRST_CHECKPOINT_WAIT_S
    while time.monotonic() < deadline:
        status = await stack.client.status(task)
        if status.agent and status.step > after:
            return
        if status.error:
            raise OutlastError(status.error.kind, f"Task {task} could not begin: {status.error.message}")
        if status.ended:
            return
        await asyncio.sleep(0.05)
    terminal.warn(f"No worker has begun the task yet; see `{terminal.command('status', task)}`")


async def _print_updates(stack: Services, task: str, from_step: int) -> None:
    async for update in stack.client.watch(task, from_step=from_step):
        terminal.result_json(update, indent=None)
        if update.type == "status" and update.status.ended:
            raise typer.Exit(exit_code(update.status))
