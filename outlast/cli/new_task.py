"""A task that `start`, `run` or `chat` is about to start, from the command's options."""

import asyncio
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from outlast.cli import checkout, options, terminal
from outlast.cli.apps import project_of
from outlast.cli.running import OptionGroup
from outlast.cli.stack import Services
from outlast.cli.uploads import upload_progress
from outlast.core.error_kinds import UNKNOWN_TASK
from outlast.core.errors import OutlastError
from outlast.core.projects import is_general

EXISTS = "Task {} exists already, so nothing new is started."


@dataclass(frozen=True)
class NewTaskOptions(OptionGroup):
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
    """A task to start. Making one checks its options, before any service is started."""

    def __init__(self, given: NewTaskOptions, limits: options.LimitOptions) -> None:
        self._given = given
        self._limits = limits.parse()
        self._labels = options.labels(given.labels)
        self._context = None if given.context is None else options.json_value("--context", given.context)
        if given.git_ref and not given.git:
            raise OutlastError("bad_input", "--git-ref needs --git")
        ref = {"ref": given.git_ref} if given.git_ref else {}
        self._git = None if given.git is None else {"url": given.git, **ref}

    async def start(
        self, services: Services, prompt: str, *, attended: bool = False, has_bar: bool = True
    ) -> str:
        """`attended` tells the general agent that a person is there to answer its questions."""
        from outlast.agents.general import ATTENDED
        from outlast.manifests import Manifest
        from outlast.storage.checkpoints.task_store import TaskStore

        given = self._given
        existed = await exists(services, given.id)
        if existed and given.id:
            # The same command is the same request, whether or not it is typed at a terminal.
            earlier = await asyncio.to_thread(TaskStore(services.client.store, given.id).request)
            attended = earlier is not None and earlier.context == ATTENDED
        with upload_progress(has_bar) as progress:
            task = await services.client.start(
                prompt,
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
            terminal.note(EXISTS.format(task))
        self.forget_id()
        return task

    def forget_id(self) -> None:
        """A chat may go on to start another task, which needs an id of its own."""
        self._given = replace(self._given, id=None)


class LocalTask(NewTask):
    """A task of `run` or `chat`. They may serve its agent, and take defaults from attached directories."""

    def __init__(
        self,
        given: NewTaskOptions,
        limits: options.LimitOptions,
        general: options.GeneralOptions,
        app: str | None,
    ) -> None:
        from outlast.manifests import Local, Manifest

        entries = Manifest.of_files(given.files or []).entries
        attached = {name: Path(entry.path) for name, entry in entries.items() if isinstance(entry, Local)}
        self._defaults = checkout.Defaults.read(attached)
        verify = self._defaults.verify if given.verify is None else given.verify or None
        super().__init__(replace(given, verify=verify), limits)
        self._app, self._source = app, general.app_source(app)
        self._flags: dict[str, Any] = json.loads(self._source) if self._source and not app else {}
        self.directory = checkout.directory_of(attached.values())
        self.hosts_directory = None if self._flags.get("network") is False else self.directory
        """The directory whose always-allowed hosts the task gets. None with `--network off`."""

    async def app_to_serve(
        self, services: Services, task: str | None = None, *, lasts: bool = False
    ) -> str | None:
        """The source for `Services.working`. `task` is one that has begun, if the command returns to it.

        A command that `lasts` may start more tasks, and the person may allow a first host before then.
        """
        from outlast.agents.allowed_hosts import AllowedHosts

        given, flags = self._given, self._flags
        if flags and not services.server:
            raise OutlastError(
                "bad_input",
                "With TEMPORAL_ADDRESS set, this command starts no worker for the general agent: "
                f"give --{next(iter(flags))} to `outlast worker`",
            )
        task = task or (given.id if await exists(services, given.id) else None)
        if task and not flags:
            return self._app
        of_file = {"prepare": self._defaults.prepare, "protect": self._defaults.protect}
        added: dict[str, Any] = {
            name: value for name, value in of_file.items() if value and name not in flags
        }
        if (
            self._app
            or not services.server
            or (not flags and await services.project_with_worker(given.agent))
        ):
            if added:
                terminal.warn(
                    f"{checkout.FILE}'s {' and '.join(added)} will not be used: only the general agent that "
                    "this command serves takes them. Other agents have their own."
                )
            return self._app
        if task and await self._is_served_as_asked(services, task):
            return None
        if given.git:  # Whoever starts the general agent may say what it clones.
            added["cloneable"] = [*flags.get("cloneable", ()), given.git]
        if self.hosts_directory and (lasts or AllowedHosts(services.client.settings.home).of(self.directory)):
            added["hosts_of"] = str(self.directory)
        return json.dumps(flags | added) if added else self._source

    async def _is_served_as_asked(self, services: Services, task: str) -> bool:
        """Whether the task's project already has the options that were given on the command line.

        The task then keeps that project, even if `outlast.toml` has changed since it began.
        """
        project = await asyncio.to_thread(project_of, services.client, task)
        theirs = (
            json.loads(project.source) if project and project.source and is_general(project.source) else {}
        )
        return all(theirs.get(name) == value for name, value in self._flags.items())


async def exists(services: Services, task: str | None) -> bool:
    if task is None:
        return False
    await services.client.temporal()
    try:
        await services.client.status(task)
    except OutlastError as error:
        if error.kind == UNKNOWN_TASK:
            return False
        raise
    return True
