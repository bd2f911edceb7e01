"""Attachments that are mounted: a local directory kept in the store as plain objects."""

import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from outlast.core.text import well_formed
from outlast.manifests.entries import Local, Mount
from outlast.manifests.local import LocalSource
from outlast.manifests.mounts import attachments_url
from outlast.manifests.objects import READ_AHEAD
from outlast.manifests.paths import invalid, shown, split_s3_folder
from outlast.storage.checkpoints.manifest import StoredMount
from outlast.storage.stores.base import Store

MAX_KEY_BYTES = 1024


class MountedAttachment:
    """A local directory to mount. It is checked at once, but not stored before `upload`."""

    def __init__(self, at: str, entry: Local, task: str, store: Store, scratch: Path) -> None:
        # The folder is new each time, so that starting a task id twice cannot change the first task's files.
        self.mount = StoredMount(path=at, url=f"{attachments_url(task, store)}{uuid.uuid4().hex}/")
        _, prefix = split_s3_folder(self.mount.url)
        self.source = LocalSource(entry, at, store, scratch)
        if not self.source.root.is_dir():
            raise invalid(
                f"{shown(entry.path)} is not a directory, so it cannot be mounted. Copy it instead."
            )

        self.size = 0
        self.objects: dict[str, Path | None] = {prefix: None}
        """The file for each key, or None for the marker that keeps an empty folder."""
        for path, kind, size in sorted(self.source.listing()):
            local = self.source.on_disk[path]
            if path == at:
                continue
            key = prefix + path.removeprefix(f"{at}/")
            if kind not in ("file", "dir"):
                raise invalid(f"{shown(local)} is a {kind}, which a mount cannot hold. Copy it instead.")
            if key != well_formed(key) or len(key.encode()) >= MAX_KEY_BYTES:
                raise invalid(f"{shown(local)} has a name that a bucket cannot hold. Copy it instead.")
            self.objects.pop(key.rpartition("/")[0] + "/", None)
            if kind == "dir":
                self.objects[f"{key}/"] = None
            else:
                self.objects[key] = Path(local)
                self.size += size

    def upload(self, sent: Callable[[int], None]) -> None:
        from outlast.manifests.s3 import S3Bucket

        bucket = S3Bucket(Mount(self.mount.url))
        with ThreadPoolExecutor(READ_AHEAD) as pool:
            list(pool.map(lambda key: bucket.upload(self.objects[key], key, sent), self.objects))
