"""Pages elsewhere that belong to a task, such as its issue and its pull request. Blocking.

Each link is an object of its own beside the checkpoints, so that an older release can still read the task.
"""

from pydantic import Field

from outlast.core.text import digest
from outlast.storage.checkpoints.records import Record
from outlast.storage.checkpoints.task_store import TaskStore

_FOLDER = "links/"


class Link(Record):
    name: str
    url: str = Field(pattern=r"^https?://")


def add_link(task_store: TaskStore, name: str, url: str) -> None:
    task_store.add(_FOLDER + digest(url, 32), Link(name=name, url=url))


def links_of(task_store: TaskStore) -> list[Link]:
    keys = (found.key for found in task_store.store.list(task_store.prefix + _FOLDER))
    links = (task_store.get(Link, key.removeprefix(task_store.prefix)) for key in keys)
    return sorted(filter(None, links), key=lambda link: link.name)
