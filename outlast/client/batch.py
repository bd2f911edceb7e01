"""Many tasks, a few at a time. A batch keeps no state of its own: its tasks' ids lead back to them."""

import asyncio
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, StrictInt

from outlast.client import Client
from outlast.core.contracts import Failure, Input, Limits, Name, State, Status, Usage
from outlast.core.error_kinds import COLLECTED, INTERRUPTED, NOT_A_TASK, UNKNOWN_TASK
from outlast.core.errors import Outage, OutlastError
from outlast.core.jsonl import BadLines, read_lines
from outlast.core.text import digest, well_formed
from outlast.manifests import Manifest
from outlast.storage.checkpoints.task_store import TaskStore

DEFAULT_CONCURRENCY = 4
LOOKUPS_AT_ONCE = 16
_ATTACHMENTS = "batch"
"""In a task's folder: what stands for the files that its line attached."""

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class BatchTask:
    id: str
    line: int
    prompt: str
    agent: str | None = None
    manifest: Manifest | None = None
    attachments: str = ""
    """Stands for `manifest` when the task is compared with the one that already has its id."""
    verify: str | None = None
    limits: Limits = field(default_factory=Limits)


class Result(BaseModel):
    id: str
    line: int
    state: State
    result: Any = None
    error: Failure | None = None
    usage: Usage = Usage()


class _Line(Input):
    prompt: str
    id: str | StrictInt | None = None
    agent: Name | None = None
    files: list[str] | str | None = None
    verify: str | None = None
    limits: Limits | None = None


def stable_id(label: str, *identity: object) -> str:
    """A task's id that is the same whenever `identity`, which is JSON, is."""
    text = unicodedata.normalize("NFC", json.dumps(identity, sort_keys=True, ensure_ascii=False))
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", label).strip("-")[:64] or "task"
    return f"{readable}-{digest(well_formed(text), 16)}"


def read_batch(
    path: Path, *, name: str | None = None, agents: Collection[str] | None = None
) -> list[BatchTask]:
    """The file's tasks. Raises `BadLines` if any line is wrong.

    Args:
        name: What tells this batch from others. By default, the file's whole path.
        agents: The agents that a line may name, if they are known.
    """
    label, batch = name or path.stem, name or str(path.parent.resolve() / path.name)
    repeats: Counter[str] = Counter()
    lines: dict[str, int] = {}

    def parse(fields: dict[str, Any], number: int) -> BatchTask:
        if unknown := sorted(fields.keys() - _Line.model_fields.keys()):
            known = ", ".join(_Line.model_fields)
            raise ValueError(f"there is no field {unknown[0][:80]!r}; the fields are: {known}")
        line = _Line.model_validate(fields)
        prompt, agent, verify = _tidied(line.prompt), _tidied(line.agent), _tidied(line.verify)
        if not prompt:
            raise ValueError("the prompt is empty")
        if agent and agents is not None and agent not in agents:
            raise ValueError(f"no agent is named {agent!r}; the app has: {', '.join(agents)}")
        files = [line.files] if line.files and isinstance(line.files, str) else line.files or []
        manifest = Manifest.of_files(_located(file, path.parent) for file in files)
        attached = sorted({str(Path(file)) for file in files})

        if line.id is None or line.id == "":
            # Limits are left out, so that raising one goes on with the task that reached it.
            first = stable_id(label, batch, prompt, agent, attached, verify)
            repeats[first] += 1
            id = first if repeats[first] == 1 else f"{first}-{repeats[first]}"
        elif not (id := str(line.id).strip()) or not id.isprintable() or len(id.encode()) > 200:
            raise ValueError("an id is 1 to 200 bytes of printable text")
        if lines.setdefault(id, number) != number:
            raise ValueError(f"the id {id!r} is also on line {lines[id]}")
        return BatchTask(
            id=id,
            line=number,
            prompt=prompt,
            agent=agent,
            manifest=manifest or None,
            attachments=stable_id(label, batch, attached) if attached else "",
            verify=verify,
            limits=line.limits or Limits(),
        )

    return read_lines(path, parse)


def _tidied(text: str | None) -> str | None:
    return well_formed(text or "").strip() or None


def _located(file: str, directory: Path) -> Path:
    path = directory / os.path.expanduser(file)
    if not file or not os.access(path, os.R_OK):
        raise ValueError(f"cannot read {file[:200]!r}; paths start from the batch file's directory")
    return path


