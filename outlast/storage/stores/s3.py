"""A store in a bucket of R2, S3 or anything that speaks their protocol."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

import boto3
from botocore import exceptions
from botocore.awsrequest import AWSRequest
from botocore.config import Config

from outlast.core.errors import Outage, OutlastError
from outlast.storage.stores.base import StoredObject
from outlast.storage.stores.keys import check_folder, check_key
from outlast.storage.stores.metering import Metered

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import ListObjectsV2OutputTypeDef

PAGE = 1000
SMALL_BODY = 256 * 2**10
PASSING = {"RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "BadDigest", "IncompleteBody"}
UNREACHABLE = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
)
CONFIG = Config(
    signature_version="s3v4",
    max_pool_connections=128,
    connect_timeout=5,
    read_timeout=20,
    tcp_keepalive=True,
    # Enough for a stale connection or a busy key. Temporal rides out anything longer.
    retries={"mode": "standard", "total_max_attempts": 3},
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


class S3Store(Metered):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.url = url.rstrip("/")
        self.bucket, _, folder = url.removeprefix("s3://").partition("/")
        if not self.bucket:
            raise OutlastError("bad_store", f"{url!r} names no bucket: write s3://bucket/prefix.")
        self.prefix = check_key(folder.strip("/")) + "/" if folder.strip("/") else ""
        """Empty, or ends in `/`."""
        with self._errors():
            self.client = _connect()
        self._bucket_seen = False

    def get(self, key: str) -> bytes | None:
        self._count(get=1)
        with self._errors():
            try:
                data = self.client.get_object(Bucket=self.bucket, Key=self._name(key))["Body"].read()
            except self.client.exceptions.NoSuchKey:
                return None
        self._count(bytes_read=len(data))
        return data

    def exists(self, key: str) -> bool:
        self._count(head=1)
        with self._errors():
            try:
                self.client.head_object(Bucket=self.bucket, Key=self._name(key))
            except exceptions.ClientError as error:
                if _status(error) != 404:
                    raise
                # The answer to HEAD has no body to say whether it is the bucket that is missing.
                return not self._bucket_seen and self.get(key) is not None
        return True

    def put(self, key: str, data: bytes) -> None:
        with self._errors():
            self._put(key, data)

    def create(self, key: str, data: bytes) -> bool:
        with self._errors():
            try:
                self._put(key, data, IfNoneMatch="*")
            except exceptions.ClientError as error:
                if _status(error) != 412:
                    raise
                return False
        return True

    def list(self, prefix: str, *, after: str = "", limit: int | None = None) -> Iterator[StoredObject]:
        start = {"StartAfter": self.prefix + after} if after else {}
        found = (
            StoredObject(item["Key"].removeprefix(self.prefix), item["Size"], item["LastModified"])
            for page in self._pages(prefix, MaxKeys=min(limit or PAGE, PAGE), **start)
            for item in page.get("Contents", ())
        )
        return islice(found, limit)

    def folders(self, prefix: str) -> Iterator[str]:
        for page in self._pages(prefix, Delimiter="/", MaxKeys=PAGE):
            for folder in page.get("CommonPrefixes", ()):
                yield folder["Prefix"].removeprefix(self.prefix + prefix).removesuffix("/")

    def delete(self, keys: Iterable[str]) -> None:
        names = map(self._name, keys)
        while batch := [*islice(names, PAGE)]:
            self._count(delete=1)
            with self._errors():
                answer = self.client.delete_objects(
                    Bucket=self.bucket, Delete={"Objects": [{"Key": name} for name in batch], "Quiet": True}
                )
            for failed in answer.get("Errors", ()):
                cause = f"The store {self.url} did not delete {failed['Key']} ({failed['Code']})"
                if failed["Code"] == "AccessDenied":
                    raise OutlastError("store_refused", f"{cause}: use a key that may delete objects.")
                if failed["Code"] != "NoSuchKey":
                    raise Outage("store_outage", f"{cause}.")

    def _name(self, key: str) -> str:
        return self.prefix + check_key(key)

    def _put(self, key: str, data: bytes, **condition: Any) -> None:
        self._count(put=1, bytes_written=len(data))
        self.client.put_object(
            Bucket=self.bucket, Key=self._name(key), Body=data, ContentMD5=_md5(data), **condition
        )

    def _pages(self, prefix: str, **options: Any) -> Iterator["ListObjectsV2OutputTypeDef"]:
        options.update(Bucket=self.bucket, Prefix=self.prefix + check_folder(prefix))
        while True:
            self._count(list=1)
            with self._errors():
                page = self.client.list_objects_v2(**options)
            yield page
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise self._explain(error) from error
        except UNREACHABLE as error:
            raise Outage("store_outage", f"The store {self.url} cannot be reached: {error}") from error
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise OutlastError(
                "store_refused",
                f"There is no key for the store {self.url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
            ) from error
        except (exceptions.BotoCoreError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise OutlastError(
                "bad_store", f"Check OUTLAST_STORE ({self.url}) and the AWS variables: {cause}"
            ) from error
        self._bucket_seen = True

    def _explain(self, error: exceptions.ClientError) -> Exception:
        status, code = _status(error), error.response.get("Error", {}).get("Code", "")
        if status >= 500 or status in (408, 429) or code in PASSING:
            wait = error.response["ResponseMetadata"].get("HTTPHeaders", {}).get("retry-after", "")
            return Outage(
                "store_outage",
                f"The store {self.url} answered {status} ({code}).",
                float(wait) if wait.isdecimal() else None,
            )
        if code == "NoSuchBucket":
            return OutlastError(
                "store_missing",
                f"There is no bucket {self.bucket} at {self.client.meta.endpoint_url}: "
                "create it, or correct OUTLAST_STORE and AWS_ENDPOINT_URL.",
            )
        return OutlastError(
            "store_refused",
            f"The store {self.url} refused {error.operation_name} ({code}): check AWS_ACCESS_KEY_ID, "
            "AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, and that the key may read and write the bucket.",
        )


def _connect() -> "S3Client":
    session = boto3.Session()
    client = session.client("s3", config=CONFIG)
    if client.meta.endpoint_url.rstrip("/").endswith(".r2.cloudflarestorage.com"):
        # R2 refuses the names of AWS regions, which a profile or variable meant for AWS may set.
        client = session.client("s3", config=CONFIG, region_name="auto")
    client.meta.events.register("before-sign.s3.PutObject", _send_small_body_at_once)
    client.meta.events.register("before-sign.s3.DeleteObjects", _use_md5)
    return client


def _send_small_body_at_once(request: AWSRequest, **_: object) -> None:
    """Waiting for `100 Continue` would double the round trips of every checkpoint."""
    body: Any = request.data
    if hasattr(body, "getbuffer") and body.getbuffer().nbytes <= SMALL_BODY:
        del request.headers["Expect"]


def _use_md5(request: AWSRequest, **_: object) -> None:
    """A batch delete must carry a checksum, and MD5 is the one that every store takes."""
    body: Any = request.data
    for name in ("x-amz-checksum-crc32", "x-amz-sdk-checksum-algorithm", "Content-MD5"):
        del request.headers[name]
    request.headers["Content-MD5"] = _md5(body)


def _md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _status(error: exceptions.ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]
