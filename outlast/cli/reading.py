"""Commands that tell about tasks."""

from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Argument, Option

from outlast.cli import options, views
from outlast.cli.conversation import Conversation
from outlast.cli.stack import connected, listing, new_client
from outlast.cli.terminal import line, note, out, result_json, show, table
from outlast.core.contracts import State
from outlast.core.errors import Outage

if TYPE_CHECKING:
    from outlast.client import Client


async def status(task: options.Task, as_json: options.Json = False) -> None:
    """Show a task's state, usage and sandbox, what it waits for, and its result."""
    try:
        now = await new_client().status(task)
    except Outage:
        now = None
    if now is None or not now.ended:
        with connected() as services:
            now = now or await services.client.status(task)
            if now.state == "running":
                await services.warn_if_no_worker(task)
    if as_json:
        result_json(now)
    else:
        show(out, views.status(out, now))


async def list_tasks(
    state: Annotated[State | None, Option(help="Only tasks in this state.")] = None,
    agent: Annotated[str | None, Option(metavar="NAME", help="Only tasks with this agent at work.")] = None,
    labels: options.Labels = None,
    search: Annotated[
        str, Option(metavar="WORDS", help="Only tasks with these in their prompt, id, agent or labels.")
    ] = "",
    limit: Annotated[int, Option(metavar="N", min=0, help="The most to show, or 0 for all.")] = 100,
    as_json: options.Json = False,
) -> None:
    """List tasks, newest first."""
    wanted = options.labels(labels)
    with listing() as client:
        tasks = await client.list(
            state=state, agent=agent, labels=wanted, search=search, limit=limit + 1 if limit else None
        )
    if limit and len(tasks) > limit:
        del tasks[limit:]
        note(f"These are the newest {limit:,}; --limit 0 shows all.", "dim")
    if as_json:
        result_json(tasks)
    elif not tasks:
        is_filtered = state or agent or labels or search
        note("No task matches." if is_filtered else "There are no tasks yet; `outlast run` starts one.")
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
    paths: Annotated[
        list[str] | None,
        Argument(metavar="[PATH]...", help="Only the steps that changed these paths of the workspace."),
    ] = None,
    first: Annotated[int, Option("--from", metavar="STEP", min=0, help="The first step to show.")] = 0,
    last: Annotated[int | None, Option("--to", metavar="STEP", min=0, help="The last one.")] = None,
    as_json: options.Json = False,
) -> None:
    """Print a task's whole conversation, with every call and decision."""
    entries = await new_client().log(task, first=first, last=last, paths=paths or ())
    if as_json:
        result_json(entries)
        return
    if not entries:
        note("No step has changed that." if paths else "There are no such steps yet.")
    conversation = Conversation(out, brief=False)
    for entry in entries:
        show(out, [*conversation.step(entry), Text()])


async def request(
    task: options.Task,
    step: Annotated[int | None, Option(metavar="N", help="By default, the model's last reply.")] = None,
) -> None:
    """Print the request that the model answered at a step, as JSON."""
    result_json(await new_client().model_request(task, step))


async def approvals(
    task: options.AnyTask = None, labels: options.Labels = None, as_json: options.Json = False
) -> None:
    """List the calls that wait for a decision and the open questions, over all tasks."""
    wanted = options.labels(labels)
    with listing() as client:
        calls, questions = await client.approvals(labels=wanted), await client.questions(labels=wanted)
    if task is not None:
        calls = [each for each in calls if _belongs(client, each.task, task)]
        questions = [each for each in questions if _belongs(client, each.task, task)]
        if not (calls or questions):
            with connected() as services:
                await services.client.status(task)  # A mistyped id must not read as "nothing waits".
    if as_json:
        listed = [{"type": "approval", **dict(each)} for each in calls]
        result_json(listed + [{"type": "question", **dict(each)} for each in questions])
        return
    if not (calls or questions):
        note("Nothing waits for a decision.")
    for call in calls:
        heading = line(
            (call.task, "bold"), (f"  waiting for {views.age(call.opened_at)}  {call.title}", "dim")
        )
        show(
            out,
            [heading, *views.approval(out, call.task, call), *views.how_to_decide(call.task, call), Text()],
        )
    for each in questions:
        heading = line((each.task, "bold"), (f"  {each.title}", "dim"))
        show(out, [heading, *views.question(out, each.task, each), *views.how_to_answer(each), Text()])


def _belongs(client: "Client", asker: str, task: str) -> bool:
    """Whether `asker` is the task, or one of its sub-agents or attempts."""
    from outlast.storage.checkpoints.task_store import TaskStore

    if asker == task:
        return True
    request = TaskStore(client.store, asker).request()
    return bool(request and request.parent and _belongs(client, request.parent, task))
