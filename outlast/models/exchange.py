"""One request and its reply. However it ends, what it may have cost is charged."""

import asyncio
import json
import math
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from outlast.core.conversation import Reply, media_of
from outlast.core.errors import Outage, OutlastError
from outlast.core.text import well_formed
from outlast.models import clipping, wire
from outlast.models.apis import APIS
from outlast.models.base import BrokenReply, CallRejected, Completion, Tokens
from outlast.models.budget import Budget, OverBudget
from outlast.models.failures import classify, shown
from outlast.models.outgoing import Outgoing
from outlast.models.prices import Listing
from outlast.models.transport import NoAnswer, Transport, event_batches

if TYPE_CHECKING:
    import httpx2

MAX_EVENTS = 400_000
MAX_CHARACTERS = 32_000_000
"""No model writes this much in one reply. These two end an endless reply in a task that has no limits."""
_GRACE_TOKENS = 256
"""A reply may always be this long, even past a limit, since its input has already been paid for."""
_LINGER_S = 5
"""How long to read on after a reply's end, for its usage and to keep the connection."""
_OUTPUT_LIMITS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass
class Exchange:
    outgoing: Outgoing
    body: bytes
    listing: Listing
    budget: Budget
    silence_s: float
    on_text: Callable[[str], None]
    on_event: Callable[[wire.Json], None] | None = None
    """Called with a copy of each event, or with the whole body if the server does not stream."""

    def __post_init__(self) -> None:
        self._endpoint = self.outgoing.endpoint
        self._reader = APIS[self._endpoint.api].Reader()
        self._streamed = False

    async def run(self, transport: Transport) -> Completion:
        reader, is_billed = self._reader, True
        try:
            reply = await self._reply(transport)
        except NoAnswer:
            is_billed = False
            raise
        except wire.ServerError as failure:
            error = classify(failure, self._endpoint)
            if not isinstance(error, CallRejected):
                is_billed = bool(reader.written or reader.tokens) or isinstance(error, BrokenReply)
                if is_billed and isinstance(error, Outage):
                    error = BrokenReply(error.message, error.retry_after)
                raise error from None
            reply = Reply(rejection=str(error))
        finally:
            if is_billed:
                tokens = self._tokens()
                self.budget.charge(usage := self.listing.usage(tokens))

        if reply.text and not self._streamed:
            self.on_text(reply.text)
        # Some servers, such as llama.cpp, report a reply as complete even if it reached the output limit.
        most = next(filter(None, map(self.outgoing.options.get, _OUTPUT_LIMITS)), math.inf)
        marks = {"origin": self._endpoint.origin, "prefix": self.outgoing.prefix}
        reply = reply.model_copy(update={**marks, "cut_off": reply.cut_off or tokens.output >= most})
        context_tokens = reader.context_tokens or tokens.input + tokens.output
        return Completion(reply, usage, context_tokens, self.outgoing.request.workarounds)

    async def _reply(self, transport: Transport) -> Reply:
        import httpx2

        endpoint, cause = self._endpoint, "the stream ended before the reply did"
        try:
            try:
                async with (
                    asyncio.timeout_at(self._deadline()) as timeout,
                    transport.post(endpoint, APIS[endpoint.api].PATH, self.body) as response,
                ):
                    await self._read(response, timeout)
            except TimeoutError:
                if timeout.when() == self.budget.deadline and not self._reader.finished:
                    raise OverBudget("seconds") from None
                cause = "it stayed silent for too long"
            except (httpx2.HTTPError, OSError) as error:
                cause = shown(str(error) or type(error).__name__, endpoint)
            if not self._reader.finished:
                raise BrokenReply(f"No reply from {endpoint.address}: {cause}")
            return self._reader.reply(wire.id_claimer(self.outgoing.request.messages))
        except _UNREADABLE as error:
            cause = shown(f"{type(error).__name__}: {error}", endpoint)
            raise BrokenReply(f"{endpoint.address} sent a reply that cannot be read: {cause}") from None

    async def _read(self, response: "httpx2.Response", timeout: asyncio.Timeout) -> None:
        content_type = response.headers.get("content-type", "").partition(";")[0]
        if content_type in ("text/html", "application/json"):
            self._read_whole(await response.aread(), response)
            return
        # llama.cpp promises to keep the connection and then closes it under the next request.
        hangs_up = response.headers.get("server") == "llama.cpp"
        reader, events = self._reader, 0
        limit, most_tokens = self._output_allowance()
        async with aclosing(event_batches(response)) as batches:
            async for batch in batches:
                progress = (reader.written, reader.finished)
                for data in filter(None, batch):
                    self._feed(data)
                if reader.finished and reader.tokens and hangs_up:
                    return  # Leaving the response unread keeps the pool from reusing the connection.
                if (reader.written, reader.finished) != progress and not timeout.expired():
                    timeout.reschedule(self._deadline())
                events += len(batch)
                if events > MAX_EVENTS or reader.written > MAX_CHARACTERS:
                    raise self._endless()
                if reader.written > most_tokens * wire.BYTES_PER_TOKEN and not reader.finished:
                    raise OverBudget(limit)

    def _feed(self, data: str) -> None:
        if self.on_event and data != "[DONE]":
            self.on_event(json.loads(data))
        if data == "[DONE]":
            self._reader.feed_done()
        elif text := self._reader.feed(json.loads(data)):
            self._streamed = True
            self.on_text(well_formed(text))

    def _read_whole(self, content: bytes, response: "httpx2.Response") -> None:
        body = json.loads(content) if content.lstrip().startswith((b"{", b"[")) else None
        if isinstance(body, dict) and (body.get("choices") or body.get("output") or body.get("content")):
            if self.on_event:
                self.on_event(json.loads(content))
            self._reader.feed_whole(body)
        elif body:
            raise wire.ServerError(body, headers=response.headers)
        else:
            raise wire.ServerError("This is no model's reply. Does the address lack its /v1?", 404)

    def _deadline(self) -> float:
        wait_s = _LINGER_S if self._reader.finished else self.silence_s
        return min(asyncio.get_running_loop().time() + wait_s, self.budget.deadline)

    def _output_allowance(self) -> tuple[str, float]:
        """The name of the limit that the output would reach first, and how many tokens that limit allows."""
        allowances = {"tokens": self.budget.tokens}
        if math.isfinite(self.budget.cost) and (price := self.listing.cost(Tokens(output=1000))):
            allowances["cost"] = self.budget.cost / price * 1000
        limit = min(allowances, key=allowances.__getitem__)
        return limit, max(allowances[limit], _GRACE_TOKENS)

    def _endless(self) -> OutlastError:
        message = f"{self._endpoint.address} did not stop writing"
        return OutlastError("endless_reply", f"{message}; set a limit on output in the model's options")

    def _tokens(self) -> Tokens:
        """The server's token counts, with estimates for any that are missing, since limits depend on them."""
        reader = self._reader
        tokens = reader.tokens or Tokens()
        if not tokens.input:
            files = [file for message in self.outgoing.messages for file in media_of(message)]
            length = len(self.body) + sum(clipping.media_size(file) - len(file.base64) for file in files)
            tokens = replace(tokens, input=length // wire.BYTES_PER_TOKEN)
        if not (tokens.output and reader.finished):
            estimate = math.ceil(reader.written / wire.BYTES_PER_TOKEN)
            tokens = replace(tokens, output=max(tokens.output, estimate))
        return tokens
