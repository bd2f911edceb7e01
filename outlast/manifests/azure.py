"""Reading Azure Blob Storage."""

from collections.abc import Iterator
from contextlib import contextmanager

from outlast.core.errors import Outage, OutlastError
from outlast.manifests.entries import AzureBlob, secret
from outlast.manifests.objects import ListedObject
from outlast.manifests.paths import invalid, missing, shown
from outlast.storage.snapshots.changes import CHUNK_BYTES

try:
    from azure.core import MatchConditions
    from azure.core.exceptions import AzureError, HttpResponseError, ResourceNotFoundError
    from azure.storage.blob import BlobProperties, ContainerClient
except ImportError:
    raise OutlastError("missing_package", "AzureBlob needs its SDK: pip install azure-storage-blob") from None


class AzureContainer:
    def __init__(self, entry: AzureBlob) -> None:
        self.label = f"Azure's {shown(f'{entry.container}/{entry.path}')}"
        self.variable = entry.connection_string_env
        try:
            self.client = ContainerClient.from_connection_string(
                secret(self.variable),
                entry.container,
                max_single_get_size=CHUNK_BYTES,
                max_chunk_get_size=CHUNK_BYTES,
                retry_total=2,
                initial_backoff=0,
                increment_base=1,
                random_jitter_range=1,
            )
        except ValueError:
            raise invalid(f"{self.variable} does not hold an Azure Storage connection string.") from None

    def find(self, key: str) -> ListedObject | None:
        with self._errors():
            try:
                return _listed(self.client.get_blob_client(key).get_blob_properties())
            except ResourceNotFoundError:
                return None

    def list(self, prefix: str) -> Iterator[ListedObject]:
        with self._errors():
            yield from map(_listed, self.client.list_blobs(name_starts_with=prefix, include=["metadata"]))

    def read(self, listed: ListedObject) -> Iterator[bytes]:
        with self._errors():
            yield from self.client.download_blob(
                listed.key, etag=listed.etag, match_condition=MatchConditions.IfNotModified, decompress=False
            ).chunks()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        # The SDK's messages are left out: they can quote the address, and a SAS is part of that.
        try:
            yield
        except AzureError as error:
            status = (isinstance(error, HttpResponseError) and error.status_code) or 0
            if status == 412:
                raise Outage(
                    "source_changed", f"{self.label} changed while it was copied. Try again."
                ) from None
            if status == 404:
                raise missing(f"There is nothing at {self.label}. Check the container's name.") from None
            if 400 <= status < 500 and status not in (408, 429):
                raise OutlastError(
                    "source_refused", f"{self.label} was refused (HTTP {status}). Check {self.variable}."
                ) from None
            cause = status or type(error).__name__
            raise Outage("source_unreachable", f"Cannot reach {self.label} ({cause}).") from None


def _listed(blob: BlobProperties) -> ListedObject:
    # Accounts with a hierarchical namespace list each directory as an empty blob with this mark.
    is_folder = blob.name.endswith("/") or (blob.metadata or {}).get("hdi_isfolder") == "true"
    return ListedObject(blob.name, blob.size, blob.last_modified, blob.etag, is_folder)
