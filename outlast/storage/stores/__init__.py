"""Where checkpoints and snapshots are kept: an S3 bucket or a directory."""

import json
import uuid
from pathlib import Path

from outlast.core.error_kinds import CORRUPT_OBJECT
from outlast.core.errors import OutlastError
from outlast.storage.stores.base import Store, StoredObject
from outlast.storage.stores.directory import DirectoryStore

__all__ = ["FORMAT", "Store", "StoredObject", "identify", "open_store"]

FORMAT = 1
ROOT_KEY = "outlast.json"


def open_store(url: str) -> Store:
    """The store at `s3://bucket/prefix`, or in a directory. Nothing is read or written yet."""
    if url.startswith("s3://"):
        from outlast.storage.stores.s3 import S3Store

        return S3Store(url)
    if not url or "://" in url:
        raise OutlastError(
            "bad_store", f"{url!r} is no store: set OUTLAST_STORE to s3://bucket/prefix or to a directory."
        )
    return DirectoryStore(Path(url))


def identify(store: Store) -> str:
    """The id that the store got on first use, by which two machines can tell that they share it."""
    data = store.get(ROOT_KEY)
    if data is None:
        store.create(ROOT_KEY, json.dumps({"format": FORMAT, "id": uuid.uuid4().hex}).encode())
        data = store.get(ROOT_KEY) or b""
    try:
        root = json.loads(data)
        if root["format"] > FORMAT:
            raise OutlastError(
                "store_format",
                f"The store {store.url} has format {root['format']}, and this release reads up to {FORMAT}: "
                "upgrade Outlast.",
            )
        return str(root["id"])
    except (ValueError, KeyError, TypeError):
        raise OutlastError(
            CORRUPT_OBJECT, f"The object {ROOT_KEY} in {store.url} is damaged: restore it from a backup."
        ) from None
