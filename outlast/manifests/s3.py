"""Reading an S3 or R2 bucket that is not the store, and uploading attachments as plain objects."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from boto3.exceptions import S3UploadFailedError
from boto3.s3.transfer import TransferConfig
from botocore import exceptions

from outlast.core.errors import Outage, OutlastError
from outlast.core.text import preview
from outlast.manifests.entries import BucketEntry, secret
from outlast.manifests.objects import ListedObject
from outlast.manifests.paths import missing, shown, split_s3
from outlast.storage.snapshots.changes import CHUNK_BYTES
from outlast.storage.stores.bucket import Bucket, code_of, status_of


class S3Bucket(Bucket):
    def __init__(self, entry: BucketEntry) -> None:
        self.label = shown(entry.url)
        keys = [secret(name) for name in (entry.access_key_env, entry.secret_key_env) if name]
        super().__init__(split_s3(entry.url)[0], keys, entry.endpoint, entry.region)
        url = self.client.meta.endpoint_url.rstrip("/")
        self.endpoint = (
            None if re.fullmatch(r"s3([.-][a-z0-9-]+)?\.amazonaws\.com", urlsplit(url).netloc) else url
        )
        """The server's address, from the entry or the environment. None for Amazon's own."""

    def credentials(self) -> dict[str, str]:
        with self.errors():
            found = self.session.get_credentials()
            if not found:
                raise exceptions.NoCredentialsError
            frozen = found.get_frozen_credentials()
        variables = {
            "AWS_ACCESS_KEY_ID": frozen.access_key,
            "AWS_SECRET_ACCESS_KEY": frozen.secret_key,
            "AWS_SESSION_TOKEN": frozen.token,
        }
        return {name: value for name, value in variables.items() if value}

    def has_any(self, prefix: str) -> bool:
        return "Contents" in next(self.pages(prefix, MaxKeys=1))

    def find(self, key: str) -> ListedObject | None:
        with self.errors():
            try:
                head = self.client.head_object(Bucket=self.bucket, Key=key)
            except exceptions.ClientError as error:
                # Keys that are limited to the folder `key` get a 403 here. If the keys are wrong, listing
                # fails next.
                if status_of(error) in (403, 404):
                    return None
                raise
        return ListedObject(key, head["ContentLength"], head["LastModified"], head["ETag"], is_folder=False)

    def list(self, prefix: str) -> Iterator[ListedObject]:
        for page in self.pages(prefix):
            for item in page.get("Contents", ()):
                key = item["Key"]
                yield ListedObject(key, item["Size"], item["LastModified"], item["ETag"], key.endswith("/"))

    def read(self, listed: ListedObject) -> Iterator[bytes]:
        with self.errors():
            reply = self.client.get_object(Bucket=self.bucket, Key=listed.key, IfMatch=listed.etag)
            with closing(reply["Body"]) as body:
                yield from body.iter_chunks(CHUNK_BYTES)

    def upload(self, file: Path | None, key: str, sent: Callable[[int], None]) -> None:
        """Upload a file, or with None the marker of an empty folder."""
        with self.errors():
            if file is None:
                self.client.put_object(Bucket=self.bucket, Key=key, Body=b"")
                return
            # Callers upload many files at once, so only a large one is worth threads of its own.
            config = TransferConfig(use_threads=file.stat().st_size > 16 * CHUNK_BYTES, max_concurrency=4)
            try:
                self.client.upload_file(str(file), self.bucket, key, Callback=sent, Config=config)
            except S3UploadFailedError as error:
                raise error.__context__ or error from None

    def delete(self, key: str) -> None:
        with self.errors():
            self.client.delete_object(Bucket=self.bucket, Key=key)

    def unavailable(self, cause: str, retry_after: float | None = None) -> Exception:
        return Outage("source_unreachable", f"{self.label} {preview(cause, 200)}", retry_after)

    def refused(self, error: exceptions.ClientError) -> Exception:
        status, code = status_of(error), preview(code_of(error))
        if status == 412:
            return Outage("source_changed", f"{self.label} changed while it was copied. Try again.")
        if status == 404:
            return missing(f"There is nothing at {self.label} ({code}). Check the address.")
        return OutlastError(
            "source_refused", f"{self.label} was refused ({code}). Check the keys and the endpoint."
        )

    def misconfigured(self, error: Exception) -> Exception:
        return OutlastError(
            "source_refused",
            f"Cannot use {self.label} ({preview(str(error), 200)}). Check the AWS variables.",
        )
