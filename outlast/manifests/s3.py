"""Reading an S3 or R2 bucket that is not the store, and uploading attachments as plain objects."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import boto3
from boto3.exceptions import S3UploadFailedError
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from outlast.core.errors import Outage, OutlastError
from outlast.core.text import preview
from outlast.manifests.entries import BucketEntry, secret
from outlast.manifests.objects import READ_AHEAD, ListedObject
from outlast.manifests.paths import missing, shown, split_s3
from outlast.storage.snapshots.changes import CHUNK_BYTES

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

CONFIG = Config(
    connect_timeout=10,
    max_pool_connections=2 * READ_AHEAD,
    # R2 refuses the checksum headers that boto3 sends by default.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


class S3Bucket:
    def __init__(self, entry: BucketEntry) -> None:
        self.name, _ = split_s3(entry.url)
        self.label = shown(entry.url)
        keys = [secret(name) for name in (entry.access_key_env, entry.secret_key_env) if name]
        with self._errors():
            self.session = boto3.Session(keys[0], keys[1]) if keys else boto3.Session()
            self.region: str | None = entry.region or self.session.region_name
            self.client = self._connect(entry.endpoint)
            url = self.client.meta.endpoint_url.rstrip("/")
            host = urlsplit(url).netloc
            if host.endswith(".r2.cloudflarestorage.com"):
                # R2 refuses the names of AWS regions, which a profile meant for AWS may set.
                self.region = "auto"
                self.client = self._connect(url)
        self.endpoint = None if re.fullmatch(r"s3([.-][a-z0-9-]+)?\.amazonaws\.com", host) else url
        """From the entry or the environment, or None for Amazon's own."""

    def _connect(self, endpoint: str | None) -> "S3Client":
        return self.session.client("s3", endpoint_url=endpoint, region_name=self.region, config=CONFIG)

    def credentials(self) -> dict[str, str]:
        with self._errors():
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
        with self._errors():
            return "Contents" in self.client.list_objects_v2(Bucket=self.name, Prefix=prefix, MaxKeys=1)

    def find(self, key: str) -> ListedObject | None:
        with self._errors():
            try:
                head = self.client.head_object(Bucket=self.name, Key=key)
            except exceptions.ClientError as error:
                # Keys limited to the folder `key` are refused here. If they are bad, listing says so.
                if _status(error) in (403, 404):
                    return None
                raise
        return ListedObject(key, head["ContentLength"], head["LastModified"], head["ETag"], is_folder=False)

    def list(self, prefix: str) -> Iterator[ListedObject]:
        with self._errors():
            for page in self.client.get_paginator("list_objects_v2").paginate(
                Bucket=self.name, Prefix=prefix
            ):
                for item in page.get("Contents", ()):
                    key = item["Key"]
                    yield ListedObject(
                        key, item["Size"], item["LastModified"], item["ETag"], key.endswith("/")
                    )

    def read(self, listed: ListedObject) -> Iterator[bytes]:
        with self._errors():
            reply = self.client.get_object(Bucket=self.name, Key=listed.key, IfMatch=listed.etag)
            with closing(reply["Body"]) as body:
                yield from body.iter_chunks(CHUNK_BYTES)

    def upload(self, file: Path | None, key: str, sent: Callable[[int], None]) -> None:
        """Upload a file, or with None the marker of an empty folder."""
        with self._errors():
            if file is None:
                self.client.put_object(Bucket=self.name, Key=key, Body=b"")
                return
            # Callers upload many files at once, so only a large one is worth threads of its own.
            config = TransferConfig(use_threads=file.stat().st_size > 16 * CHUNK_BYTES, max_concurrency=4)
            self.client.upload_file(str(file), self.name, key, Callback=sent, Config=config)

    def delete(self, key: str) -> None:
        with self._errors():
            self.client.delete_object(Bucket=self.name, Key=key)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            try:
                yield
            except S3UploadFailedError as error:
                raise error.__context__ or error from None
        except exceptions.ClientError as error:
            raise self._refusal(_status(error), error.response.get("Error", {}).get("Code", "")) from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
        ) as error:
            raise Outage(
                "source_unreachable", f"Cannot reach {self.label}: {preview(str(error), 200)}"
            ) from None
        except exceptions.BotoCoreError as error:
            raise OutlastError(
                "source_refused",
                f"Cannot use {self.label} ({preview(str(error), 200)}). Check the AWS variables.",
            ) from None

    def _refusal(self, status: int, code: str) -> Exception:
        code = preview(code)
        if status == 412:
            return Outage("source_changed", f"{self.label} changed while it was copied. Try again.")
        if status >= 500 or status in (408, 429):
            return Outage("source_unreachable", f"Cannot reach {self.label} ({code}).")
        if status == 404:
            return missing(f"There is nothing at {self.label} ({code}). Check the address.")
        return OutlastError(
            "source_refused", f"{self.label} was refused ({code}). Check the keys and the endpoint."
        )


def _status(error: exceptions.ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]
