"""Shows a step's output to watchers while it runs: through the store, outside workflow history."""

import asyncio
import logging
import secrets
from types import TracebackType
from typing import Self

from outlast.core.errors import Outage, OutlastError
from outlast.core.text import well_formed
from outlast.storage.checkpoints.records import Live
from outlast.storage.checkpoints.task_store import TaskStore

logger = logging.getLogger(__name__)

TAIL_CHARACTERS = 64_000
FIRST_WRITE_AFTER_S = 0.25
"""A step that ends within this time of its first output writes no live output."""


class LiveOutput:
    """Overwrites one object for each task, so nothing needs cleaning up and a watcher polls one key."""

    def __init__(self, task_store: TaskStore, step: int) -> None:
        self._task_store, self._step = task_store, step
        # Cloudflare R2 allows only one write a second to the same key.
        self._interval_s = 1.0 if task_store.store.url.startswith("s3://") else 0.2
        self._tail, self._total = "", 0
        self._activity_attempt = ""
        self._flusher: asyncio.Task[None] | None = None

    def write(self, text: str) -> None:
        self._tail = (self._tail + text)[-TAIL_CHARACTERS:]
        self._total += len(text)
        if self._flusher is None or self._flusher.done():
            self._flusher = asyncio.create_task(self._flush())

    async def _flush(self) -> None:
        if not self._activity_attempt:
            self._activity_attempt = secrets.token_hex(4)
            await asyncio.sleep(FIRST_WRITE_AFTER_S)
        shown = 0
        while shown < self._total:
            shown, text = self._total, well_formed(self._tail)
            live = Live(step=self._step, attempt=self._activity_attempt, offset=shown - len(text), text=text)
            try:
                await asyncio.to_thread(self._task_store.put_live, live)
            except (Outage, OutlastError) as error:
                logger.debug("Live output was not stored: %s", error)
            await asyncio.sleep(self._interval_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._flusher:
            self._flusher.cancel()
