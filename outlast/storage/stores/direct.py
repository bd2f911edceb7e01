"""Requests for single objects that skip boto3's client, which costs several times more CPU than they do.

They go where the client's last such request went, over its connections and with its keys. Whatever does not
plainly succeed is left to the client, which retries, follows redirects and explains.
"""

from typing import Any, NamedTuple
from urllib.parse import quote

from botocore import exceptions
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest

from outlast.storage.stores.bucket import Bucket

_KEY = "outlast_key"


class DirectResponse(NamedTuple):
    status: int
    """0 if there was none."""
    body: bytes = b""


class DirectRequests:
    def __init__(self, bucket: Bucket) -> None:
        with bucket.errors():
            self._credentials = bucket.session.get_credentials()
        client: Any = bucket.client
        self._connections = client._endpoint.http_session
        self._route: tuple[str, str] | None = None
        """The bucket's URL, and the region to sign for."""
        for operation in ("GetObject", "HeadObject", "PutObject"):
            client.meta.events.register(f"before-parameter-build.s3.{operation}", _note_key)
            client.meta.events.register(f"before-sign.s3.{operation}", self._learn)

    def send(
        self, method: str, key: str, body: bytes = b"", headers: dict[str, str] | None = None
    ) -> DirectResponse:
        if not self._route or not self._credentials:
            return DirectResponse(0)
        url, region = self._route
        request = AWSRequest(method, url + quote(key), headers, body)
        try:
            S3SigV4Auth(self._credentials.get_frozen_credentials(), "s3", region).add_auth(request)
            response = self._connections.send(request.prepare())
        except exceptions.BotoCoreError:
            return DirectResponse(0)
        return DirectResponse(response.status_code, response.content)

    def _learn(self, request: AWSRequest, region_name: str, signature_version: object, **_: object) -> None:
        url, key = str(request.url), quote(request.context[_KEY])
        if signature_version == "s3v4" and url.endswith(key):
            self._route = url.removesuffix(key), region_name


def _note_key(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    context[_KEY] = params["Key"]
