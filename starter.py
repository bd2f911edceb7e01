"""The command line: `python starter.py …`, installed as `outlast`."""

import gc
import io
import sys

import typer

from outlast.cli import (
    batch,
    bisect,
    checkout,
    demo,
    doctor,
    reading,
    services,
    shell,
    starting,
    steering,
    upkeep,
    workspace,
)
from outlast.cli.chat.command import chat
from outlast.cli.running import Command, as_command

COMMANDS: dict[str, dict[str, Command]] = {
    "Run tasks": {
        "chat": chat,
        "run": starting.run,
        "start": starting.start,
        "batch": batch.batch,
        "demo": demo.demo,
    },
    "Look at them": {
        "list": reading.list_tasks,
        "status": reading.status,
        "watch": starting.watch,
        "log": reading.log,
        "request": reading.request,
        "shell": shell.shell,
        "bisect": bisect.bisect,
        "diff": workspace.diff,
        "apply": workspace.apply,
        "files": workspace.files,
    },
    "Decide": {
        "approvals": reading.approvals,
        "approve": steering.approve,
        "reject": steering.reject,
        "hosts": checkout.hosts,
    },
    "Steer": {
        "say": steering.say,
        "send": steering.send,
        "pause": steering.pause,
        "resume": starting.resume,
        "cancel": steering.cancel,
        "fork": starting.fork,
    },
    "Operate": {
        "dev": services.dev,
        "worker": services.worker,
        "serve": services.serve,
        "doctor": doctor.doctor,
        "check": upkeep.check,
        "gc": upkeep.gc,
        "delete": upkeep.delete,
        "usage": upkeep.usage,
    },
}

app = typer.Typer(
    name="outlast",
    help="Durable AI agent tasks: the conversation and the files are committed together at every step.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for section, commands in COMMANDS.items():
    for name, function in commands.items():
        app.command(name, rich_help_panel=section)(as_command(function))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="outlast")
    finally:
        gc.freeze()  # Spares the exit a pass over all that was imported, which is a tenth of a short command.


if __name__ == "__main__":
    main()
