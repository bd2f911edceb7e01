"""The part of `Client` that only reads."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from temporalio import client as temporalio

from outlast.client import pending, spending, stored, unseen
from outlast.client import status as statuses
from outlast.client.changes import changes_between, steps_that_changed
from outlast.client.export import export, in_workspace
from outlast.client.listing import TaskIndex, inbox, sources
from outlast.client.log import LogEntry
from outlast.client.model_requests import model_request
from outlast.client.spending import Spending
from outlast.client.types import OpenApproval, OpenQuestion, PendingAction, TaskSummary, Update
from outlast.client.watch import watch
from outlast.core.contracts import TASK_WORKFLOW, State, Status, is_task_id
from outlast.core.error_kinds import COLLECTED, NOT_A_TASK
from outlast.core.errors import Outage, OutlastError
from outlast.core.settings import Settings
from outlast.core.workers import AgentInfo, WorkerInfo
from outlast.storage.checkpoints.actions import Action, ActionLog
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import FileDiff, Snapshot, Snapshots, TreeEntry
from outlast.storage.stores import open_store
from outlast.storage.stores.base import Store
from outlast.temporal import converter, rpc, workers


class TaskReader:
    def __init__(
        self,
        settings: Settings | None = None,
        *,
        temporal: temporalio.Client | None = None,
        store: str | Store | None = None,
        task_queue: str | None = None,
    ) -> None:
        """The client connects when it is first used.

        Settings that are not given come from the environment.
        """
        given = {"task_queue": task_queue, "store": store if isinstance(store, str | None) else store.url}
        update = {name: value for name, value in given.items() if value}
        self.settings = (settings or Settings.load()).model_copy(update=update)
        self._temporal = converter.copy_with_pydantic(temporal) if temporal else None
        if not isinstance(store, str | None):
            self.store = store

    @cached_property
    def store(self) -> Store:
        return open_store(self.settings.store_url)

    @cached_property
    def snapshots(self) -> Snapshots:
        return Snapshots(
            self.store, max_files=self.settings.max_files, max_bytes=self.settings.max_workspace_bytes
        )

    @cached_property
    def index(self) -> TaskIndex:
        return TaskIndex(sources.TemporalSource(self.temporal), self.store, self.settings.task_queue)

    async def temporal(self) -> temporalio.Client:
        self._temporal = self._temporal or await rpc.connect(self.settings)
        return self._temporal

    async def status(self, task: str) -> Status:
        task_store = self._task_store(task)
        try:
            client = await self.temporal()
            description = await self._describe(task)
        except Outage:
            if status := await asyncio.to_thread(statuses.ended_in_store, task_store):
                return status
            raise
        if description and rpc.is_open(description):
            current = await statuses.of_open(client, task_store, description)
            if current.question:
                unseen.note_shown(self.settings.home, current.question)
            return current
        outcome = await statuses.outcome_of(description) if description else None
        try:
            return await asyncio.to_thread(statuses.of_closed, task_store, outcome)
        except OutlastError as error:
            # A fault of the store is likely the one that ended the task.
            if outcome and outcome.error and error.kind != COLLECTED:
                return Status(id=task, state=outcome.state, error=outcome.error)
            raise

    async def pending(self, task: str) -> builtins.list[PendingAction]:
        """What was accepted for the task and has yet to take effect, such as a pause during a command."""
        task_store, description = self._task_store(task), await self._describe(task)
        if description and rpc.is_open(description):
            return await pending.of_open(await self.temporal(), task_store, description)
        return await asyncio.to_thread(pending.unread_messages, task_store)

    async def wait(self, task: str) -> Status:
        """Wait until the task has ended, however it ends."""
        status = await self.status(task)
        while not status.ended:
            with suppress(temporalio.WorkflowFailureError, temporalio.RPCError):
                await (await self.temporal()).get_workflow_handle(task).result()
            try:
                status = await self.status(task)
            except Outage:
                await asyncio.sleep(1)
        return status

    def watch(self, task: str, *, from_step: int = 0) -> AsyncIterator[Update]:
        """The task's steps, live output and changes of status, until it ends."""
        return watch(
            self._task_store(task), self.snapshots, lambda: self.status(task), self.temporal, from_step
        )

    async def list(
        self,
        *,
        state: State | None = None,
        agent: str | None = None,
        labels: Mapping[str, str] | None = None,
        search: str = "",
        limit: int | None = 100,
    ) -> builtins.list[TaskSummary]:
        """The tasks that `gc` has not removed, newest first. A change may take a moment to show.

        Each word of `search` must be in a task's prompt, id, agent or labels, in any case.
        """
        tasks = await self.index.find(state=state, agent=agent, labels=labels, search=search)
        return [task.model_copy(deep=True) for task in tasks[: limit or None]]

    async def approvals(self, *, labels: Mapping[str, str] | None = None) -> builtins.list[OpenApproval]:
        """The open approvals of all tasks, oldest first, each with the whole of its arguments."""
        approvals = inbox.approvals(await self.index.open(), labels)
        return await asyncio.to_thread(inbox.with_arguments, self.store, approvals)

    async def questions(self, *, labels: Mapping[str, str] | None = None) -> builtins.list[OpenQuestion]:
        """What all tasks wait for a person to answer, with `say`."""
        listed = inbox.questions(await self.index.open(), labels)
        found = await asyncio.to_thread(inbox.with_texts, self.store, listed)
        for question in found:
            unseen.note_shown(self.settings.home, question)
        return found

    async def usage(
        self, by: str = "agent", *, since: datetime | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[Spending]:
        """What the stored tasks have spent, by `person`, `agent` or `label:KEY`.

        A task's person is the one who started or forked it. `since` leaves out earlier steps.
        """
        spending.check_grouping(by)
        since = since and since.astimezone()
        tasks = await self.index.find(labels=labels)
        ids = [task.id for task in tasks if not (since and task.ended_at and task.ended_at < since)]
        return await asyncio.to_thread(spending.report, self.store, ids, by, since)

    async def has_worker(self, task_queue: str | None = None) -> bool:
        """Whether a worker has polled lately. One that was just killed on another machine still counts."""
        queue = task_queue or self.settings.project_queue
        return bool(await workers.pollers(await self.temporal(), queue, self.settings.home))

    async def workers(self, task_queue: str | None = None) -> builtins.list[WorkerInfo]:
        """The workers that answer now.

        A dead worker that Temporal still lists delays this by a few seconds.
        """
        client, queue = await self.temporal(), task_queue or self.settings.project_queue
        return await workers.ask(client, queue, await workers.pollers(client, queue, self.settings.home))

    async def agents(self) -> builtins.list[AgentInfo]:
        """The agents that live workers serve, the default one first."""
        served = (agent for worker in await self.workers() for agent in worker.agents)
        return [*{agent.name: agent for agent in served}.values()]

    async def log(
        self, task: str, *, first: int = 0, last: int | None = None, paths: Sequence[str] = ()
    ) -> builtins.list[LogEntry]:
        """Every step, whatever has been compacted since. With `paths`, those that changed files there."""

        def read() -> builtins.list[LogEntry]:
            task_store = self._task_store(task)
            entries = [*stored.log(task_store, self.snapshots, first, last)]
            if not (paths and entries):
                return entries
            checkpoints = task_store.between(max(first - 1, 0), entries[-1].step)
            steps = steps_that_changed(self.snapshots, checkpoints, [*map(in_workspace, paths)])
            return [entry for entry in entries if entry.step in steps]

        return await asyncio.to_thread(read)

    async def actions(self, task: str) -> builtins.list[Action]:
        """Who started, steered and decided for the task, oldest first. `log` has the same, by step."""
        task_store = self._task_store(task)
        await asyncio.to_thread(stored.last_step, task_store)  # This raises for an unknown task.
        return await asyncio.to_thread(ActionLog(task_store).all)

    async def model_request(self, task: str, step: int | None = None) -> dict[str, Any]:
        """The body of the request that the model answered at that step. By default, at its last reply."""
        return await asyncio.to_thread(model_request, self._task_store(task), step)

    async def files(
        self,
        task: str,
        dest: str | PathLike[str],
        *,
        paths: Sequence[str] = (),
        step: int | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write the workspace, or these `paths` of it, into `dest`.

        Without `overwrite`, a file there that differs is an error.
        """
        snapshot = await self._workspace(task, step)
        await asyncio.to_thread(export, self.snapshots, snapshot, Path(dest), paths, overwrite)

    async def entries(self, task: str, *, step: int | None = None) -> Mapping[str, TreeEntry]:
        return await asyncio.to_thread(self.snapshots.entries, await self._workspace(task, step))

    async def open_file(self, task: str, path: str, *, step: int | None = None) -> Iterator[bytes]:
        """One file's chunks, from a blocking iterator."""
        snapshot = await self._workspace(task, step)
        entry = await asyncio.to_thread(self.snapshots.entry, snapshot, path)
        if entry is None or entry.kind != "file":
            raise OutlastError("unknown_file", f"The workspace has no file {path!r}")
        return self.snapshots.read(snapshot, path)

    async def read_file(self, task: str, path: str, *, step: int | None = None) -> bytes:
        return await asyncio.to_thread(b"".join, await self.open_file(task, path, step=step))

    async def diff(
        self,
        task: str,
        *,
        since: int = 0,
        step: int | None = None,
        everything: bool = False,
        skip: Callable[[str], bool] | None = None,
    ) -> builtins.list[FileDiff]:
        """What changed from step `since` to `step`, by default the last.

        Without `everything`, it leaves out what git ignores, caches, virtual environments and `.git`.
        """
        before, after = await asyncio.gather(self._workspace(task, since), self._workspace(task, step))

        def diff() -> builtins.list[FileDiff]:
            hidden = set() if everything else set(changes_between(self.snapshots, before, after).ignored)
            return self.snapshots.diff(
                before, after, lambda path: path in hidden or bool(skip and skip(path))
            )

        return await asyncio.to_thread(diff)

    async def ignored(self, task: str, *, since: int = 0, step: int | None = None) -> builtins.list[str]:
        """The changed paths that `diff` leaves out."""
        before, after = await asyncio.gather(self._workspace(task, since), self._workspace(task, step))
        return (await asyncio.to_thread(changes_between, self.snapshots, before, after)).ignored

    def _task_store(self, task: str) -> TaskStore:
        if not is_task_id(task):
            raise OutlastError("bad_id", "A task's id is 1 to 200 bytes of printable text")
        return TaskStore(self.store, task)

    async def _describe(self, task: str) -> temporalio.WorkflowExecutionDescription | None:
        description = await rpc.describe(await self.temporal(), task)
        if description and description.workflow_type != TASK_WORKFLOW:
            raise OutlastError(
                NOT_A_TASK, f"{task} is a workflow of type {description.workflow_type}, not a task"
            )
        return description

    async def _workspace(self, task: str, step: int | None) -> Snapshot:
        return (await asyncio.to_thread(stored.checkpoint_at, self._task_store(task), step)).workspace
