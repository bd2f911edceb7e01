"""The one S3 client, for the store and for the buckets that manifests name."""

import base64
import hashlib
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import boto3
from botocore import exceptions
from botocore.awsrequest import AWSRequest
from botocore.config import Config

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import ListObjectsV2OutputTypeDef

SMALL_BODY = 256 * 2**10
ATTEMPTS = 3
"""Enough for a stale connection or a busy key. Temporal rides out anything longer."""
TRANSIENT_CODES = {
    "BadDigest",
    "ClientDisconnect",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
}
"""These come with a status of 400 or 409, and yet the same request may succeed."""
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
    retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
    # R2 may refuse the checksum headers that boto3 sends by default.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


class Bucket(ABC):
    """A subclass words the errors, since it knows which setting its user must correct."""

    def __init__(
        self, name: str, keys: Sequence[str] = (), endpoint: str | None = None, region: str | None = None
    ) -> None:
        self.bucket = name
        with self.errors():
            self.session = boto3.Session(keys[0], keys[1]) if keys else boto3.Session()
            self.region: str | None = region or self.session.region_name
            self.client = self._connect(endpoint)
            address = urlsplit(self.client.meta.endpoint_url)
            is_r2 = (address.hostname or "").endswith(".r2.cloudflarestorage.com")
            last = address.path.rstrip("/").rpartition("/")[2]
            if last == name or (is_r2 and last):
                # Cloudflare shows a bucket's address in this form. With it, objects can be written and read,
                # under the wrong keys, but no listing finds them.
                raise ValueError(f"the endpoint's address must not end in a bucket: leave out /{last}")
            if is_r2:
                # R2 refuses the names of AWS regions, which a profile or variable meant for AWS may set.
                self.region = "auto"
                self.client = self._connect(endpoint)

    @abstractmethod
    def unavailable(self, cause: str, retry_after: float | None = None) -> Exception:
        """The error to raise for a fault that may pass."""

    @abstractmethod
    def refused(self, error: exceptions.ClientError) -> Exception: ...

    @abstractmethod
    def misconfigured(self, error: Exception) -> Exception:
        """The error to raise for a request that could not be made at all."""

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            status, code = status_of(error), code_of(error)
            if not is_transient(status, code):
                raise self.refused(error) from error
            wait = error.response["ResponseMetadata"].get("HTTPHeaders", {}).get("retry-after", "")
            retry_after = float(wait) if wait.isdecimal() else None
            raise self.unavailable(f"answered {status} ({code}).", retry_after) from error
        except UNREACHABLE as error:
            raise self.unavailable(f"cannot be reached: {str(error)[:300]}") from error
        except (exceptions.BotoCoreError, ValueError) as error:
            raise self.misconfigured(error) from error

    def pages(self, prefix: str, **options: Any) -> Iterator["ListObjectsV2OutputTypeDef"]:
        while True:
            with self.errors():
                page = self.client.list_objects_v2(Bucket=self.bucket, Prefix=prefix, **options)
            yield page
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _connect(self, endpoint: str | None) -> "S3Client":
        client = self.session.client("s3", endpoint_url=endpoint, region_name=self.region, config=CONFIG)
        client.meta.events.register("before-sign.s3.PutObject", _send_small_body_at_once)
        client.meta.events.register("before-sign.s3.DeleteObjects", _use_md5)
        client.meta.events.register("needs-retry.s3", _retry_delay)  # type: ignore[arg-type]
        return client


def is_transient(status: int, code: str) -> bool:
    return status >= 500 or status in (408, 429) or code in TRANSIENT_CODES


def status_of(error: exceptions.ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]


def code_of(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")[:80]


def md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def backoff(attempts: int) -> float:
    """Two of these outlast the second for which R2 refuses another write to a key."""
    return random.uniform(0.35, 0.7) * attempts


def _retry_delay(response: Any, attempts: int, **_: object) -> float | None:
    """The pause before a retry, for the transient answers that botocore does not know as such."""
    if response is None or attempts >= ATTEMPTS:
        return None
    status, code = response[0].status_code, response[1].get("Error", {}).get("Code", "")
    return backoff(attempts) if is_transient(status, code) else None


def _send_small_body_at_once(request: AWSRequest, **_: object) -> None:
    """Waiting for `100 Continue` would double the round trips."""
    body: Any = request.data
    if hasattr(body, "getbuffer") and body.getbuffer().nbytes <= SMALL_BODY:
        del request.headers["Expect"]


def _use_md5(request: AWSRequest, **_: object) -> None:
    """A batch delete must carry a checksum, and MD5 is the one that every store takes."""
    body: Any = request.data
    for name in ("x-amz-checksum-crc32", "x-amz-sdk-checksum-algorithm", "Content-MD5"):
        del request.headers[name]
    request.headers["Content-MD5"] = md5(body)
