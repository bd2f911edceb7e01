"""Routes that read and steer tasks."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query
from fastapi.sse import EventSourceResponse, ServerSentEvent

from outlast.client import Action, LogEntry, PendingAction
from outlast.client.maintenance import GcReport
from outlast.core.contracts import Failure, SentEvent, Status
from outlast.core.errors import Outage, OutlastError
from outlast.storage.checkpoints.links import Link, links_of
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.web.bodies import NewMessage, Outline, Relative, Resume, StepBody
from outlast.web.context import Caller, Outlast, TaskId
from outlast.web.family import family_of
from outlast.web.outline import outline_of

MAX_PAGE = 1000

router = APIRouter(prefix="/api", tags=["tasks"])

Clip = Annotated[
    int | None, Query(ge=100, description="Keep this many characters of each text, and no images.")
]
WithMarkdown = Annotated[bool, Query(description="Also give each reply as a tree of Markdown elements.")]
Described = Annotated[bool, Query(description="Give each step's `description` in place of its messages.")]


@router.get("/task")
async def status(client: Outlast, task: TaskId) -> Status:
    return await client.status(task)


@router.get("/task/outline")
async def outline(client: Outlast, task: TaskId, now: Annotated[Status, Depends(status)]) -> Outline:
    """What the status does not say: where the task came from, who handed it to whom, and its limits."""
    return await asyncio.to_thread(outline_of, TaskStore(client.store, task), client.snapshots, now)


@router.get("/task/family")
async def family(client: Outlast, task: TaskId) -> Relative:
    """The tree around a task: those that it comes from, their other offspring, and its own."""
    return await family_of(client, task)


@router.get("/task/pending")
async def pending(client: Outlast, task: TaskId) -> list[PendingAction]:
    """What was accepted for this task, and has yet to take effect."""
    return await client.pending(task)


@router.get("/task/actions")
async def actions(client: Outlast, task: TaskId) -> list[Action]:
    """Who started, steered and decided for this task, oldest first."""
    return await client.actions(task)


@router.get("/task/links", dependencies=[Depends(status)])
async def links(client: Outlast, task: TaskId) -> list[Link]:
    """The pages of its issue and its pull request, if it has them."""
    return await asyncio.to_thread(links_of, TaskStore(client.store, task))


@router.get("/task/log")
async def log(
    client: Outlast,
    task: TaskId,
    first: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
    clip: Clip = None,
    markdown: WithMarkdown = False,
    described: Described = False,
) -> list[StepBody]:
    """Steps from `first` on. A page with fewer than `limit` is the last."""
    entries = await client.log(task, first=first, last=first + limit - 1)
    return await asyncio.to_thread(
        lambda: [StepBody.of(entry, clip, markdown, described) for entry in entries]
    )


# The `status` dependency refuses an unknown task before the stream's 200 is sent.
@router.get("/task/events", response_class=EventSourceResponse, dependencies=[Depends(status)])
async def events(
    client: Outlast,
    task: TaskId,
    first: Annotated[int, Query(ge=0)] = 0,
    clip: Clip = None,
    markdown: WithMarkdown = False,
    described: Described = False,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
) -> AsyncIterator[ServerSentEvent]:
    """Follow a task until it ends. `Last-Event-ID` takes the place of `first` after a reconnect.

    - `step`: a `StepBody`, each once and in order. Its number is the event's id.
    - `output`: `{"step", "text", "restart"}` for the step under way. On `restart`, drop what came before.
    - `status`: `{"status": Status}`. The stream closes after that of an ended task.
    - `failure`: `{"kind", "message"}`, if the stream cannot go on.
    """
    try:
        async for update in client.watch(
            task, from_step=first if last_event_id is None else last_event_id + 1
        ):
            if isinstance(update, LogEntry):
                body = await asyncio.to_thread(StepBody.of, update, clip, markdown, described)
                yield ServerSentEvent(event="step", id=str(update.step), data=body)
            else:
                yield ServerSentEvent(event=update.type, data=update)
    except (OutlastError, Outage) as error:
        yield ServerSentEvent(event="failure", data=Failure(kind=error.kind, message=error.message))


@router.post("/task/say", status_code=204)
async def say(client: Outlast, task: TaskId, body: NewMessage, by: Caller) -> None:
    """The agent reads it before its next model call."""
    await client.say(task, body.text, by=by, id=body.id, answers=body.answers, interrupt=body.interrupt)


@router.post("/task/send", status_code=204)
async def send(client: Outlast, task: TaskId, body: SentEvent) -> None:
    """An event for the tool `wait_for_event`. One that comes early is kept."""
    await client.send(task, body.name, body.data, id=body.id)


@router.post("/task/pause", status_code=204)
async def pause(client: Outlast, task: TaskId, by: Caller) -> None:
    """Stop after the step under way."""
    await client.pause(task, by=by)


@router.post("/task/resume", status_code=204)
async def resume(client: Outlast, task: TaskId, by: Caller, body: Resume | None = None) -> None:
    """Let a paused task go on, or start an ended one again from its last checkpoint."""
    await client.resume(task, **dict(body or Resume()), by=by)


@router.post("/task/cancel", status_code=204)
async def cancel(client: Outlast, task: TaskId, by: Caller) -> None:
    """End the task and any command that it is running. Its last checkpoint stays."""
    await client.cancel(task, by=by)


@router.post("/task/delete")
async def delete(client: Outlast, task: TaskId) -> GcReport:
    """Remove an ended task and its children, from the store and from Temporal."""
    return await client.delete(task)
