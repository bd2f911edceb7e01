"""A manifest as it is stored."""

from pydantic import BaseModel

from outlast.storage.snapshots import Snapshot


class StoredMount(BaseModel, frozen=True, extra="forbid"):
    """A mount, with the names of the variables that hold its access keys, and not the keys themselves."""

    path: str
    url: str
    read_only: bool = True
    endpoint: str | None = None
    region: str | None = None
    access_key_env: str | None = None
    secret_key_env: str | None = None


class Resolved(BaseModel, frozen=True):
    """A manifest whose sources have been read. It holds no secret and names no local file."""

    snapshot: Snapshot = Snapshot()
    descriptions: dict[str, str] = {}
    """The descriptions of entries, by path. The empty path has the description of the whole workspace."""
    mounts: tuple[StoredMount, ...] = ()
    notices: tuple[str, ...] = ()
    """Lines for the user and the model about files that did not come."""
    source: str | None = None
    """A hash of where the files came from.

    None if their origin does not tell who wrote them, as in an upload.
    """
