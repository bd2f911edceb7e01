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
    root = await asyncio.to_thread(_Family(client.store).around, task)
    if root.children:  # Most tasks stand alone, and their pages need no listing of all the others.
        _describe(root, {summary.id: summary for summary in await client.index.find(max_age_s=MAX_AGE_S)})
    return root


def _describe(relative: Relative, listed: dict[str, TaskSummary]) -> None:
    relative.task = listed.get(relative.id)
    for child in relative.children:
        _describe(child, listed)


class _Family:
    def __init__(self, store: Store) -> None:
        self._store = store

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
        relative = Relative(id=task)
        if request is None:
            return relative, None
        origin = request.forked_from
        if request.parent:
            relative.relation = "attempt" if origin else "sub-agent"
        elif origin:
            relative.relation, relative.step = "fork", origin.step
        return relative, request.parent or (origin.task if origin else None)

    def _children(self, task: str) -> list[Relative]:
        uses = TaskStore(self._store, task).uses.all().values()
        offspring = dict.fromkeys(use.of for use in uses if use.kind == "fork")
        found = map(self._relative, [*offspring][-MAX_CHILDREN:])
        return [relative for relative, above in found if above == task]