async def run_batch(
    client: Client,
    tasks: Sequence[BatchTask],
    *,
    concurrency: int = DEFAULT_CONCURRENCY,
    retry_failed: bool = False,
    on_start: Callable[[BatchTask], object] = lambda task: None,
    on_result: Callable[[Result], object] = lambda result: None,
) -> list[Result]:
    """Bring every task to its end, and give the results in the tasks' order.

    Tasks that have ended are not run again, and those under way are joined. If an id is some other
    task's, `BadLines` is raised before anything starts.
    """
    if concurrency < 1:
        raise OutlastError("bad_input", "The concurrency is at least 1")
    earlier = await _scan(client, tasks)
    results: dict[str, Result] = {}

    def report(task: BatchTask, status: Status) -> None:
        outcome = {name: getattr(status, name) for name in ("state", "result", "error", "usage")}
        results[task.id] = Result(id=task.id, line=task.line, **outcome)
        on_result(results[task.id])

    async def finish(task: BatchTask) -> None:
        on_start(task)
        try:
            status = await _finish(client, task, earlier.get(task.id))
        except (OutlastError, Outage) as error:
            status = _failed(task, error)
        report(task, status)

    under_way, queued = [], []
    for task in tasks:
        status = earlier.get(task.id)
        if status is None or _was_interrupted(status) or (retry_failed and status.state == "failed"):
            queued.append(task)
        elif status.ended:
            report(task, status)
        else:
            under_way.append(task)
    await _each(queued, finish, concurrency, begun=under_way)
    return [results[task.id] for task in tasks]


async def _scan(client: Client, tasks: Sequence[BatchTask]) -> dict[str, Status]:
    """The status of each task that an earlier run started."""
    statuses: dict[str, Status] = {}
    problems: dict[int, str] = {}

    async def look(task: BatchTask) -> None:
        try:
            statuses[task.id] = await client.status(task.id)
        except OutlastError as error:
            if error.kind == NOT_A_TASK:
                problems[task.line] = error.message
            elif error.kind == COLLECTED:
                statuses[task.id] = _failed(task, error)
            elif error.kind != UNKNOWN_TASK:
                raise
            return
        if changed := await asyncio.to_thread(_difference, TaskStore(client.store, task.id), task):
            problems[task.line] = f"the task {task.id} was started with {changed}; give the line a new id"

    await client.temporal()
    await _each(tasks, look, LOOKUPS_AT_ONCE)
    if problems:
        raise BadLines("Nothing was started", problems)
    return statuses


def _difference(task_store: TaskStore, task: BatchTask) -> str | None:
    request = task_store.request()
    if request is None or _composed(request.prompt) != _composed(task.prompt):
        return "another prompt"
    if request.agent != task.agent:
        return "another agent"
    if _composed(request.verify) != _composed(task.verify):
        return "another `verify`"
    if (task_store.store.get(task_store.prefix + _ATTACHMENTS) or b"").decode() != task.attachments:
        return "other files, or from another batch"
    return None


def _composed(text: str | None) -> str:
    return unicodedata.normalize("NFC", _tidied(text) or "")


async def _finish(client: Client, task: BatchTask, earlier: Status | None) -> Status:
    if earlier is None:
        key = TaskStore(client.store, task.id).prefix + _ATTACHMENTS
        await asyncio.to_thread(client.store.put, key, task.attachments.encode())
        await client.start(
            task.prompt,
            id=task.id,
            background=True,
            agent=task.agent,
            manifest=task.manifest,
            verify=task.verify,
            limits=task.limits,
        )
    elif earlier.ended:
        await client.resume(task.id, limits=task.limits)
    while True:
        try:
            return await client.wait(task.id)
        except Outage:  # The task rides it out, and keeps its place.
            await asyncio.sleep(1)


def _was_interrupted(status: Status) -> bool:
    """Its request is stored, but Temporal has no workflow for it."""
    return status.error is not None and status.error.kind == INTERRUPTED


def _failed(task: BatchTask, error: OutlastError | Outage) -> Status:
    return Status(id=task.id, state="failed", error=Failure(kind=error.kind, message=error.message))


async def _each(
    items: Iterable[T], work: Callable[[T], Coroutine[Any, Any, None]], at_once: int, begun: Iterable[T] = ()
) -> None:
    """In order, once fewer than `at_once` are at work. `begun` wait for no place, but each takes one."""
    at_work = {asyncio.create_task(work(item)) for item in begun}

    async def wait_until_fewer_than(count: int) -> None:
        while len(at_work) >= count:
            done, _ = await asyncio.wait(at_work, return_when=asyncio.FIRST_COMPLETED)
            for finished in done:
                finished.result()
                at_work.remove(finished)

    try:
        for item in items:
            await wait_until_fewer_than(at_once)
            at_work.add(asyncio.create_task(work(item)))
        await wait_until_fewer_than(1)
    finally:
        for unfinished in at_work:
            unfinished.cancel()
        await asyncio.gather(*at_work, return_exceptions=True)
