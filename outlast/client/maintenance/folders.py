"""Finding tasks' folders by listing the store, for code that does not know the tasks' ids."""

from collections.abc import Iterable

from outlast.storage.stores.base import Store, StoredObject
from outlast.storage.stores.keys import TASKS

THREADS = 16
ATTACHMENTS = "attachments/"
STEPS = "steps/"


def task_prefixes(store: Store) -> list[str]:
    return [f"{TASKS}{name}/" for name in store.folders(TASKS)]


def keys_below(objects: Iterable[StoredObject], folder: str) -> list[str]:
    return [found.key for found in objects if found.key.startswith(folder)]
