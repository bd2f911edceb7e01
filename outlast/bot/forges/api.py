"""Requests to a forge through githubkit, within its rate limits. Gitea's API has GitHub's form."""

import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import githubkit
import httpx
from cachetools import LRUCache
from githubkit.exception import RateLimitExceeded, RequestError, RequestFailed

from outlast.client.listing.rate_limit import RateLimit
from outlast.core.errors import Outage, OutlastError
from outlast.core.text import preview

NOT_FOUND, FORBIDDEN, INVALID = "forge_not_found", "forge_forbidden", "forge_refused"
RESERVE = 0.02
"""The share of the hourly limit that stays unused, since other workers spend it without this one knowing."""
TIMEOUT_S = 30
MAX_CACHED_BYTES = 32 * 2**20


class Api:
    """Use it in `async with api.connection`, so that an activity's requests share one connection."""

    def __init__(
        self,
        url: str,
        token: Callable[[], Awaitable[str]] | None,
        *,
        app: githubkit.AppAuthStrategy | None = None,
        page_size: Mapping[str, int] = {},
        reads_a_second: int = 100,
        writes_a_second: int = 100,
    ) -> None:
        # githubkit's cache has no bound, and its retries would post a comment twice. Temporal retries for us.
        self.connection: githubkit.GitHub[Any] = githubkit.GitHub(
            app or githubkit.UnauthAuthStrategy(),
            base_url=url,
            user_agent="outlast",
            timeout=TIMEOUT_S,
            ssl_verify=httpx.create_ssl_context(),
            http_cache=False,
            auto_retry=False,
        )
        self._url, self._token, self._page_size = url, token, page_size
        self._reads, self._writes = RateLimit(reads_a_second), RateLimit(writes_a_second)
        self._cache = LRUCache[str, httpx.Response](MAX_CACHED_BYTES, lambda kept: len(kept.content) + 2000)
        self._blocked_until = 0.0
        self.time = datetime.now(UTC)
        """The forge's clock at its last answer."""

    async def get(self, path: str, **query: Any) -> Any:
        return self._json(await self._get(path, query))

    async def list(self, path: str, field: str | None = None, **query: Any) -> list[Any]:
        """The items of all pages. If each page is an object, `field` names the list in it."""
        items, query = list[Any](), {**self._page_size, **query}
        while True:
            response = await self._get(path, query)
            page = self._json(response)
            items += (page[field] if field else page) or []
            if "next" not in response.links:
                return items
            # Only the link's query is used, so that the token goes to no other address.
            query = dict(httpx.URL(response.links["next"]["url"]).params)

    async def text(self, path: str) -> str:
        return (await self._send("GET", path)).text

    async def post(self, path: str, **body: Any) -> Any:
        response = await self._send("POST", path, json=body)
        if response.request.method != "POST" and str(response.url).startswith(self._url):
            # Gitea redirects from a repository's old name with 301, which turns a POST into a GET.
            response = await self._send("POST", str(response.url).removeprefix(self._url), json=body)
        if response.request.method != "POST":
            raise OutlastError(INVALID, f"{self._url} has moved to {response.url.host}; change the address")
        return self._json(response)

    async def _get(self, path: str, query: Mapping[str, Any]) -> httpx.Response:
        """A conditional GET. GitHub does not count one against the rate limit if nothing has changed."""
        url = str(httpx.URL(path, params=query))
        kept = self._cache.get(url)
        response = await self._send("GET", url, {"If-None-Match": kept.headers["etag"]} if kept else {})
        if kept and response.status_code == httpx.codes.NOT_MODIFIED:
            return kept
        if "etag" in response.headers and len(response.content) < MAX_CACHED_BYTES // 2:
            self._cache[url] = response
        return response

    async def _send(
        self, method: str, path: str, headers: Mapping[str, str] = {}, json: Any = None
    ) -> httpx.Response:
        await (self._reads if method == "GET" else self._writes).wait()
        self._refuse_while_limited()
        login = {"Authorization": f"token {await self._token()}"} if self._token else {}
        try:
            answer = await self.connection.arequest(method, path, json=json, headers={**headers, **login})
        except RateLimitExceeded as error:
            self._blocked_until = time.monotonic() + error.retry_after.total_seconds() + 1
            self._refuse_while_limited()
            raise
        except RequestFailed as error:
            raise self._explained(error.response.raw_response) from None
        except RequestError as error:
            cause = preview(str(error.exc) or type(error.exc).__name__, 200)
            raise Outage("forge_unreachable", f"{self._url} cannot be reached: {cause}") from None
        self._note_limits(answer.headers)
        return answer.raw_response

    def _note_limits(self, headers: httpx.Headers) -> None:
        self.time = parsedate_to_datetime(headers["date"]) if "date" in headers else datetime.now(UTC)
        left, limit, reset = (headers.get(f"x-ratelimit-{name}") for name in ("remaining", "limit", "reset"))
        if left and limit and reset and int(left) <= RESERVE * int(limit):
            self._blocked_until = time.monotonic() + int(reset) - self.time.timestamp() + 1

    def _refuse_while_limited(self) -> None:
        if (wait_s := self._blocked_until - time.monotonic()) > 0:
            raise Outage("forge_rate_limit", f"{self._url} allows no more requests for now", wait_s)

    def _explained(self, response: httpx.Response) -> Outage | OutlastError:
        request, status = response.request, response.status_code
        message = (
            f"{request.method} {request.url.path} was answered with {status}: {preview(response.text, 300)}"
        )
        if status == httpx.codes.UNAUTHORIZED:
            return Outage("forge_refused_token", f"{message}. Check the bot's token", 60)
        if status == httpx.codes.TOO_MANY_REQUESTS or "secondary rate limit" in response.text:
            self._blocked_until = time.monotonic() + 60
            return Outage("forge_rate_limit", message, 60)
        if response.is_server_error:
            return Outage("forge_unreachable", message)
        return OutlastError({403: FORBIDDEN, 404: NOT_FOUND, 410: NOT_FOUND}.get(status, INVALID), message)

    def _json(self, response: httpx.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            message = f"{self._url} does not answer with JSON; check the repository's address and `forge`"
            raise Outage("forge_unreachable", message) from None
