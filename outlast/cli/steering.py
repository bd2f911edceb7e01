"""Commands that decide for a task, talk to it or stop it."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer import Argument, Option

from outlast.cli import options, terminal, views
from outlast.cli.running import Exit, Work
from outlast.cli.stack import Services, connected, warnings_only
from outlast.core.contracts import Decided
from outlast.core.errors import Outage, OutlastError
from outlast.core.queues import project_of_queue, shared_queue

CANCEL_WAIT_S = 30

ApprovalId = Annotated[str, Argument(metavar="APPROVAL", help="Its id, from `outlast approvals`.")]
Reason = Annotated[str | None, Option(metavar="TEXT", help="Why. It goes into the task's log.")]


async def approve(
    task: options.Task,
    approval: ApprovalId,
    arguments: Annotated[
        str | None, Option(metavar="JSON", help="Run the call with these, in place of all the model's.")
    ] = None,
    reason: Reason = None,
    by: options.By = None,
) -> None:
    """Let a call run. The first decision wins."""
    edit = None if arguments is None else _json_object(arguments)
    with connected() as services:
        winner = await services.client.approve(
            task, approval, by=options.who(by), reason=reason, arguments=edit
        )
        await _report(services, task, winner, approved=True, arguments=edit)


async def reject(
    task: options.Task, approval: ApprovalId, reason: Reason = None, by: options.By = None
) -> None:
    """Refuse a call. The agent reads the reason, and goes on."""
    with connected() as services:
        winner = await services.client.reject(task, approval, by=options.who(by), reason=reason)
        await _report(services, task, winner, approved=False, arguments=None)


def say(
    task: options.Task,
    text: Annotated[str, Argument(metavar="TEXT", help="With -, it is read from stdin.")],
    media: options.MediaFiles = None,
    reply_to: Annotated[
        str | None, Option(metavar="QUESTION", help="Refuse the message unless this question is still open.")
    ] = None,
    id: Annotated[
        str | None,
        Option("--id", metavar="ID", help="A message that is sent twice with one id is read once."),
    ] = None,
    interrupt: Annotated[
        bool, Option("--interrupt", help="First stop the reply or the command that is under way.")
    ] = False,
    by: options.By = None,
) -> Work:
    """Answer the open question, or send a message that the agent reads before its next model call."""
    message = options.text_of(text)

    async def work() -> None:
        with connected() as services:
            await services.client.say(
                task,
                message,
                media=media or [],
                by=options.who(by),
                id=id,
                reply_to=reply_to,
                interrupt=interrupt,
            )
            terminal.note(f"Sent to {task}.")
            await services.warn_if_no_worker(task)

    return work()


def send(
    task: options.Task,
    name: Annotated[str, Argument(metavar="NAME", help="The name that `wait_for_event` waits for.")],
    data: Annotated[str, Argument(metavar="[JSON]", help="With -, it is read from stdin.")] = "null",
    id: Annotated[
        str | None, Option("--id", metavar="ID", help="An event that is sent twice with one id counts once.")
    ] = None,
) -> Work:
    """Send an event. One that comes before the agent waits for it is kept."""
    value = options.json_value("The event's data", options.text_of(data))

    async def work() -> None:
        with connected() as services:
            await services.client.send(task, name, value, id=id)
            terminal.note(f"Sent to {task}.")
            await services.warn_if_no_worker(task)

    return work()


async def pause(task: options.Task, by: options.By = None) -> None:
    """Stop a task after its current step, and release its sandbox."""
    with connected() as services:
        await services.client.pause(task, by=by)
        terminal.note(f"{task} pauses after its current step; `{terminal.command('resume', task)}` goes on.")
        await services.warn_if_no_worker(task)


async def cancel(task: options.Task, by: options.By = None) -> None:
    """End a task and any command that it is running. Its files stay."""
    with connected() as services:
        await services.client.cancel(task, by=by)
        with suppress(TimeoutError):
            if await services.has_worker(task):
                await asyncio.wait_for(services.client.wait(task), CANCEL_WAIT_S)
            elif services.server and (queue := await services.open_queue(task)):
                await _see_it_end(services, task, queue)
        if (status := await services.client.status(task)).ended:
            terminal.note(f"{task} is {status.state}.")
        else:
            terminal.note(f"{task} ends as soon as a worker hears of it.")
            await services.warn_if_no_worker(task)


async def _see_it_end(services: Services, task: str, queue: str) -> None:
    """Run a worker until the cancelled task has ended. It needs neither the task's app nor its keys."""
    from outlast.agents.app import App
    from outlast.sandboxes import open_provider
    from outlast.service.worker import serving
    from outlast.storage.stores import identify
    from outlast.temporal.identity import deployment_id

    client, place = services.client, {"task_queue": shared_queue(queue), "project": project_of_queue(queue)}
    settings = client.settings.model_copy(update=place)
    with warnings_only():
        async with serving(App.without_agents(), settings, shared=False):
            await asyncio.wait_for(client.wait(task), CANCEL_WAIT_S)

    # Only a sweep would remove a sandbox that no checkpoint names yet, and no worker may ever run one.
    deployment = deployment_id(
        identify(client.store), (await client.temporal()).namespace, settings.task_queue
    )
    with suppress(Outage, OutlastError):
        provider = open_provider(settings.sandbox, settings, deployment)
        for sandbox in await provider.list():
            if sandbox.task == task:
                await provider.destroy(sandbox.name)


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := options.json_value("--arguments", text), dict):
        raise OutlastError("bad_input", '--arguments takes a JSON object, such as {"target": "staging"}')
    return value


async def _report(
    services: Services, task: str, winner: Decided | None, approved: bool, arguments: dict[str, Any] | None
) -> None:
    if winner is None:
        terminal.note(
            "The decision is recorded. It stands unless an earlier one does, or its edit is refused."
        )
        await services.warn_if_no_worker(task)
    elif (winner.approved, winner.arguments) == (approved, arguments):
        terminal.result(views.decision(winner))
    else:
        terminal.complain(f"An earlier decision stands: {views.decision(winner)}")
        raise typer.Exit(Exit.FAILED)
