"""Lists tasks without starting the embedded server, which takes much longer than the listing itself.

The store has the ended tasks, but only Temporal knows whether an open one runs, is paused or waits for a
person. Nothing changes in a stopped server, so whoever stops it first notes its open tasks.
"""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel, ValidationError
from temporalio.service import RPCError

from outlast.client.listing import rows
from outlast.client.listing.index import TaskIndex
from outlast.client.listing.search import read_request
from outlast.client.listing.sources import NoWorkflows
from outlast.client.types import TaskSummary
from outlast.core.contracts import TASK_WORKFLOW, Status
from outlast.core.errors import Error
from outlast.core.queues import shared_queue
from outlast.core.settings import Settings
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.stores.base import Store
from outlast.storage.stores.directory import DirectoryStore
from outlast.storage.stores.keys import TASKS
from outlast.temporal import embedded, rpc

logger = logging.getLogger(__name__)

MAX_TASKS_FROM_STORE = 300
"""Reading more tasks than this from a directory takes longer than starting the embedded server."""
NOTE_TIMEOUT_S = 1


class _Note(BaseModel):
    task_queue: str
    codec: str | None
    open: list[tuple[TaskSummary, Status | None]] = []


def note_open_tasks(settings: Settings) -> bytes:
    """The note for `embedded.last_note`. It is empty if the server does not answer quickly. Blocking."""
    try:
        with ThreadPoolExecutor(1) as thread:  # The caller's own event loop may be running.
            note = thread.submit(asyncio.run, asyncio.wait_for(_note(settings), NOTE_TIMEOUT_S)).result()
        return note.model_dump_json().encode()
    except (Error, RPCError, TimeoutError, ValueError) as error:
        logger.debug("The open tasks could not be noted: %r", error)
        return b""


async def _note(settings: Settings) -> _Note:
    temporal = await rpc.connect(settings)
    listed = temporal.list_workflows(f"WorkflowType='{TASK_WORKFLOW}' AND ExecutionStatus='Running'")
    tasks = {each.id async for each in listed if shared_queue(each.task_queue) == settings.task_queue}
    # Temporal's list may lag behind a workflow, and its description never does.
    described = await asyncio.gather(*(rpc.describe(temporal, task) for task in tasks))
    found = [await rows.from_execution(each) for each in described if each and rpc.is_open(each)]
    opened = [(row.summary, row.status) for row in found]
    return _Note(task_queue=settings.task_queue, codec=settings.codec, open=opened)


def index_without_server(settings: Settings, store: Store) -> TaskIndex | None:
    """None unless the store is quick to read, and each of its tasks has ended or is in the note. Blocking."""
    if not isinstance(store, DirectoryStore):
        return None
    noted = _noted_rows(settings)
    known = {row.prefix for row in noted}
    try:
        prefixes = {f"{TASKS}{folder}/" for folder in store.folders(TASKS)} - known
        if len(prefixes) > MAX_TASKS_FROM_STORE or any(_may_be_open(store, each) for each in prefixes):
            return None
    except Error:
        return None
    return TaskIndex(NoWorkflows(), store, settings.task_queue, known_open=noted)


def _noted_rows(settings: Settings) -> list[rows.Row]:
    try:
        note = _Note.model_validate_json(embedded.last_note(settings.home))
    except ValidationError:
        return []
    is_ours = (note.task_queue, note.codec) == (settings.task_queue, settings.codec)
    return [rows.Row(*each) for each in note.open if is_ours]


def _may_be_open(store: Store, prefix: str) -> bool:
    request = read_request(store, prefix)
    if request is None:
        return False
    task_store = TaskStore(store, request.task)
    step = task_store.highest("steps")
    starts = [use.at for use in task_store.uses.all().values() if use.kind in ("start", "run")]
    if end := task_store.end(step):
        return any(started_at > end.at for started_at in starts)
    # A sub-agent that has never begun is open only while its parent is.
    return not request.parent or step is not None or bool(starts)
