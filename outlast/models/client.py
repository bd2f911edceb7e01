"""One streamed model call, tried once. Temporal owns the retries."""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from outlast.core.errors import Outage, OutlastError
from outlast.core.settings import Settings
from outlast.core.text import well_formed
from outlast.models import chat, responses, wire
from outlast.models.base import Completion, CompletionRequest, Tokens
from outlast.models.config import Model
from outlast.models.endpoint import Endpoint, endpoint_of
from outlast.models.failures import classify, shown

if TYPE_CHECKING:
    from collections.abc import AsyncGenerator

    import httpx2
    import openai

_CONNECT_TIMEOUT_S = 30
_LINGER_S = 5
"""How long to read on after a reply's end, for its usage and to keep the connection."""


class Models:
    """A worker's connections to model servers. Use it on one event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._http: httpx2.AsyncClient | None = None
        self._clients: dict[Endpoint, openai.AsyncOpenAI] = {}
        self._warming = threading.Lock()

    def check(self, model: Model) -> None:
        """Raise if the model's key or address is missing or malformed. Sends nothing."""
        endpoint_of(model)

    def warm(self) -> None:
        """Do the slow imports and load certificates. Blocks, and may run in any thread."""
        with self._warming:
            import httpx2
            import openai

            if self._http is None:
                limits = httpx2.Limits(
                    max_connections=None, max_keepalive_connections=256, keepalive_expiry=30
                )
                self._http = openai.DefaultAsyncHttpxClient(limits=limits)

    async def close(self) -> None:
        http, self._http, self._clients = self._http, None, {}
        if http is not None:
            await http.aclose()

    async def complete(
        self, model: Model, request: CompletionRequest, on_text: Callable[[str], None]
    ) -> Completion:
        """Raises `Outage` for what may pass, and `OutlastError`, such as `ContextOverflow`, for the rest."""
        endpoint = endpoint_of(model)
        name = model.name or self._settings.model
        origin = f"{model.api} {endpoint.server} {name}"
        api = chat if model.api == "chat" else responses
        # The conversation comes last, so each request starts with the bytes of the one before.
        fields = {**api.defaults(request), **model.options, "model": name, "stream": True}
        fields |= api.fields(request, origin)
        body = wire.encode({field: value for field, value in fields.items() if value is not None})

        reader = chat.Reader() if api is chat else responses.Reader(fields.get("max_output_tokens"))
        streamed = 0
        if self._http is None:
            await asyncio.to_thread(self.warm)
        async with aclosing(self._texts(endpoint, api.PATH, body, model.timeout_s, reader)) as texts:
            async for text in texts:
                streamed += len(text)
                on_text(well_formed(text))
        try:
            reply = reader.reply(origin, wire.id_claimer(request.messages))
        except wire.StreamFailed as failure:
            raise classify(failure.error, endpoint) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise _garbled(endpoint, error) from None
        if reply.text and not streamed:
            on_text(reply.text)

        # Limits and compaction go by tokens, so a server that counts none must not switch them off.
        written = len(reply.text) + sum(len(call.arguments) for call in reply.calls)
        estimate = Tokens(input=len(body) // wire.BYTES_PER_TOKEN, output=written // wire.BYTES_PER_TOKEN)
        return Completion(reply, reader.tokens if reader.tokens and reader.tokens.input else estimate)

    async def _texts(
        self, endpoint: Endpoint, path: str, body: bytes, timeout_s: float, reader: wire.Reader
    ) -> "AsyncGenerator[str, None]":
        """Send the request and feed `reader` to the end, yielding text as it comes."""
        import httpx2
        import openai

        try:
            async with (
                await self._post(endpoint, path, body, timeout_s) as stream,
                asyncio.timeout(None) as linger,
            ):
                _expect_stream(stream.response, endpoint)
                # llama.cpp promises to keep the connection and then closes it under the next request.
                hangs_up = stream.response.headers.get("server") == "llama.cpp"
                async for event in stream:
                    if text := reader.feed(event):
                        yield text
                    if reader.finished and reader.tokens and hangs_up:
                        break  # A connection that is left unread is not used again.
                    if reader.finished and linger.when() is None:
                        linger.reschedule(asyncio.get_running_loop().time() + _LINGER_S)
            cause = "the stream ended before the reply did"
        except openai.APIStatusError as error:
            raise classify(error.body, endpoint, error.status_code, error.response.headers) from None
        except (openai.APITimeoutError, TimeoutError):
            cause = "it stayed silent for too long"
        except (openai.APIConnectionError, httpx2.HTTPError, OSError) as error:
            reason = error.__cause__ or error
            cause = shown(str(reason) or type(reason).__name__, endpoint)
        except openai.APIError as error:
            raise classify(error.body, endpoint) from None
        except wire.StreamFailed as failure:
            raise classify(failure.error, endpoint) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise _garbled(endpoint, error) from None
        if not reader.finished:
            raise Outage("model_unavailable", f"No reply from {endpoint.server}: {cause}")

    async def _post(
        self, endpoint: Endpoint, path: str, body: bytes, timeout_s: float
    ) -> "openai.AsyncStream[Any]":
        import httpx2
        import openai

        if endpoint not in self._clients:
            # Given no key, the SDK would take OPENAI_API_KEY. The placeholder is never sent.
            self._clients[endpoint] = openai.AsyncOpenAI(
                base_url=endpoint.url,
                api_key=endpoint.key or "unused",
                admin_api_key="",
                max_retries=0,
                http_client=self._http,
            )
        timeout = httpx2.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_TIMEOUT_S))
        # Bytes in and plain dicts out: the typed methods spend far more CPU on a long conversation.
        return await self._clients[endpoint].post(
            path,
            content=body,
            cast_to=object,
            options={"headers": _headers(endpoint), "timeout": timeout},
            stream=True,
            stream_cls=openai.AsyncStream[object],
        )


def _headers(endpoint: Endpoint) -> "dict[str, str | openai.Omit]":
    import openai

    headers: dict[str, str | openai.Omit] = {}
    if not endpoint.is_default:
        custom = [
            line.partition(":")[0].strip() for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").split("\n")
        ]
        headers = dict.fromkeys(filter(None, ["OpenAI-Organization", "OpenAI-Project", *custom]), openai.omit)
    headers["Authorization"] = f"Bearer {endpoint.key}" if endpoint.key else openai.omit
    return headers


def _expect_stream(response: "httpx2.Response", endpoint: Endpoint) -> None:
    content_type = response.headers.get("content-type", "").partition(";")[0]
    if content_type in ("text/html", "application/json"):
        raise OutlastError(
            "request_refused",
            f"{endpoint.server} sent {content_type} and no stream: does the address lack its /v1?",
        )


def _garbled(endpoint: Endpoint, error: Exception) -> Outage:
    cause = shown(f"{type(error).__name__}: {error}", endpoint)
    return Outage("model_unavailable", f"{endpoint.server} sent a reply that cannot be read: {cause}")
