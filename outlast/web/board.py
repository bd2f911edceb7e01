"""Routes that find tasks. All tabs and scripts share the index, and so its few calls to Temporal."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated

from fastapi import APIRouter, Query

from outlast.client import TaskSummary
from outlast.core.contracts import State
from outlast.web.bodies import Board
from outlast.web.context import MAX_AGE_S, Labels, Outlast

MAX_SUGGESTIONS = 200

router = APIRouter(prefix="/api", tags=["tasks"])

Search = Annotated[
    str, Query(max_length=1000, description="Words that must all be in the prompt, id, agent or labels.")
]
Limit = Annotated[int, Query(ge=1, le=10_000)]
Offset = Annotated[int, Query(ge=0)]


@router.get("/tasks")
async def list_tasks(
    client: Outlast,
    labels: Labels,
    state: State | None = None,
    agent: str | None = None,
    search: Search = "",
    offset: Offset = 0,
    limit: Limit = 100,
) -> list[TaskSummary]:
    """The tasks that `gc` has not removed, newest first. A change may take a moment to show."""
    tasks = await client.index.find(state=state, agent=agent, labels=labels, search=search)
    return tasks[offset : offset + limit]


@router.get("/board")
async def board(
    client: Outlast,
    labels: Labels,
    state: State | None = None,
    agent: str | None = None,
    search: Search = "",
    offset: Offset = 0,
    limit: Limit = 100,
) -> Board:
    """The same tasks with counts, for those who ask again and again. Tasks that wait come first."""
    everything = await client.index.find(max_age_s=MAX_AGE_S)
    found = await client.index.find(agent=agent, labels=labels, search=search, max_age_s=MAX_AGE_S)
    # A task that has waited for a week must not fall off the first page.
    shown = sorted((task for task in found if state in (None, task.state)), key=_urgency)
    return Board(
        tasks=shown[offset : offset + limit],
        total=len(shown),
        counts=Counter(task.state for task in found),
        agents=sorted({task.agent for task in everything if task.agent}),
        labels=label_choices(everything),
    )


def label_choices(tasks: Iterable[TaskSummary]) -> list[str]:
    used = Counter(f"{key}={value}" for task in tasks for key, value in task.labels.items())
    return sorted(label for label, _ in used.most_common(MAX_SUGGESTIONS))


def _urgency(task: TaskSummary) -> int:
    return {"waiting": 0, "paused": 1, "running": 2}.get(task.state, 3)
