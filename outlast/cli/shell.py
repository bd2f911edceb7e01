"""`outlast shell`: a throwaway sandbox with a step's files."""

import asyncio
import codecs
import os
import signal
import sys
import tty
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, TextIO

import typer
from typer import Argument, Option

from outlast.cli import options, terminal
from outlast.cli.apps import load_app, project_of
from outlast.cli.stack import new_client, warnings_only
from outlast.core.errors import Outage
from outlast.core.projects import Project

if TYPE_CHECKING:
    from outlast.agents.agent import Agent
    from outlast.agents.app import App
    from outlast.client import Client
    from outlast.sandboxes.terminal import Terminal
    from outlast.storage.checkpoints.checkpoint import Checkpoint

AppOfSandbox = Annotated[
    str | None, Option("--app", metavar="APP", help="The task's app, which says how to set the sandbox up.")
]


async def shell(
    task: options.Task,
    command: Annotated[
        list[str] | None, Argument(metavar="[-- COMMAND]", help="What to run. By default, a shell.")
    ] = None,
    step: Annotated[int | None, Option(metavar="N", help="As of this step. By default, the last.")] = None,
    app: AppOfSandbox = None,
) -> None:
    """Open a throwaway sandbox with a task's files. The task is not changed.

    Exits with the command's exit code.
    """
    from outlast.client import stored

    sandboxes = StepSandboxes(new_client(), task, app)
    step = stored.checkpoint_at(sandboxes.task_store, step).step
    is_interactive = not command and terminal.has_a_person() and sys.stdout.isatty()
    with warnings_only():
        async with sandboxes.open(step) as remote:
            if is_interactive:
                terminal.note(f"{task} at step {step}. Nothing here is kept.", "bold")
            code = await _attach(remote, argv(command or []), is_interactive)
    raise typer.Exit(code)


def argv(command: list[str]) -> list[str]:
    """A single argument with spaces is a script, as for ssh. Several are a program and its arguments."""
    return ["bash", "-c", *command] if len(command) == 1 and " " in command[0] else command


class StepSandboxes:
    """Makes throwaway sandboxes for a task's steps, set up as its app says."""

    def __init__(self, client: "Client", task: str, source: str | None) -> None:
        from outlast.storage.checkpoints.task_store import TaskStore

        self.task_store = TaskStore(client.store, task)
        self._client, self._source = client, source

    @asynccontextmanager
    async def open(self, step: int) -> AsyncIterator["Terminal"]:
        from outlast.engine.sandboxes.throwaway import throwaway_sandbox
        from outlast.storage.checkpoints import loaded

        client, head = self._client, loaded.without_context(self.task_store, self.task_store.at(step))
        async with throwaway_sandbox(
            client.settings, client.snapshots, head, self._agent(head.checkpoint)
        ) as guest:
            yield guest.terminal()

    @cached_property
    def _app(self) -> "App":
        project = (
            Project.of_app(self._source) if self._source else project_of(self._client, self.task_store.task)
        )
        return load_app(project if project and project.can_be_loaded else Project.of_app(None))

    def _agent(self, checkpoint: "Checkpoint") -> "Agent":
        from outlast.agents.agent import Agent
        from outlast.engine.sandboxes.profile import profile_of

        name, used = checkpoint.state.agent, checkpoint.sandbox
        if self._source:
            return self._app.agent(name)
        agent = self._app.agents.get(name) or Agent(name)
        if used and used.profile != profile_of(agent, self._client.settings):
            terminal.warn("This sandbox may lack the image or the setup of the task's; --app gives its app")
        return agent


async def _attach(remote: "Terminal", command: list[str], is_interactive: bool) -> int:
    term = os.environ.get("TERM", "xterm") if is_interactive else None
    await remote.start(command, term, os.get_terminal_size() if is_interactive else os.terminal_size((0, 0)))
    with ExitStack() as stack:
        if is_interactive:
            stack.enter_context(terminal.keyboard_mode(tty.setraw))
            stack.callback(asyncio.create_task(_send_sizes(remote)).cancel)
        stack.callback(asyncio.create_task(_send_input(remote)).cancel)
        return await remote.wait(*(_writer(stream, is_interactive) for stream in (sys.stdout, sys.stderr)))


async def _send_input(remote: "Terminal") -> None:
    from outlast.agents.tools.threads import in_own_thread

    # Unbuffered, since a thread that still waits inside a buffer makes Python abort on exit.
    stdin = sys.stdin and getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    with suppress(Outage, OSError):  # The command has ended, or does not read.
        while stdin and (data := await in_own_thread(stdin.read, 2**16)):
            await remote.write(data)
        await remote.end_input()


async def _send_sizes(remote: "Terminal") -> None:
    resized = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, resized.set)
    with suppress(Outage):
        while await resized.wait():
            resized.clear()
            await remote.resize(os.get_terminal_size())


def _writer(stream: TextIO, is_interactive: bool) -> Callable[[bytes], None]:
    """A pipe gets the exact bytes. Only an interactive shell may drive the terminal."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def write(data: bytes) -> None:
        if stream.isatty() and not is_interactive:
            data = terminal.prose(decoder.decode(data)).encode()
        stream.buffer.write(data)
        stream.flush()

    return write
