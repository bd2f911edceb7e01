"""Both halves of the protocol by which shared objects are deleted while tasks keep writing.

A writer stores its claim and then looks for a lock. A collector stores its lock and then looks for claims.
So one of them sees the other: the collector spares the object, or the writer waits and stores it afresh.
"""

import time
import uuid
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor

from outlast.core.errors import Outage
from outlast.core.text import digest
from outlast.storage.snapshots.objects import SHARED, compress, unpack
from outlast.storage.stores.base import Store, StoredObject
from outlast.storage.stores.keys import TASKS, task_prefix

CLAIMS = "claims/"
LOCKS = "locks/gc/"
LOCK_SECONDS = 900
"""Writers ignore a lock that is older than this, since its collector must have died."""
SWEEP_SECONDS = 300
"""After this, a collector starts no delete. The gap covers slow requests and clocks that disagree."""
WAIT_SECONDS = 30
DELETE_BATCH = 1000


def claim(store: Store, task: str, keys: Iterable[str]) -> None:
    """Keep shared objects while the task's folder exists. Check that they exist only after this returns."""
    data = "\n".join(sorted(keys)).encode()
    store.create(task_prefix(task) + CLAIMS + digest(data), compress(data))
    deadline = time.monotonic() + WAIT_SECONDS
    pause = 0.02
    while not all(map(_expired, store.list(LOCKS))):
        if time.monotonic() >= deadline:
            raise Outage("store_busy", f"Garbage is being collected in the store {store.url}.", WAIT_SECONDS)
        time.sleep(pause)
        pause = min(2 * pause, 2)


def collect(store: Store, *, dry_run: bool = False, without: Collection[str] = ()) -> list[StoredObject]:
    """Deletes the shared objects that no task claims, and returns them. Delete ended tasks' folders first.

    For a dry run, `without` holds the `task_prefix` of each task that a real run would have deleted.
    """
    if without and not dry_run:
        raise ValueError("Only a dry run can leave out the claims of tasks that still exist.")
    garbage = {found.key: found for found in store.list(SHARED)}
    seen: set[str] = set()

    def spare_claimed() -> None:
        folders = {f"{TASKS}{name}/" for name in store.folders(TASKS)}.difference(without)
        with ThreadPoolExecutor(16) as pool:
            for keys in pool.map(lambda folder: _claimed(store, folder, seen), folders):
                for key in keys:
                    garbage.pop(key, None)

    spare_claimed()  # Do most of the reading now, before the lock holds up writers.
    if dry_run or not garbage:
        return list(garbage.values())

    lock = LOCKS + uuid.uuid4().hex
    deadline = time.time() + SWEEP_SECONDS  # Use the wall clock, which also runs while a machine sleeps.
    store.create(lock, b"")
    try:
        spare_claimed()
    except BaseException:
        store.delete([lock])
        raise
    # A delete that fails may still take effect later, so from here a failure leaves the lock to expire.
    doomed = list(garbage)
    for start in range(0, len(doomed), DELETE_BATCH):
        if time.time() >= deadline:
            store.delete([lock])
            raise Outage("store_busy", f"Collecting garbage in {store.url} ran out of time: run it again.")
        store.delete(doomed[start : start + DELETE_BATCH])
    store.delete([lock, *(found.key for found in store.list(LOCKS) if _expired(found))])
    return list(garbage.values())


def _claimed(store: Store, folder: str, seen: set[str]) -> set[str]:
    """The keys in those claims of one task that have not been read yet."""
    keys: set[str] = set()
    for found in store.list(folder + CLAIMS):
        if found.key not in seen and (stored := store.get(found.key)) is not None:
            keys.update(unpack(store, found.key, stored).decode().split("\n"))
            seen.add(found.key)
    return keys


def _expired(lock: StoredObject) -> bool:
    return time.time() - lock.modified.timestamp() > LOCK_SECONDS
