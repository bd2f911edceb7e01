"""All tasks of one task queue, in memory, brought up to date by as few requests as will do.

Open tasks are listed anew each time. Ended ones do not change, so after the first listing only those that
ended lately are asked for. The store adds the tasks that Temporal has forgotten, and says which `gc` removed.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from typing import TypeVar

from temporalio.client import WorkflowExecution

from outlast.client import status as statuses
from outlast.client.listing import rows
from outlast.client.listing.rate_limit import SharedRefresh
from outlast.client.listing.rows import Row
from outlast.client.listing.search import PromptSearch, read_request
from outlast.client.listing.sources import ListingSource
from outlast.client.types import TaskSummary
from outlast.core.contracts import State
from outlast.core.errors import Outage, OutlastError
from outlast.core.queues import shared_queue
from outlast.storage.checkpoints.records import now
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Uses
from outlast.storage.stores.base import Store
from outlast.storage.stores.keys import TASKS, task_prefix

logger = logging.getLogger(__name__)

VISIBILITY_LAG = timedelta(seconds=20)
"""How long after its end a workflow may first be listed as closed."""
STORE_AGE_FACTOR = 15
"""The store's listing changes seldom and costs more to read, so it may be this many times older."""
READERS = 16

T = TypeVar("T")
R = TypeVar("R")


