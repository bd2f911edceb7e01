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
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, StrictInt

from outlast.client import Client, stored
from outlast.core.contracts import (
    MAX_ID_BYTES,
    Failure,
    Input,
    Limits,
    Name,
    State,
    Status,
    Usage,
    is_task_id,
)
from outlast.core.error_kinds import COLLECTED, INTERRUPTED, NOT_A_TASK, UNKNOWN_TASK
from outlast.core.errors import Outage, OutlastError
from outlast.core.jsonl import BadLines, read_lines
from outlast.core.text import digest, well_formed
from outlast.core.workers import AgentInfo
from outlast.manifests import Manifest
from outlast.storage.checkpoints.records import Origin, StoredMessage
from outlast.storage.checkpoints.task_store import TaskStore, content_digest

DEFAULT_CONCURRENCY = 4
LOOKUPS_AT_ONCE = 16
_ATTACHMENTS = "batch"
"""The name of an object in a task's folder. It has a hash of the paths that the task's line attached."""
_FINGERPRINT = "batch-agent"
"""The name of an object in a task's folder. It has the agent's fingerprint from when the task started."""

_FAULTS_OF_A_LINE = (NOT_A_TASK, UNKNOWN_TASK, COLLECTED, "unknown_step", "no_checkpoint")

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class BatchTask:
    id: str
    line: int
    prompt: str
    """For a fork, the message that it begins with, which may be empty."""
    agent: str | None = None
    fork: Origin | None = None
    model: str | None = None
    """For a fork, the model that takes the place of its agent's."""
    manifest: Manifest | None = None
    attachments: str = ""
    """A hash of the attached paths.

    It is compared, in place of `manifest`, with a task that has the same id.
    """
    verify: str | None = None
    limits: Limits = field(default_factory=Limits)


class Result(BaseModel):
    id: str
    line: int
    state: State
    result: Any = None
    error: Failure | None = None
    usage: Usage = Usage()
    reused: bool = False
    """The task had ended before this run, which only reports it."""
    agent_changed: bool | None = None
    """For a reused result, whether its agent is now defined in another way. None if that is not known."""


class _Line(Input):
    prompt: str | None = None
    id: str | StrictInt | None = None
    fork: str | None = None
    step: Annotated[StrictInt, Field(ge=0)] | None = None
    model: str | None = None
    agent: Name | None = None
    files: list[str] | str | None = None
    verify: str | None = None
    limits: Limits | None = None


