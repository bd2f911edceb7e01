"""Django team: a lead splits a change among three coders, who work side by side on forks of its files."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from script import PROMPT, SCRIPT
from typer import Argument, Exit, Option

from outlast import Agent, Local, Manifest, running, tool
from outlast.cli import program

CHECK = Path(__file__).parent / "check.py"


@tool(needs_approval=True)
def open_ticket(title: str) -> str:
    """Report a problem that lies outside your own part."""
    with Path("tickets.txt").open("a") as tickets:
        print(title, file=tickets)
    return "The ticket is open."


coder = Agent(
    "coder",
    "Make the one change that you are given to Django, which is in repo/. Try it before you answer.",
    description="Makes one small change, and tries it.",
    tools=[open_ticket],
)
lead = Agent(
    "lead",
    "Give each change to a coder, all in one reply. Then resolve any conflict, so that every change works.",
    subagents=[coder],
    verify="PYTHONPATH=repo:repo/vendor python3 -B check.py",
    protect=["/check.py"],
)


def download_django(target: Path) -> Path:
    """With the two packages that it imports, since the sandbox has no network."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", str(target)]
    subprocess.run([*install, "django==4.1", "asgiref==3.5.2", "sqlparse==0.4.4"], check=True)
    return target


async def main(
    source: Annotated[Path | None, Argument(help="Django 4.1's source. By default, pip fetches it.")] = None,
    id: Annotated[str | None, Option(help="Give it again to go on with that task.")] = None,
    scripted: Annotated[bool, Option("--scripted", help="Use the scripted model.")] = False,
) -> None:
    """Have the team add three options to django.utils.text."""
    if scripted:
        print("Scripted model: its replies are written in script.py. All else is real.")
    async with running(lead, task_queue="django-team", script=SCRIPT if scripted else None) as client:
        with TemporaryDirectory() as scratch:
            files = {"repo": Local(source or download_django(Path(scratch))), "check.py": Local(CHECK)}
            task = await client.start(PROMPT, id=id, manifest=Manifest(files))
        print(f"Task {task}", flush=True)
        status = await program.follow(client, task)
    print(f"To see the change: outlast diff {task}")
    raise Exit(status.state != "completed")


if __name__ == "__main__":
    program.run(main)
