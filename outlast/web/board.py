"""Routes that find tasks. All requests share one index, which keeps the calls to Temporal few."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import AwareDatetime

from outlast.client import Spending, TaskSummary
from outlast.core.contracts import State
from outlast.web.bodies import Board
from outlast.web.context import MAX_AGE_S, Labels, Outlast

MAX_SUGGESTIONS = 200

router = APIRouter(prefix="/api", tags=["tasks"])


@dataclass
class Selection:
    labels: Labels
    state: State | None = None
    agent: str | None = None
    search: Annotated[
        str, Query(max_length=1000, description="Words that must all be in the prompt, id, agent or labels.")
    ] = ""
    offset: Annotated[int, Query(ge=0)] = 0
    limit: Annotated[int, Query(ge=1, le=10_000)] = 100

    def page_of(self, tasks: list[TaskSummary]) -> list[TaskSummary]:
        return tasks[self.offset : self.offset + self.limit]


Selected = Annotated[Selection, Depends()]


@router.get("/tasks")
async def list_tasks(client: Outlast, by: Selected) -> list[TaskSummary]:
    """The tasks that `gc` has not removed, newest first. A change may take a moment to show."""
    return by.page_of(
        await client.index.find(state=by.state, agent=by.agent, labels=by.labels, search=by.search)
    )


@router.get("/board")
async def board(client: Outlast, by: Selected) -> Board:
    """The same tasks with counts, for those who ask often. Those that need a person come first."""
    found = await client.index.find(agent=by.agent, labels=by.labels, search=by.search, max_age_s=MAX_AGE_S)
    # A task that has waited for a week must not fall off the first page.
    shown = sorted((task for task in found if by.state in (None, task.state)), key=_urgency)
    everything = client.index.last_listed
    return Board(
        tasks=by.page_of(shown),
        total=len(shown),
        counts=Counter(task.state for task in found),
        agents=sorted({task.agent for task in everything if task.agent}),
        labels=label_choices(everything),
    )


@router.get("/usage")
async def usage(
    client: Outlast,
    labels: Labels,
    by: Annotated[str, Query(max_length=100, description="`person`, `agent` or `label:KEY`.")] = "agent",
    since: Annotated[AwareDatetime | None, Query(description="Leave out earlier steps.")] = None,
) -> list[Spending]:
    """What the stored tasks have spent on models, dearest first."""
    return await client.usage(by, since=since, labels=labels)


def label_choices(tasks: Iterable[TaskSummary]) -> list[str]:
    used = Counter(f"{key}={value}" for task in tasks for key, value in task.labels.items())
    return sorted(label for label, _ in used.most_common(MAX_SUGGESTIONS))


def _urgency(task: TaskSummary) -> int:
    """A sort key that puts tasks which need a person first. One that waits for a time or event does not."""
    if task.approvals or task.question:
        return 0
    return {"paused": 1, "running": 2, "waiting": 3}.get(task.state, 4)