def stable_id(label: str, *identity: object) -> str:
    """A task id that is always the same for the same `identity`, which can be any JSON values."""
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
        model, origin = _tidied(line.model), _tidied(line.fork)
        fork = Origin(task=origin, step=line.step or 0) if origin else None
        if not (prompt or fork):
            raise ValueError(
                "the prompt is empty" if "prompt" in fields else "it has no `prompt`, and no `fork`"
            )
        if fork and line.files:
            raise ValueError("a fork has the files of its step, so it takes no `files`")
        if not fork and (model or line.step is not None):
            raise ValueError("`step` and `model` are for a line with `fork`")
        if agent and agents is not None and agent not in agents:
            raise ValueError(f"no agent is named {agent!r}; the app has: {', '.join(agents)}")
        files = [line.files] if line.files and isinstance(line.files, str) else line.files or []
        manifest = Manifest.of_files(_located(file, path.parent) for file in files)
        attached = sorted({str(Path(file)) for file in files})

        if line.id is None or line.id == "":
            # Limits are left out, so that raising one goes on with the task that reached it.
            of_fork = [fork.task, fork.step, model] if fork else []
            first = stable_id(label, batch, prompt, agent, attached, verify, *of_fork)
            repeats[first] += 1
            id = first if repeats[first] == 1 else f"{first}-{repeats[first]}"
        elif not is_task_id(id := str(line.id).strip()):
            raise ValueError(f"an id is 1 to {MAX_ID_BYTES} bytes of printable text")
        if lines.setdefault(id, number) != number:
            raise ValueError(f"the id {id!r} is also on line {lines[id]}")
        return BatchTask(
            id=id,
            line=number,
            prompt=prompt or "",
            agent=agent,
            fork=fork,
            model=model,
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
    await client.temporal()
    agents = await client.agents()
    earlier, fingerprints = await _scan(client, tasks, agents)
    results: dict[str, Result] = {}

    def report(task: BatchTask, status: Status, **reuse: bool | None) -> None:
        outcome = {name: getattr(status, name) for name in ("state", "result", "error", "usage")}
        results[task.id] = Result(id=task.id, line=task.line, **outcome, **reuse)
        on_result(results[task.id])

    async def finish(task: BatchTask) -> None:
        on_start(task)
        try:
            status = await _finish(client, task, earlier.get(task.id), fingerprints[task.id].now)
        except (OutlastError, Outage) as error:
            status = _failed(task, error)
        report(task, status)

    under_way, queued = [], []
    for task in tasks:
        status = earlier.get(task.id)
        if status is None or _was_interrupted(status) or (retry_failed and status.state == "failed"):
            queued.append(task)
        elif status.ended:
            report(task, status, reused=True, agent_changed=fingerprints[task.id].differ)
        else:
            under_way.append(task)
    await _each(queued, finish, concurrency, begun=under_way)
    return [results[task.id] for task in tasks]


@dataclass
class _Fingerprints:
    """The fingerprints of a task's agent, now and when the task started. Each is None if it is not known."""

    now: str | None = None
    at_start: str | None = None

    @property
    def differ(self) -> bool | None:
        return self.now != self.at_start if self.now and self.at_start else None


async def _scan(
    client: Client, tasks: Sequence[BatchTask], agents: Sequence[AgentInfo]
) -> tuple[dict[str, Status], dict[str, _Fingerprints]]:
    """The status of each task that an earlier run started, and every task's fingerprints."""
    statuses: dict[str, Status] = {}
    fingerprints = {task.id: _Fingerprints() for task in tasks}
    problems: dict[int, str] = {}

    async def look(task: BatchTask) -> None:
        task_store = TaskStore(client.store, task.id)
        try:
            statuses[task.id] = await client.status(task.id)
        except OutlastError as error:
            if error.kind == COLLECTED:
                statuses[task.id] = _failed(task, error)
                return
            if error.kind != UNKNOWN_TASK:
                raise
        else:
            if changed := await asyncio.to_thread(_difference, task_store, task):
                problems[task.line] = f"the task {task.id} was started with {changed}; give the line a new id"
            fingerprints[task.id].at_start = await asyncio.to_thread(_noted, task_store, _FINGERPRINT)

        name = await asyncio.to_thread(_forks_agent, client, task) if task.fork else task.agent
        agent = next((each for each in agents if name in (None, each.name)), None)
        fingerprints[task.id].now = agent.fingerprint if agent else None
        if task.fork and agents and not agent and task.id not in statuses:
            problems[task.line] = f"no worker has the fork's agent {name!r}; give its app, or another `agent`"

    async def look_for_problems(task: BatchTask) -> None:
        try:
            await look(task)
        except OutlastError as error:
            if error.kind not in _FAULTS_OF_A_LINE:
                raise
            problems[task.line] = error.message

    await _each(tasks, look_for_problems, LOOKUPS_AT_ONCE)
    if problems:
        raise BadLines("Nothing was started", problems)
    return statuses, fingerprints


def _forks_agent(client: Client, task: BatchTask) -> str:
    """The name of the fork's agent. Raises if there is no such task or step to fork."""
    assert task.fork
    checkpoint = stored.checkpoint_at(TaskStore(client.store, task.fork.task), task.fork.step)
    return task.agent or checkpoint.state.agent


def _noted(task_store: TaskStore, name: str) -> str:
    return (task_store.store.get(task_store.prefix + name) or b"").decode()


def _difference(task_store: TaskStore, task: BatchTask) -> str | None:
    request = task_store.request()
    if request and request.forked_from != task.fork:
        return "another `fork` or `step`"
    if request and task.fork:
        same_prompt = request.first_message == (
            content_digest(StoredMessage(text=task.prompt)) if task.prompt else None
        )
    else:
        same_prompt = request is not None and _composed(request.prompt) == _composed(task.prompt)
    if not (request and same_prompt):
        return "another prompt"
    if request.model != task.model:
        return "another model"
    if request.agent != task.agent:
        return "another agent"
    if _composed(request.verify) != _composed(task.verify):
        return "another `verify`"
    if _noted(task_store, _ATTACHMENTS) != task.attachments:
        return "other files, or from another batch"
    return None


def _composed(text: str | None) -> str:
    return unicodedata.normalize("NFC", _tidied(text) or "")


async def _start(client: Client, task: BatchTask, fingerprint: str | None) -> None:
    prefix = TaskStore(client.store, task.id).prefix
    notes = {_ATTACHMENTS: task.attachments, _FINGERPRINT: fingerprint or ""}
    await asyncio.gather(
        *(asyncio.to_thread(client.store.put, prefix + name, text.encode()) for name, text in notes.items())
    )
    common: dict[str, Any] = {
        "id": task.id,
        "agent": task.agent,
        "verify": task.verify,
        "limits": task.limits,
        "background": True,
    }
    if fork := task.fork:
        project = client.settings.project
        await client.fork(
            fork.task, fork.step, say=task.prompt or None, model=task.model, project=project, **common
        )
    else:
        await client.start(task.prompt, manifest=task.manifest, **common)


async def _finish(client: Client, task: BatchTask, earlier: Status | None, fingerprint: str | None) -> Status:
    if earlier is None:
        await _start(client, task, fingerprint)
    elif earlier.ended:
        await client.resume(task.id, limits=task.limits)
    while True:
        try:
            return await client.wait(task.id)
        except Outage:  # The task survives the outage, so it still counts towards the concurrency.
            await asyncio.sleep(1)


def _was_interrupted(status: Status) -> bool:
    """Whether the task's request is stored, but Temporal has no workflow for it."""
    return status.error is not None and status.error.kind == INTERRUPTED


def _failed(task: BatchTask, error: OutlastError | Outage) -> Status:
    return Status(id=task.id, state="failed", error=Failure(kind=error.kind, message=error.message))


async def _each(
    items: Iterable[T], work: Callable[[T], Coroutine[Any, Any, None]], at_once: int, begun: Iterable[T] = ()
) -> None:
    """Run `work` on the items in order, `at_once` at a time.

    Those in `begun` start at once, but count too.
    """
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
