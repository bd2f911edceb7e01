"""HTTP to model servers, through their makers' SDKs: bytes in, and the data of events out.

The SDKs' typed methods would spend far more CPU on a long conversation, and hide how a stream ended.
"""

import asyncio
import os
import re
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from outlast.core.errors import Outage, OutlastError
from outlast.models.endpoint import Endpoint
from outlast.models.failures import shown
from outlast.models.wire import ServerError

if TYPE_CHECKING:
    import httpx2

CONNECT_TIMEOUT_S = 10
_MAX_LINE_BYTES = 64 * 2**20
_LINE_END = re.compile(rb"\r\n|\n|\r(?!\Z)")


class NoAnswer(Outage):
    """The connection failed before the server began to answer."""

    def __init__(self, message: str) -> None:
        super().__init__("model_unavailable", message)


class Transport:
    """One connection pool for all servers. Use it on one event loop."""

    def __init__(self) -> None:
        self._http: httpx2.AsyncClient | None = None
        self._sdks: dict[str, ModuleType] = {}
        self._clients: dict[tuple[str, str, str], Any] = {}
        self._loading = threading.Lock()
        self._answered: set[str] = set()

    def check(self, endpoint: Endpoint) -> None:
        if _sdk_name(endpoint) not in self._sdks and find_spec(_sdk_name(endpoint)) is None:
            message = f"{endpoint.model} needs Anthropic's SDK: pip install 'outlast[anthropic]'"
            raise OutlastError("missing_extra", message)

    def load(self, endpoint: Endpoint) -> None:
        """Do the slow imports and load certificates. Blocks, and may run in any thread."""
        self.check(endpoint)
        with self._loading:
            import httpx2

            if self._http is None:
                limits = httpx2.Limits(
                    max_connections=None, max_keepalive_connections=256, keepalive_expiry=30
                )
                # No redirects: they would carry `x-api-key` and the model's own headers to another host.
                self._http = httpx2.AsyncClient(limits=limits)
            self._sdks[_sdk_name(endpoint)] = import_module(_sdk_name(endpoint))

    async def ready(self, endpoint: Endpoint) -> None:
        if _sdk_name(endpoint) not in self._sdks:
            await asyncio.to_thread(self.load, endpoint)

    async def close(self) -> None:
        http, self._http, self._sdks, self._clients = self._http, None, {}, {}
        if http is not None:
            await http.aclose()

    async def probe(self, endpoint: Endpoint) -> None:
        """Raises `NoAnswer` unless something answers at the address. Sends no key, and costs nothing."""
        import httpx2

        await self.ready(endpoint)
        assert self._http
        try:
            await self._http.get(f"{endpoint.address}/models", timeout=CONNECT_TIMEOUT_S)
        except httpx2.HTTPError as error:
            raise self._no_answer(endpoint, error) from None

    @asynccontextmanager
    async def post(self, endpoint: Endpoint, path: str, body: bytes) -> "AsyncIterator[httpx2.Response]":
        """A response with a status of success, not yet read. Raises `ServerError` or `NoAnswer`."""
        import httpx2

        sdk = self._sdks[_sdk_name(endpoint)]
        options = {
            "headers": _headers(endpoint, sdk.omit),
            "timeout": httpx2.Timeout(None, connect=CONNECT_TIMEOUT_S),
            "follow_redirects": False,
        }
        try:
            stream = await self._client(endpoint, sdk).post(
                path,
                content=body,
                cast_to=object,
                options=options,
                stream=True,
                stream_cls=sdk.AsyncStream[object],
            )
        except sdk.APIStatusError as error:
            self._answered.add(endpoint.address)
            raise ServerError(error.body, error.status_code, error.response.headers) from None
        except sdk.APIConnectionError as error:
            raise self._no_answer(endpoint, error.__cause__ or error) from None
        self._answered.add(endpoint.address)
        try:
            yield stream.response
        except sdk.APIConnectionError as error:  # Anthropic's SDK wraps the errors of the body too.
            raise ConnectionError(error.__cause__ or error) from None
        finally:
            await stream.response.aclose()

    def _client(self, endpoint: Endpoint, sdk: ModuleType) -> Any:
        key = (sdk.__name__, endpoint.url, endpoint.key)
        if key not in self._clients:
            # Given no key, an SDK would read one from its own variable. The placeholder is never sent.
            shared = {"api_key": endpoint.key or "unused", "max_retries": 0, "http_client": self._http}
            if endpoint.api == "messages":
                url = endpoint.url.rstrip("/").removesuffix("/v1")
                self._clients[key] = sdk.AsyncAnthropic(base_url=url, open_telemetry=False, **shared)
            else:
                self._clients[key] = sdk.AsyncOpenAI(base_url=endpoint.url, admin_api_key="", **shared)
        return self._clients[key]

    def _no_answer(self, endpoint: Endpoint, error: BaseException) -> NoAnswer:
        cause = shown(str(error) or type(error).__name__, endpoint)
        if endpoint.address in self._answered:
            return NoAnswer(f"No reply from {endpoint.address}: {cause}")
        return NoAnswer(
            f"{endpoint.address} has never answered ({cause}): "
            f"start the model server, or check {endpoint.url_setting}"
        )


async def event_batches(response: "httpx2.Response") -> AsyncGenerator[list[str], None]:
    """The data of server-sent events, grouped as the network delivered them."""
    unended = bytearray()
    data: list[bytes] = []
    async for chunk in response.aiter_bytes():
        searched = len(unended)
        unended += chunk
        if not _LINE_END.search(unended, max(searched - 1, 0)):
            if len(unended) > _MAX_LINE_BYTES:
                raise ValueError("a line without end")
            continue
        *lines, rest = _LINE_END.split(unended)
        unended, batch = bytearray(rest), []
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif not line and data:
                batch.append(b"\n".join(data).decode(errors="replace").strip())
                data = []
        yield batch
    if unended.startswith(b"data:"):
        data.append(bytes(unended[5:]))
    yield [b"\n".join(data).decode(errors="replace").strip()]  # Some servers omit the last blank line.


def _sdk_name(endpoint: Endpoint) -> str:
    return "anthropic" if endpoint.api == "messages" else "openai"


def _headers(endpoint: Endpoint, omit: object) -> dict[str, object]:
    """A request's headers. Those from the SDKs' own variables go only to the default server."""
    headers: dict[str, object] = {}
    if not endpoint.is_default:
        custom = os.environ.get(f"{_sdk_name(endpoint).upper()}_CUSTOM_HEADERS", "").splitlines()
        names = [
            "OpenAI-Organization",
            "OpenAI-Project",
            *(line.partition(":")[0].strip() for line in custom),
        ]
        headers = dict.fromkeys(filter(None, names), omit)
    headers["Authorization"] = f"Bearer {endpoint.key}" if endpoint.key else omit
    if endpoint.api == "messages" and endpoint.key:
        headers["X-Api-Key"] = endpoint.key  # Some gateways read only this header.
    own = {name.lower() for name in endpoint.headers}
    return {name: value for name, value in headers.items() if name.lower() not in own} | endpoint.headers
