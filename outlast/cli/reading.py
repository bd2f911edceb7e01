"""Commands that tell about tasks."""

from typing import Annotated

from rich.text import Text
from typer import Option

from outlast.cli import options, views
from outlast.cli.conversation import Conversation
from outlast.cli.stack import connected, listing, new_client
from outlast.cli.terminal import line, note, out, result_json, show, table
from outlast.core.contracts import State
from outlast.core.errors import Outage


async def status(task: options.Task, as_json: options.Json = False) -> None:
    """Show a task's state, usage and sandbox, what it waits for, and its result."""
    try:
        now = await new_client().status(task)
    except Outage:
        now = None
    if now is None or not now.ended:
        with connected() as stack:
            now = now or await stack.client.status(task)
            if now.state == "running":
                await stack.warn_if_no_worker(task)
    if as_json:
        result_json(now)
    else:
        show(out, views.status(out, now))


async def list_tasks(
    state: Annotated[State | None, Option(help="Only tasks in this state.")] = None,
    agent: Annotated[str | None, Option(metavar="NAME", help="Only tasks with this agent at work.")] = None,
    limit: Annotated[int, Option(metavar="N", min=0, help="The most to show, or 0 for all.")] = 100,
    as_json: options.Json = False,
) -> None:
    """List tasks, newest first."""
    with listing() as client:
        tasks = await client.list(state=state, agent=agent, limit=limit + 1 if limit else None)
    if limit and len(tasks) > limit:
        del tasks[limit:]
        note(f"These are the newest {limit:,}; --limit 0 shows all.", "dim")
    if as_json:
        result_json(tasks)
    elif not tasks:
        note("No task matches." if state or agent else "There are no tasks yet; `outlast run` starts one.")
    else:
        rows = (
            [
                line(task.id),
                line((task.state, views.STATE_STYLES[task.state])),
                line(task.agent or "-"),
                line(f"{views.age(task.started_at)} ago"),
                line(task.title),
            ]
            for task in tasks
        )
        show(out, table(out, ["ID", "STATE", "AGENT", "STARTED", "PROMPT"], rows))


async def log(
    task: options.Task,
    first: Annotated[int, Option("--from", metavar="STEP", min=0, help="The first step to show.")] = 0,
    last: Annotated[int | None, Option("--to", metavar="STEP", min=0, help="The last one.")] = None,
    as_json: options.Json = False,
) -> None:
    """Print a task's whole conversation, with every call and decision."""
    entries = await new_client().log(task, first=first, last=last)
    if as_json:
        result_json(entries)
        return
    if not entries:
        note("There are no such steps yet.")
    conversation = Conversation(out, brief=False)
    for entry in entries:
        show(out, [*conversation.step(entry), Text()])


async def approvals(
    task: options.AnyTask = None,
    as_json: options.Json = False,
) -> None:
    """List the calls that wait for a decision, over all tasks."""
    with listing() as client:
        inbox = [asked for asked in await client.approvals() if task in (None, asked.task)]
    if task is not None and not inbox:
        with connected() as stack:
            await stack.client.status(task)  # A mistyped id must not read as "nothing waits".
    if as_json:
        result_json(inbox)
        return
    if not inbox:
        note("Nothing waits for a decision.")
    for asked in inbox:
        heading = line((asked.task, "bold"), (f"  waiting for {views.age(asked.opened_at)}", "dim"))
        show(out, [heading, *views.approval(out, asked), *views.how_to_decide(asked.task, asked), Text()])
