"""A request without its conversation. With the conversation from a checkpoint, it rebuilds the request."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import BaseModel

from outlast.core.conversation import Message, Workarounds
from outlast.models import apis
from outlast.models.base import CompletionRequest, ToolSpec
from outlast.models.config import Api
from outlast.models.endpoint import Endpoint
from outlast.models.outgoing import Outgoing
from outlast.models.servers import OTHER, SERVERS


class Envelope(BaseModel):
    """A model request without its conversation. It is stored, so it has no key and no header."""

    model: str
    api: Api
    server: str
    address: str
    options: dict[str, Any]
    instructions: str
    tools: Sequence[ToolSpec]
    cache_key: str
    web_search: bool
    workarounds: Workarounds
    prompt: str | None = None
    """The one message of a request for a compaction's summary, which is in no conversation."""

    @classmethod
    def of(cls, outgoing: Outgoing, prompt: str | None = None) -> Self:
        request, endpoint = outgoing.request, outgoing.endpoint
        return cls(
            model=endpoint.model,
            api=endpoint.api,
            server=endpoint.server.name,
            address=endpoint.address,
            options=outgoing.options,
            instructions=request.instructions,
            tools=request.tools,
            cache_key=request.cache_key,
            web_search=request.web_search,
            workarounds=request.workarounds,
            prompt=prompt,
        )

    def body(self, messages: Sequence[Message]) -> bytes:
        server = next((server for server in SERVERS if server.name == self.server), OTHER)
        endpoint = Endpoint(self.model, self.api, server, self.address, self.address, "", is_default=False)
        request = CompletionRequest(
            self.instructions, messages, self.tools, self.cache_key, self.web_search, self.workarounds
        )
        return apis.encode(Outgoing(request, endpoint, self.options))
