"""The builds of environments. Blocking.

Each key has a numbered list of builds, and only the newest counts. Whoever stores the next number builds, and
rewrites that record until the build ends. A build's files lie in a folder like that of an upload.

An environment is a cache: a task takes its own claim on the files that it uses, and one that finds them gone
builds again. So a build can be deleted at any time.
"""

from datetime import datetime
from typing import Literal

from pydantic import Field

from outlast.core.errors import OutlastError
from outlast.storage.checkpoints.codec import decode, encode
from outlast.storage.checkpoints.records import Record, now
from outlast.storage.snapshots import Snapshot
from outlast.storage.stores.base import Store
from outlast.storage.stores.keys import countdown_name, number_in

ENVIRONMENTS = "environments/"


class Build(Record):
    number: int
    folder: str
    """The folder that owns the build's snapshots. It is used wherever a task's id would be."""
    state: Literal["building", "built", "failed", "abandoned"] = "building"
    workspace: Snapshot = Snapshot()
    """The ignored paths that the commands added, and the directories above them."""
    home: Snapshot = Snapshot()
    left_out: str = ""
    """Describes the commands' other changes to the workspace, which the build does not keep."""
    failure: str = ""
    at: datetime = Field(default_factory=now)
    """When the build was last worked on or used."""


class Builds:
    """The builds of one environment."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._prefix = store, f"{ENVIRONMENTS}{key}/"

    def newest(self) -> Build | None:
        found = next(self._store.list(self._prefix, limit=1), None)
        return self._read(found.key) if found else None

    def all(self) -> list[Build]:
        """All builds, newest first."""
        return [build for found in self._store.list(self._prefix) if (build := self._read(found.key))]

    def begin(self, build: Build) -> bool:
        """Store the build under its number. Returns False if another build has taken that number."""
        # False from `create` may also mean that an earlier try of the same request got through.
        key = self.key_of(build)
        return self._store.create(key, encode(build)) or self._read(key) == build

    def update(self, build: Build) -> None:
        self._store.put(self.key_of(build), encode(build.but(at=now())))

    def key_of(self, build: Build) -> str:
        return f"{self._prefix}{countdown_name(build.number)}"

    def _read(self, key: str) -> Build | None:
        if (data := self._store.get(key)) is None:
            return None
        try:
            return decode(Build, key, data)
        except OutlastError:
            # A record that is damaged, or of a newer release, must not stop the next build.
            return Build(number=number_in(key), folder="", state="abandoned")
