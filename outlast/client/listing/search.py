"""Searching whole prompts, which are in the store. Blocking."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

from cachetools import LRUCache, cached

from outlast.client.types import TaskSummary
from outlast.core.errors import OutlastError
from outlast.storage.checkpoints.codec import decode
from outlast.storage.checkpoints.records import Request
from outlast.storage.stores.base import Store
from outlast.storage.stores.keys import task_prefix

CACHED_CHARACTERS = 64_000_000
READERS = 16


def read_request(store: Store, prefix: str) -> Request | None:
    """The request in that folder. None if it is missing or damaged; `outlast check` reports damage."""
    data = store.get(prefix + "request")
    try:
        return None if data is None else decode(Request, prefix + "request", data)
    except OutlastError:
        return None


class PromptSearch:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._cache: LRUCache[str, str] = LRUCache(CACHED_CHARACTERS, len)
        self._prompt = cached(self._cache, key=str, lock=threading.Lock())(self._read)

    def matching(self, tasks: list[TaskSummary], search: str) -> list[TaskSummary]:
        # Words between quotes must stand together. A quote that is not closed yet is no part of a word.
        found = re.findall(r'["“”]([^"“”]*)["“”]|([^\s"“”]+)', search.casefold())
        words = [phrase or word for phrase, word in found]

        def matches(task: TaskSummary) -> bool:
            labels = (f"{key}={value}" for key, value in task.labels.items())
            known = " ".join([task.id, task.agent or "", task.title, *labels]).casefold()
            try:
                return all(word in known or word in self._prompt(task.id) for word in words)
            except KeyError:
                return False

        unread = [task for task in tasks if task.id not in self._cache]
        with ThreadPoolExecutor(READERS) as pool:
            read = dict(zip((task.id for task in unread), pool.map(matches, unread), strict=True))
        return [task for task in tasks if (read[task.id] if task.id in read else matches(task))]

    def _read(self, task: str) -> str:
        """The task's prompt, casefolded.

        Raises if the request is not stored yet, so that nothing is cached.
        """
        if request := read_request(self._store, task_prefix(task)):
            return request.prompt.casefold()
        raise KeyError(task)
