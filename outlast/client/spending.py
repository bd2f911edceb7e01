"""What tasks have spent on models, added up by person, agent or label. Blocking."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import cache
from itertools import pairwise

from pydantic import BaseModel

from outlast.core.contracts import Usage
from outlast.core.error_kinds import BAD_INPUT, COLLECTED
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.storage.checkpoints.actions import ActionLog
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.records import Request
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.stores.base import Store

READERS = 16


class Spending(BaseModel):
    """One row of the report. Each model request is in exactly one row."""

    name: str | None
    """The person, agent or label value.

    None for the tasks that have no such label, or no recorded starter.
    """
    tasks: int
    """How many tasks the row covers. A sub-agent counts as a task."""
    turns: int
    input_tokens: int
    output_tokens: int
    cost: float
    """The cost of the models whose prices are known."""
    cost_is_partial: bool
    """A model with unknown prices was used too."""


def check_grouping(by: str) -> None:
    if by not in ("person", "agent") and not (by.startswith("label:") and by != "label:"):
        raise OutlastError(BAD_INPUT, f"Usage is grouped by person, agent or label:KEY, not {preview(by)!r}")


def report(store: Store, tasks: Iterable[str], by: str, since: datetime | None) -> list[Spending]:
    """The report's rows, the most expensive first."""
    totals, counted = defaultdict[str | None, Usage](Usage), defaultdict[str | None, set[str]](set)

    def read(task: str) -> list[tuple[str, str | None, Usage]]:
        try:
            return [(task, *each) for each in _named(TaskStore(store, task), by, since)]
        except OutlastError as error:
            if error.kind != COLLECTED:
                raise
            return []

    with ThreadPoolExecutor(READERS) as readers:
        for task, name, usage in (each for found in readers.map(read, tasks) for each in found):
            totals[name] += usage
            counted[name].add(task)
    rows = (
        Spending(
            name=name,
            tasks=len(counted[name]),
            turns=usage.turns,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cost=usage.towards("cost"),
            cost_is_partial=usage.cost is None,
        )
        for name, usage in totals.items()
    )
    return sorted(rows, key=lambda row: (-row.cost, -row.input_tokens, row.name or ""))


def _named(task_store: TaskStore, by: str, since: datetime | None) -> list[tuple[str | None, Usage]]:
    request, latest = task_store.request(), task_store.latest()
    if not (request and latest) or (since and latest.at < since):
        return []
    spent = [(agent, usage) for agent, usage in _by_agent(task_store, request, latest, since) if usage.tokens]
    if by == "agent":
        return [*spent]
    if by == "person":
        start = ActionLog(TaskStore(task_store.store, request.root or request.task)).first()
        name = start.by if start else None
    else:
        name = request.labels.get(by.removeprefix("label:"))
    return [(name, usage) for _, usage in spent]


def _by_agent(
    task_store: TaskStore, request: Request, latest: Checkpoint, since: datetime | None
) -> Iterator[tuple[str, Usage]]:
    """The task's own requests: not those of its children, nor those of the task that it was forked from."""
    at = cache(task_store.at)
    steps = range(request.forked_from.step + 1 if request.forked_from else 0, latest.step + 1)
    first = steps[bisect_left(steps, since, key=lambda step: at(step).at)] if since else steps.start
    before = at(first - 1).state.usage if first > steps.start else Usage()
    if _has_children(task_store):
        # The running total includes what children used, so each step's own `spent` is added up instead.
        for step in task_store.between(first, latest.step):
            yield step.agent, (step.spent or Usage()) + Usage(turns=int(step.kind == "model"))
    elif latest.state.usage_at_handoff:
        totals = [(step.agent, step.state.usage) for step in task_store.between(first, latest.step)]
        for (_, earlier), (agent, later) in pairwise([("", before), *totals]):
            yield agent, later - earlier
    else:
        yield latest.state.agent, latest.state.usage - before
    if charges := task_store.charges(latest.step):
        yield latest.state.agent, charges.usage


def _has_children(task_store: TaskStore) -> bool:
    forks = (use.of for use in task_store.uses.all().values() if use.kind == "fork")
    requests = (TaskStore(task_store.store, fork).request() for fork in forks)
    # A task with no request has been deleted, and may have been a child.
    return any(request is None or request.parent == task_store.task for request in requests)
