"""Asking a model for one reply. Outages are not retried here: Temporal owns those retries."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from cachetools import LRUCache

from outlast.core.conversation import Reply, Workarounds, media_of
from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.models import apis, workarounds
from outlast.models.base import Completion, CompletionRequest, RequestRefused
from outlast.models.budget import Budget
from outlast.models.config import Model
from outlast.models.endpoint import Endpoint, endpoint_of
from outlast.models.exchange import Exchange
from outlast.models.outgoing import Outgoing
from outlast.models.prices import Listing, listing_of
from outlast.models.transport import Transport
from outlast.models.wire import Json

logger = logging.getLogger(__name__)

MAX_NOTES_KEPT = 512


class Models:
    """A worker's connections to model servers. Use it on one event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._transport = Transport()
        self.notes: LRUCache[str, str] = LRUCache(MAX_NOTES_KEPT)
        """Notes on the parts of recent compactions, so that a retried compaction pays for no part twice."""

    def endpoint(self, model: Model) -> Endpoint:
        return endpoint_of(model, self._settings)

    def listing(self, model: Model) -> Listing:
        return listing_of(model, self._settings)

    def check(self, model: Model, *, web_search: bool = False) -> None:
        """Raise if the model cannot be called as it is configured. Sends nothing."""
        endpoint = self.endpoint(model)
        self._transport.check(endpoint)
        if web_search and endpoint.api == "chat" and endpoint.server.chat_search is None:
            message = f"{endpoint.address} has no hosted search on Chat Completions; remove WebSearch()"
            raise OutlastError("bad_agent", message)

    async def probe(self, model: Model) -> Endpoint:
        """Raise `Outage` unless something answers at the model's address."""
        await self._transport.probe(endpoint := self.endpoint(model))
        return endpoint

    def warm(self, models: Iterable[Model]) -> None:
        """Load the SDKs and the price list. Blocks, and may run in any thread."""
        for model in models:
            self._transport.load(self.endpoint(model))
            self.listing(model)

    async def close(self) -> None:
        await self._transport.close()

    async def complete(
        self,
        model: Model,
        request: CompletionRequest,
        on_text: Callable[[str], None],
        budget: Budget | None = None,
    ) -> Completion:
        """Get a reply, working around what the server refuses.

        Raises `Outage` if the failure may be temporary. Otherwise it raises `OverBudget`, or an
        `OutlastError` such as `ContextOverflow`.
        """
        endpoint, listing = self.endpoint(model), self.listing(model)
        await self._transport.ready(endpoint)
        outgoing = Outgoing(request, endpoint, model.options).with_workarounds(request.workarounds)
        # An image may have to be made smaller, which takes too long for the event loop.
        may_block = endpoint.api == "messages" and any(map(media_of, request.messages))
        body = await asyncio.to_thread(apis.encode, outgoing) if may_block else apis.encode(outgoing)
        fallbacks = _Fallbacks(may_change_api=model.api is None)
        budget = budget or Budget()
        while True:
            budget.check()
            exchange = Exchange(outgoing, body, listing, budget, model.timeout_s, on_text)
            try:
                return await exchange.run(self._transport)
            except RequestRefused as refusal:
                outgoing, body = fallbacks.after(refusal, outgoing, body)
                logger.info("Trying again with a changed request: %s", refusal)

    async def forward(
        self,
        model: Model,
        headers: Mapping[str, str],
        body: bytes,
        on_text: Callable[[str], None],
        on_event: Callable[[Json], None],
        budget: Budget,
    ) -> Reply:
        """Send a harness's request unchanged. Raises as `complete` does, but tries no workaround."""
        endpoint = self.endpoint(model)
        await self._transport.ready(endpoint)
        # The SDKs replace a header of their own only if it is spelled as they spell it.
        passed = {"User-Agent" if name == "user-agent" else name: value for name, value in headers.items()}
        passed = {
            name: value for name, value in passed.items() if name not in map(str.lower, endpoint.headers)
        }
        endpoint = replace(endpoint, headers=passed | endpoint.headers)
        outgoing = Outgoing(CompletionRequest("", (), (), ""), endpoint, model.options)
        budget.check()
        exchange = Exchange(outgoing, body, self.listing(model), budget, model.timeout_s, on_text, on_event)
        return (await exchange.run(self._transport)).reply


class _Fallbacks:
    """Chooses the next request to try after a refusal. No request is tried twice."""

    def __init__(self, *, may_change_api: bool) -> None:
        self._may_change_api = may_change_api
        self._refused: set[bytes] = set()
        self._unexplained: RequestRefused | None = None
        self._guesses: Iterator[Workarounds] = iter(())

    def after(self, refusal: RequestRefused, sent: Outgoing, body: bytes) -> tuple[Outgoing, bytes]:
        """The next request and its body. If none is left, raise the refusal that started the guessing."""
        self._refused.add(body)
        fix = workarounds.diagnose(refusal, sent, may_change_api=self._may_change_api)
        if fix and (changed := self._first_new(sent, [fix])):
            self._unexplained = None
            return changed
        if self._unexplained is None:
            self._unexplained, self._guesses = refusal, workarounds.guesses(refusal, sent)
        if changed := self._first_new(sent, self._guesses):
            return changed
        raise self._unexplained from None

    def _first_new(self, sent: Outgoing, candidates: Iterable[Workarounds]) -> tuple[Outgoing, bytes] | None:
        for candidate in candidates:
            outgoing = sent.with_workarounds(candidate)
            if (body := apis.encode(outgoing)) not in self._refused:
                return outgoing, body
        return None
