"""A store in a bucket of R2, S3 or anything that speaks their protocol."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from botocore import exceptions

from outlast.core.errors import Outage, OutlastError
from outlast.storage.stores.base import StoredObject
from outlast.storage.stores.bucket import Bucket, code_of, md5, status_of
from outlast.storage.stores.keys import check_folder, check_key

PAGE = 1000
BUSY = (409, 429, 503)
"""How stores answer the losers of a race for one key. R2 takes one write a second to each."""


class S3Store(Bucket):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        bucket, _, folder = url.removeprefix("s3://").partition("/")
        if not bucket:
            raise OutlastError("bad_store", f"{url!r} names no bucket: write s3://bucket/prefix.")
        self.prefix = check_key(folder.strip("/")) + "/" if folder.strip("/") else ""
        """Empty, or ends in `/`."""
        super().__init__(bucket)
        self._bucket_seen = False

    def get(self, key: str) -> bytes | None:
        with self.errors():
            try:
                return self.client.get_object(Bucket=self.bucket, Key=self._name(key))["Body"].read()
            except self.client.exceptions.NoSuchKey:
                return None

    def exists(self, key: str) -> bool:
        with self.errors():
            try:
                self.client.head_object(Bucket=self.bucket, Key=self._name(key))
                found = True
            except exceptions.ClientError as error:
                if status_of(error) != 404:
                    raise
                # The answer to HEAD has no body, so only a GET can say that the whole bucket is missing.
                found = not self._bucket_seen and self.get(key) is not None
        self._bucket_seen = True
        return found

    def put(self, key: str, data: bytes) -> None:
        self._write(key, data, if_absent=False)

    def create(self, key: str, data: bytes) -> bool:
        return self._write(key, data, if_absent=True)

    def list(self, prefix: str, *, after: str = "", limit: int | None = None) -> Iterator[StoredObject]:
        start = {"StartAfter": self.prefix + after} if after else {}
        pages = self.pages(self.prefix + check_folder(prefix), MaxKeys=min(limit or PAGE, PAGE), **start)
        found = (
            StoredObject(item["Key"].removeprefix(self.prefix), item["Size"], item["LastModified"])
            for page in pages
            for item in page.get("Contents", ())
        )
        return islice(found, limit)

    def folders(self, prefix: str) -> Iterator[str]:
        for page in self.pages(self.prefix + check_folder(prefix), Delimiter="/", MaxKeys=PAGE):
            for folder in page.get("CommonPrefixes", ()):
                yield folder["Prefix"].removeprefix(self.prefix + prefix).removesuffix("/")

    def delete(self, keys: Iterable[str]) -> None:
        names = map(self._name, keys)
        while batch := [*islice(names, PAGE)]:
            with self.errors():
                answer = self.client.delete_objects(
                    Bucket=self.bucket, Delete={"Objects": [{"Key": name} for name in batch], "Quiet": True}
                )
            for failed in answer.get("Errors", ()):
                cause = f"The store {self.url} did not delete {failed['Key']} ({failed['Code']})"
                if failed["Code"] == "AccessDenied":
                    raise OutlastError("store_refused", f"{cause}: use a key that may delete objects.")
                if failed["Code"] != "NoSuchKey":
                    raise Outage("store_outage", f"{cause}.")

    def unavailable(self, cause: str, retry_after: float | None = None) -> Exception:
        return Outage("store_outage", f"The store {self.url} {cause}", retry_after)

    def refused(self, error: exceptions.ClientError) -> Exception:
        if code_of(error) == "NoSuchBucket":
            return OutlastError(
                "store_missing",
                f"There is no bucket {self.bucket} at {self.client.meta.endpoint_url}: "
                "create it, or correct OUTLAST_STORE and AWS_ENDPOINT_URL.",
            )
        return OutlastError(
            "store_refused",
            f"The store {self.url} refused {error.operation_name} ({code_of(error)}): "
            "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, "
            "and that the key may read and write the bucket.",
        )

    def misconfigured(self, error: Exception) -> Exception:
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return OutlastError(
                "store_refused",
                f"There is no key for the store {self.url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
            )
        cause = " ".join(str(error).split())
        return OutlastError("bad_store", f"Check OUTLAST_STORE ({self.url}) and the AWS variables: {cause}")

    def _name(self, key: str) -> str:
        return self.prefix + check_key(key)

    def _write(self, key: str, data: bytes, if_absent: bool) -> bool:
        condition: dict[str, Any] = {"IfNoneMatch": "*"} if if_absent else {}
        with self.errors():
            try:
                self.client.put_object(
                    Bucket=self.bucket, Key=self._name(key), Body=data, ContentMD5=md5(data), **condition
                )
            except exceptions.ClientError as error:
                status = status_of(error)
                if if_absent and (status == 412 or (status in BUSY and self.exists(key))):
                    return False
                raise
        self._bucket_seen = True
        return True
