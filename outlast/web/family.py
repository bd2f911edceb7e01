"""The tree of sub-agents, attempts and forks around one task."""

import asyncio

from outlast.client import Client, TaskSummary, stored
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.stores.base import Store
from outlast.web.bodies import Relative
from outlast.web.context import MAX_AGE_S

MAX_ANCESTORS = 20
MAX_CHILDREN = 100


async def family_of(client: Client, task: str) -> Relative:
    """From the first ancestor down to the task, with the task's siblings and its children."""
    await asyncio.to_thread(stored.last_step, TaskStore(client.store, task))  # Names an unknown task.
    listed = {summary.id: summary for summary in await client.index.find(max_age_s=MAX_AGE_S)}
    return await asyncio.to_thread(_Family(client.store, listed).around, task)


class _Family:
    def __init__(self, store: Store, listed: dict[str, TaskSummary]) -> None:
        self._store, self._listed = store, listed

    def around(self, task: str) -> Relative:
        node, above = self._relative(task)
        node.children = self._children(task)
        for generation in range(MAX_ANCESTORS):
            if above is None:
                break
            siblings = self._children(above) if generation == 0 else []
            children = [node if sibling.id == node.id else sibling for sibling in siblings]
            children += [] if node in children else [node]
            node, above = self._relative(above)
            node.children = children
        return node

    def _relative(self, task: str) -> tuple[Relative, str | None]:
        """The task, and the id of the one that it comes from."""
        request = TaskStore(self._store, task).request()
        relative = Relative(id=task, task=self._listed.get(task))
        if request and request.forked_from:
            relative.relation, relative.step = "fork", request.forked_from.step
            return relative, request.forked_from.task
        return relative, None

    def _children(self, task: str) -> list[Relative]:
        uses = TaskStore(self._store, task).uses.all().values()
        forks = [use.of for use in uses if use.kind == "fork"]
        helpers = [summary.id for summary in reversed(self._listed.values()) if summary.parent == task]
        found = map(self._relative, list(dict.fromkeys([*helpers, *forks]))[-MAX_CHILDREN:])
        return [relative for relative, above in found if above == task]