class TaskIndex:
    """`max_age_s` is how old an answer may be. Callers that allow some age share their requests."""

    def __init__(
        self, source: ListingSource, store: Store, task_queue: str, known_open: Iterable[Row] = ()
    ) -> None:
        """`known_open` has the open tasks that `source` does not list."""
        self._known_open = {row.summary.id: row for row in known_open}
        self._source, self._store, self._task_queue = source, store, task_queue
        self._prompts = PromptSearch(store)
        self._open: dict[str, Row] = {}
        self._ended: dict[str, Row] = {}
        self._ended_until: datetime | None = None
        self.last_listed: list[TaskSummary] = []
        """All tasks, as of the last `find` that needed the ended ones."""
        self._skipped: set[str] = set()
        """The folders of tasks that are on another queue, or that `gc` has removed."""
        self._store_listed = self._store_wanted = -math.inf
        self._open_listing = SharedRefresh(self._list_open)
        self._whole_listing = SharedRefresh(self._list_all)

    async def open(self, *, max_age_s: float = 0) -> list[Row]:
        await self._open_listing.ensure(max_age_s)
        return [*self._open.values()]

    async def find(
        self,
        *,
        state: State | None = None,
        agent: str | None = None,
        labels: Mapping[str, str] | None = None,
        search: str = "",
        max_age_s: float = 0,
    ) -> list[TaskSummary]:
        """Newest first. Each word of `search` must be in a task's prompt, id, agent or labels."""
        if state in ("running", "waiting", "paused"):
            tasks = _newest_first(await self.open(max_age_s=max_age_s))
        else:
            self._store_wanted = max(self._store_wanted, time.monotonic() - max_age_s * STORE_AGE_FACTOR)
            await self._whole_listing.ensure(max_age_s)
            tasks = self.last_listed
        tasks = [
            task
            for task in tasks
            if state in (None, task.state) and agent in (None, task.agent) and task.has(labels)
        ]
        return await asyncio.to_thread(self._prompts.matching, tasks, search) if search.strip() else tasks

    def forget(self, tasks: Iterable[str]) -> None:
        """Drop tasks that were just deleted. A listing would show them until it next reads the store."""
        for task in tasks:
            self._skipped.add(task_prefix(task))
            self._ended.pop(task, None)
        self.last_listed = [task for task in self.last_listed if task_prefix(task.id) not in self._skipped]

    async def _list_all(self) -> None:
        started = time.monotonic()
        await self._open_listing.ensure()
        opened = self._open
        # Ended tasks are listed after open ones, so that a task that ends in between is in one of the lists.
        await self._list_ended()
        for task, row in opened.items():
            if task in self._ended and self._ended[task].summary.started_at < row.summary.started_at:
                del self._ended[task]  # It has been resumed.
        if self._store_listed < self._store_wanted:
            await self._list_store()
            self._store_listed = started
        self.last_listed = _newest_first((opened | self._ended).values())

    async def _list_open(self) -> None:
        found = dict(self._known_open)
        async for execution in self._ours(self._source.open()):
            row = self._open.get(execution.id)
            is_same = row and row.execution and row.execution.raw_info == execution.raw_info
            found.setdefault(execution.id, row if row and is_same else await rows.from_execution(execution))
        self._open = found

    async def _list_ended(self) -> None:
        after, until = self._ended_until and self._ended_until - VISIBILITY_LAG, now()
        async for execution in self._ours(self._source.ended(after)):
            row = self._ended.get(execution.id)
            is_news = row is None or row.summary.started_at < execution.start_time
            if is_news and task_prefix(execution.id) not in self._skipped:
                self._ended[execution.id] = await rows.from_execution(execution)
        self._ended_until = until

    async def _ours(self, executions: AsyncIterator[WorkflowExecution]) -> AsyncIterator[WorkflowExecution]:
        async for execution in executions:
            if self._is_our_queue(execution.task_queue):
                yield execution
            else:
                self._skipped.add(task_prefix(execution.id))

    def _is_our_queue(self, task_queue: str) -> bool:
        return shared_queue(task_queue) == self._task_queue

    async def _list_store(self) -> None:
        try:
            folders = await asyncio.to_thread(lambda: {f"{TASKS}{f}/" for f in self._store.folders(TASKS)})
            await self._drop_collected([row for row in self._ended.values() if row.prefix not in folders])
            listed = {row.prefix for row in (*self._open.values(), *self._ended.values())}
            await self._add_forgotten(folders - listed - self._skipped)
        except (Outage, OutlastError) as error:
            logger.warning("Tasks that Temporal has forgotten may be missing from the list: %s", error)

    async def _drop_collected(self, without_folder: list[Row]) -> None:
        seals = await _in_threads(lambda row: Uses(self._store, row.prefix).tombstone(), without_folder)
        for row, seal in zip(without_folder, seals, strict=True):
            if seal:
                self._skipped.add(row.prefix)
                del self._ended[row.summary.id]

    async def _add_forgotten(self, prefixes: set[str]) -> None:
        for row, is_recorded in filter(None, await _in_threads(self._read_task, prefixes)):
            # A task with no recorded end may be running, and too new for Temporal's list.
            if is_recorded or not await self._source.has(row.summary.id):
                self._ended.setdefault(row.summary.id, row)

    def _read_task(self, prefix: str) -> tuple[Row, bool] | None:
        """The task in that folder, and whether the store has a record of its end."""
        request = read_request(self._store, prefix)
        if request is None:
            return None
        if not self._is_our_queue(request.task_queue or self._task_queue):
            self._skipped.add(prefix)
            return None
        task_store = TaskStore(self._store, request.task)
        try:
            latest = task_store.latest()
            end = task_store.end(latest.step if latest else None)
            if not (latest or end):
                return None  # It has not begun. A sub-agent may be waiting for its turn.
            state = end.state if end else statuses.of_closed(task_store, None).state
        except OutlastError:  # It is damaged, or `gc` is removing it.
            return None
        agent, ended_at = latest.state.agent if latest else None, (end or latest or request).at
        return rows.from_store(request, state, agent, ended_at), end is not None


def _newest_first(found: Iterable[Row]) -> list[TaskSummary]:
    return sorted((row.summary for row in found), key=lambda task: task.started_at, reverse=True)


async def _in_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    def run() -> list[R]:
        with ThreadPoolExecutor(READERS) as pool:
            return list(pool.map(function, items))

    return await asyncio.to_thread(run)
