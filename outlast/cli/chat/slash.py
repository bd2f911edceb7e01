"""The commands that begin with a slash."""

import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from rich.text import Text

from outlast.cli import views, workspace
from outlast.cli.chat.thread import Bookmark, Thread
from outlast.cli.terminal import block, count, err, line, show
from outlast.core.error_kinds import BAD_INPUT
from outlast.core.errors import OutlastError

KEYS = {
    "Enter": "Send. While the agent works, it reads your message before its next reply.",
    "Esc": "Interrupt the reply or the command.",
    "Ctrl-J": "Begin a new line.",
    "Ctrl-D": "Leave.",
}


class Chat(Protocol):
    thread: Thread

    async def turn_to(self, bookmark: Bookmark) -> None: ...

    def leave(self) -> None: ...


def tell(text: str, style: str = "") -> None:
    show(err, block(err, "     ", text, style, words=True))


async def _diff(chat: Chat, _: str) -> None:
    thread = chat.thread
    if changes := await thread.client.unapplied(thread.task, step=thread.bookmark.step):
        show(err, views.edits(err, changes))
    else:
        tell("There is nothing to apply.", "dim")


async def _apply(chat: Chat, how: str, undo: bool = False) -> None:
    from outlast.client import ApplyConflict

    def name(path: Path) -> str:
        return str(path.relative_to(thread.directory) if path.is_relative_to(thread.directory) else path)

    thread = chat.thread
    step = None if undo else thread.bookmark.step
    try:
        applied = await thread.client.apply(
            thread.task, step=step, markers=how == "markers", force=how == "force", undo=undo
        )
    except ApplyConflict as error:
        for path, why in error.conflicts.items():
            tell(f"conflict {name(path)}: {why}", "red")
        ways = "/undo markers" if undo else "Send a message, and the agent resolves them. /apply markers"
        tell(f"Nothing was changed. {ways} leaves them to your editor.")
        return
    show(err, (line((f"     {file.change:<9}", "dim"), name(file.path)) for file in applied.files))
    for warning in workspace.applied_warnings(applied):
        tell(warning.replace("--force", "/apply force"), "yellow")
    for conflict in applied.conflicts:
        tell(f"conflict {name(conflict.path)}: {conflict.reason}", "red")
    if applied.conflicts:
        tell("The rest was applied. Resolve these conflicts yourself.")
    elif undo:
        tell("The last apply is taken back. The task still has its changes.", "dim")
    elif applied.files:
        tell(f"Applied to {count(len(applied.files), 'file')}. /undo takes it back.", "dim")
    elif not applied.withheld:
        tell("There is nothing to apply.", "dim")


async def _undo(chat: Chat, how: str) -> None:
    await _apply(chat, how, undo=True)


async def _rewind(chat: Chat, which: str) -> None:
    thread = chat.thread
    if not (turns := await thread.turns()):
        raise OutlastError(BAD_INPUT, "There is no earlier turn")
    if not which:
        for number, turn in enumerate(turns, 1):
            row = line((f"     {number}. ", "bold yellow"), " ".join(turn.text.split()))
            row.truncate(err.width, overflow="ellipsis")
            show(err, [row])
        tell("/rewind N goes back to just before that turn, with the files of that time.", "dim")
        return
    if not 1 <= int(which) <= len(turns):
        raise OutlastError(BAD_INPUT, f"Give a turn from 1 to {len(turns)}; /rewind lists them")
    turn = turns[int(which) - 1]
    await chat.turn_to(Bookmark(task=thread.task, rewound_to=turn.step, draft=turn.text))
    tell(f"Back to before turn {int(which)}. The later turns stay in {thread.task}.")
    if await thread.client.unapplied(thread.task, step=thread.bookmark.step):
        tell("Your own files are as they were. /apply takes them to this point too.", "yellow")
        if turn.step == 0:
            tell("Do that first, since a first turn starts from your own files.", "yellow")


async def _cost(chat: Chat, _: str) -> None:
    used = (await chat.thread.client.status(chat.thread.task)).usage
    tell(views.usage(used) + (". The cost is unknown: a model has no prices." if used.cost is None else ""))


async def _new(chat: Chat, _: str) -> None:
    before = chat.thread.task
    await chat.turn_to(Bookmark())
    tell(f"Your next message starts a new task. `outlast chat --id {before}` returns to this one.")


async def _help(chat: Chat, _: str) -> None:
    for name, does in (*((f"/{name}", each.does) for name, each in COMMANDS.items()), *KEYS.items()):
        first, *rest = block(err, " " * 14, does, words=True)
        show(err, [Text.assemble((f"     {name:<9}", "bold"), first[14:]), *rest])


async def _quit(chat: Chat, _: str) -> None:
    chat.leave()


class Command(NamedTuple):
    run: Callable[[Chat, str], Awaitable[None]]
    does: str
    takes: str = ""
    """A pattern for the argument that it may have."""
    usage: str = ""


COMMANDS = {
    "diff": Command(_diff, "Show the changes that your files do not have yet."),
    "apply": Command(_apply, "Merge them into your files.", "markers|force", "[markers|force]"),
    "undo": Command(_undo, "Take the last apply back.", "markers|force", "[markers|force]"),
    "rewind": Command(_rewind, "Go back to an earlier turn, with its files.", "[0-9]{1,6}", "[TURN]"),
    "cost": Command(_cost, "Show what the task has used."),
    "new": Command(_new, "Start another task."),
    "help": Command(_help, "List the commands and the keys."),
    "quit": Command(_quit, "Leave. `outlast chat --continue` comes back."),
}


def is_command(text: str) -> bool:
    """A command has one line. A path such as /tmp/x, or a space before the slash, makes a message."""
    return re.fullmatch(r"/[A-Za-z]*( .*)?", text.rstrip()) is not None


def beginning_with(text: str) -> list[str]:
    """The names of the commands that the text may be the start of."""
    return [name for name in COMMANDS if f"/{name}".startswith(text)] if text else []


def parse(text: str) -> tuple[Command, str]:
    """The command and its argument. A name cannot be shortened, since some commands change files."""
    name, *words = text.split()
    name = {"/": "help", "/exit": "quit"}.get(name, name[1:].lower())
    if not (command := COMMANDS.get(name)):
        message = f"There is no command /{name}; /help lists them. To send this text, put a space before it"
        raise OutlastError(BAD_INPUT, message)
    if (argument := " ".join(words)) and not re.fullmatch(command.takes, argument):
        raise OutlastError(BAD_INPUT, f"Write it as /{name} {command.usage}".rstrip())
    return command, argument
