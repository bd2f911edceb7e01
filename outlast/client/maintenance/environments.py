"""Which builds of environments `gc` removes. Blocking."""

from dataclasses import dataclass, field
from datetime import timedelta

from outlast.storage.checkpoints.environments import ENVIRONMENTS, Builds
from outlast.storage.checkpoints.records import now
from outlast.storage.stores.base import Store
from outlast.storage.stores.keys import task_prefix

SILENT_BUILD = timedelta(hours=1)
"""A build whose record is this old is dead, since a running build rewrites it every few seconds."""


@dataclass
class Environments:
    kept: int = 0
    unused: int = 0
    records: list[str] = field(default_factory=list)
    """The keys to delete: those of unused environments, and of builds that failed or were replaced."""
    is_due: dict[str, bool] = field(default_factory=dict)
    """Whether each build is to be removed, by the prefix of its folder."""


def judge_environments(store: Store, older_than: timedelta) -> Environments:
    found = Environments()
    for key in store.folders(ENVIRONMENTS):
        builds = Builds(store, key)
        for place, build in enumerate(builds.all()):
            is_current = place == 0 and build.state == "built"
            age = SILENT_BUILD if build.state == "building" else older_than if is_current else timedelta.min
            found.is_due[task_prefix(build.folder)] = is_due = now() - build.at >= age
            found.records += [builds.key_of(build)] * is_due
            found.kept += is_current and not is_due
            found.unused += is_current and is_due
    return found
