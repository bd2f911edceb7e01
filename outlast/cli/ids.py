"""A unique prefix of a task's id serves as the id."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from outlast.core.errors import Outage, OutlastError

if TYPE_CHECKING:
    from outlast.client import Client
    from outlast.storage.stores.base import Store

MAX_MATCHES = 200
SHOWN_MATCHES = 5


def full_id(given: str) -> str:
    """The id that `given` stands for, or else `given` itself, which the command then judges."""
    try:
        matches = _matches(given) if given.isprintable() else []
    except (Outage, OutlastError):  # Many commands need no store when they have the whole id.
        return given
    if len(matches) > 1:
        shown = ", ".join(sorted(matches)[:SHOWN_MATCHES]) + (", …" if matches[SHOWN_MATCHES:] else "")
        raise OutlastError("ambiguous_id", f"More than one task's id starts with {given!r}: {shown}")
    return matches[0] if matches else given


def _matches(given: str) -> list[str]:
    from outlast.client import Client
    from outlast.storage.checkpoints.task_store import TaskStore

    client = Client()
    exact = TaskStore(client.store, given)
    if exact.request() or exact.uses.tombstone():
        return [given]
    matches = list(islice(_ids_starting_with(client.store, given), MAX_MATCHES))
    if not matches:
        return []
    return [given] if asyncio.run(_is_known_to_temporal(client, given)) else matches


def _ids_starting_with(store: "Store", start: str) -> Iterator[str]:
    from outlast.storage.checkpoints.codec import decode
    from outlast.storage.checkpoints.records import Request
    from outlast.storage.stores.keys import TASKS, readable_name

    # A folder's name keeps only some of an id's characters. The request in it has them all.
    readable = readable_name(start)
    for folder in store.folders(TASKS):
        if folder.startswith(readable) and (data := store.get(key := f"{TASKS}{folder}/request")):
            request = decode(Request, key, data)
            if request.task.startswith(start):
                yield request.task


async def _is_known_to_temporal(client: "Client", task: str) -> bool:
    """Whether a workflow has this id. A task started through Temporal is stored only once it has begun."""
    from outlast.temporal import rpc

    with suppress(Outage):
        return await rpc.describe(await client.temporal(), task) is not None
    return False
