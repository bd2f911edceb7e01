"""Mounts as they are stored, which of them a worker allows, and their keys."""

from collections.abc import Iterable, Sequence

from outlast.core.errors import OutlastError
from outlast.manifests.entries import Mount
from outlast.manifests.paths import invalid, is_plain, shown, split_s3_folder
from outlast.sandboxes.provider import BucketMount
from outlast.storage.checkpoints.manifest import StoredMount
from outlast.storage.snapshots.collect import LOCKS
from outlast.storage.snapshots.objects import SHARED
from outlast.storage.stores.base import Store
from outlast.storage.stores.keys import TASKS, task_prefix


def stored_mount(path: str, entry: Mount) -> StoredMount:
    fields = {name: getattr(entry, name) for name in StoredMount.model_fields if name != "path"}
    return StoredMount(path=path, **fields)


def mount_entry(mount: StoredMount) -> Mount:
    """Validates a stored mount. A starter wrote it, and a worker does not trust starters."""
    if not is_plain(mount.path):
        raise invalid(f"{shown(mount.path)} is not inside the workspace.")
    return Mount(**mount.model_dump(exclude={"path"}))


def attachments_url(task: str, store: Store) -> str:
    """Where the task's mounted attachments are kept."""
    if not _is_s3(store):
        raise OutlastError(
            "mount_needs_s3",
            "Attachments can be mounted only from S3. Set OUTLAST_STORE=s3://…, or copy them.",
        )
    return f"{_folder(store.url)}{task_prefix(task)}attachments/"


def check_allowed(mount: StoredMount, task: str, store: Store, mountable: Sequence[str | Mount]) -> None:
    """Refuse a task's mount unless the agent lets tasks use the worker's keys for it."""
    mount_entry(mount)
    if not _uses_defaults(mount):
        raise _refused(mount, "only an agent's own mount can choose an endpoint, a region or keys.")
    if _is_attachment(mount, task, store):
        return
    grants = [stored_mount(mount.path, Mount(each) if isinstance(each, str) else each) for each in mountable]
    grants = [grant for grant in grants if _uses_defaults(grant) and _below(mount.url, grant.url)]
    if not grants:
        raise _refused(mount, "it is not below a prefix that the agent lists as `mountable`.")
    if not mount.read_only and all(grant.read_only for grant in grants):
        raise _refused(mount, "the agent lets tasks mount it only read-only.")


def check_apart_from_store(mount: StoredMount, task: str, store: Store) -> None:
    """Refuse a mount through which a sandbox could read or rewrite checkpoints."""
    if not _is_s3(store) or _is_attachment(mount, task, store):
        return
    root = _folder(store.url)
    # A store at a bucket's root may share the bucket with other folders.
    ours = [root] if split_s3_folder(root)[1] else [root + name for name in (TASKS, SHARED, LOCKS)]
    # Compare only bucket names and prefixes, since one server can have many addresses.
    if any(_below(mount.url, folder) or _below(folder, mount.url) for folder in ours):
        raise _refused(mount, "it overlaps the store, which holds every task. Mount a prefix beside it.")


def bucket_mounts(mounts: Iterable[StoredMount]) -> tuple[BucketMount, ...]:
    """The mounts with this worker's keys, from the usual AWS chain unless a mount names its own."""
    return tuple(map(_with_keys, mounts))


def _with_keys(mount: StoredMount) -> BucketMount:
    from outlast.manifests.s3 import S3Bucket

    bucket = S3Bucket(mount_entry(mount))
    name, prefix = split_s3_folder(mount.url)
    return BucketMount(
        mount.path, name, prefix, mount.read_only, bucket.endpoint, bucket.region, bucket.credentials()
    )


def _uses_defaults(mount: StoredMount) -> bool:
    return mount == StoredMount(path=mount.path, url=mount.url, read_only=mount.read_only)


def _is_s3(store: Store) -> bool:
    return store.url.startswith("s3://")


def _is_attachment(mount: StoredMount, task: str, store: Store) -> bool:
    return mount.read_only and _is_s3(store) and _below(mount.url, attachments_url(task, store))


def _folder(url: str) -> str:
    return "s3://{}/{}".format(*split_s3_folder(url))


def _below(url: str, prefix: str) -> bool:
    return _folder(url).startswith(_folder(prefix))


def _refused(mount: StoredMount, cause: str) -> OutlastError:
    return OutlastError(
        "mount_refused", f"{shown(mount.url)} cannot be mounted at {shown(mount.path)}: {cause}"
    )
