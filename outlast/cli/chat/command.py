"""The command `chat`: its options, the worker that it needs, and what it prints at the start and the end."""

from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from outlast.cli import checkout, options, terminal
from outlast.cli.chat.thread import Bookmark, Thread
from outlast.cli.new_task import LocalTask, NewTaskOptions, exists
from outlast.cli.running import Work
from outlast.cli.stack import Services, connected
from outlast.core.error_kinds import BAD_INPUT
from outlast.core.errors import Error, OutlastError


def chat(
    given: NewTaskOptions,
    general: options.GeneralOptions,
    limits: options.LimitOptions,
    app: options.AppToServe = None,
    returning: Annotated[
        bool, Option("--continue", "-c", help="Return to this directory's last chat.")
    ] = False,
) -> Work:
    """Work with an agent on the current checkout, in a conversation. Needs nothing else to be running.

    The agent works on a copy. Each turn takes your edits to it, and /apply brings its changes to you.
    """
    if not terminal.has_a_person() or terminal.err.is_dumb_terminal:
        raise OutlastError(BAD_INPUT, "`chat` needs a terminal; in a script, use `outlast run`")
    has_prompt = given.prompt is not None or given.prompt_file is not None
    prompt = options.prompt(given.prompt, given.prompt_file) if has_prompt else None
    attaching = given if given.files or given.git else replace(given, files=[str(_here())])
    new = LocalTask(attaching, limits, general, app)

    async def work() -> None:
        from outlast.cli.chat.session import ChatSession

        with connected(may_serve=True) as services:
            bookmark = await _bookmark(services, given, new.directory, returning)
            if bookmark.task:
                new.forget_id()
            served = await new.app_to_serve(services, bookmark.task, lasts=True)

            async def start(text: str) -> str:
                services.refresh_app()  # A host may have been allowed or withdrawn since the chat began.
                return await new.start(services, text, attended=app is None, has_bar=False)

            thread = Thread(services.client, new.directory, bookmark, start, limits.parse())
            try:
                async with services.working(served, bookmark.task, given.agent):
                    _greet(new.directory, bookmark)
                    await ChatSession(services, thread, new.hosts_directory).run(prompt)
            finally:
                with suppress(OSError, Error):  # The terminal may be what has gone.
                    await _say_goodbye(services, thread)

    return work()


def _here() -> Path:
    here = Path.cwd()
    if Path.home().resolve().is_relative_to(here):
        message = "Start `chat` in a project, or name one with --file: here it would attach your whole home"
        raise OutlastError(BAD_INPUT, message)
    return checkout.root(here) or here


async def _bookmark(services: Services, given: NewTaskOptions, directory: Path, returning: bool) -> Bookmark:
    last = Bookmark.load(services.client.settings.home, directory)
    if await exists(services, given.id):
        assert given.id
        attached = [path for path in (await services.client.attached(given.id)).values() if path.is_dir()]
        if attached and directory not in attached and not attached[1:]:
            raise OutlastError(BAD_INPUT, f"Task {given.id} is about {attached[0]}; start `chat` there")
        bookmark = last if last.task == given.id and last.rewound_to is None else Bookmark(task=given.id)
    elif not returning:
        return Bookmark()
    elif given.id:
        raise OutlastError("unknown_task", f"There is no task {given.id}")
    elif not (last.task or last.draft):
        raise OutlastError("no_chat", f"There has been no chat about {directory}; `outlast chat` starts one")
    elif last.task and not await exists(services, last.task):
        raise OutlastError("no_chat", f"The last chat's task, {last.task}, is not in the store")
    else:
        bookmark = last
    for field in fields(given) if bookmark.task else ():
        if field.name not in ("id", "prompt", "prompt_file", "files") and (
            getattr(given, field.name) != field.default
        ):
            flag = {"mounts": "mount", "labels": "label"}.get(field.name, field.name).replace("_", "-")
            raise OutlastError(BAD_INPUT, f"--{flag} is for a new task, and {bookmark.task} has begun")
    return bookmark


def _greet(directory: Path, bookmark: Bookmark) -> None:
    from outlast.cli.chat.slash import tell

    tell(f"Outlast, on a copy of {directory}", "bold")
    tell(f"Back in {bookmark.task}." if bookmark.task else "Your files change only when you /apply.", "dim")


async def _say_goodbye(services: Services, thread: Thread) -> None:
    if not (task := thread.bookmark.task):
        return
    status = await services.client.status(task)
    if status.ended or thread.bookmark.rewound_to is not None:
        fate = "is saved, and nothing is running"
    elif status.approvals or status.question or status.state == "paused":
        fate = "is saved, and waits for you"
    elif not services.runs_worker and await services.has_worker(task):
        fate = "goes on without you"
    elif services.server:
        fate = "is saved, and takes no further step until you return. A command under way runs to its end"
    else:
        fate = "is saved, and goes on when a worker takes it"
    again = "outlast chat --continue"
    if thread.directory != (checkout.root(Path.cwd()) or Path.cwd()):
        again = terminal.command("chat", options=["--continue", "--file", str(thread.directory)])
    terminal.note("")
    terminal.note(f"Task {task} {fate}.")
    terminal.note(f"Come back with: {again}")
