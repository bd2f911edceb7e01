"""The tree of sub-agents, attempts and forks around one task."""

import asyncio
from functools import cache

from outlast.client import Client, TaskSummary, stored
from outlast.core.text import preview
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.records import Origin
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.stores.base import Store
from outlast.web.bodies import Relative, kept_attempt
from outlast.web.context import MAX_AGE_S

MAX_ANCESTORS = 20
MAX_CHILDREN = 100
MAX_STEPS_TO_ADOPTION = 20
"""While attempts run, their parent adds a step only when it is resumed."""


async def family_of(client: Client, task: str) -> Relative:
    """From the first ancestor down to the task, with the task's siblings and its children."""
    # This raises if the task is unknown.
    await asyncio.to_thread(stored.last_step, TaskStore(client.store, task))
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
        self._winner = cache(self._find_winner)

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
        if request.parent and origin:
            relative.relation, relative.kept = "attempt", self._winner(origin)
            relative.reason = None if relative.kept == task else self._why_lost(task, relative.kept)
        elif request.parent:
            relative.relation = "sub-agent"
        elif origin:
            relative.relation, relative.step = "fork", origin.step
            said = MessageLog(TaskStore(self._store, task)).get(1)
            relative.message = preview(said.text, 200) if said else None
        return relative, request.parent or (origin.task if origin else None)

    def _find_winner(self, origin: Origin) -> str | None:
        """The attempt that was kept, of those that began at that step."""
        parent = TaskStore(self._store, origin.task)
        last = min(parent.highest("steps") or 0, origin.step + MAX_STEPS_TO_ADOPTION)
        for checkpoint in map(parent.at, range(origin.step + 1, last + 1)):
            if kept := kept_attempt(checkpoint.kind, checkpoint.summary):
                request = TaskStore(self._store, kept).request()
                return kept if request and request.forked_from == origin else None
        return None

    def _why_lost(self, attempt: str, winner: str | None) -> str | None:
        task_store = TaskStore(self._store, attempt)
        latest = task_store.latest()
        end = task_store.end(latest.step if latest else None)
        if end and end.error:
            return end.error.message
        if not winner:
            return None
        if latest and latest.state.next == "done":
            return "It passed too, but another attempt passed first."
        had_failed = " It had failed the check before." if latest and latest.state.failed_checks else ""
        return f"It was stopped, because another attempt passed first.{had_failed}"

    def _children(self, task: str) -> list[Relative]:
        uses = TaskStore(self._store, task).uses.all().values()
        offspring = dict.fromkeys(use.of for use in uses if use.kind == "fork")
        found = map(self._relative, [*offspring][-MAX_CHILDREN:])
        return [relative for relative, above in found if above == task]
