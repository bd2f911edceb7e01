"""The three model APIs behind one interface."""

from collections.abc import Callable
from typing import Protocol

from outlast.models import chat, messages, responses, wire
from outlast.models.config import Api
from outlast.models.outgoing import Outgoing
from outlast.models.wire import Json


class ApiModule(Protocol):
    PATH: str

    @property
    def Reader(self) -> Callable[[], wire.Reader]: ...

    def optional_fields(self, outgoing: Outgoing) -> Json:
        """The fields that Outlast adds to a request, and can leave out if a server refuses them."""

    def fields(self, outgoing: Outgoing) -> Json:
        """The instructions, the tools and, last, the conversation."""


APIS: dict[Api, ApiModule] = {"responses": responses, "chat": chat, "messages": messages}


def added_fields(outgoing: Outgoing) -> Json:
    """The optional fields to send, except those that the server refuses or the user's options set."""
    endpoint = outgoing.endpoint
    fields = APIS[endpoint.api].optional_fields(outgoing) | endpoint.server.extra_fields
    return {
        name: value
        for name, value in fields.items()
        if value is not None and name not in outgoing.dropped_fields and name not in outgoing.options
    }


def encode(outgoing: Outgoing) -> bytes:
    """Build a request's body. The conversation is last, so that each body extends the one before."""
    endpoint = outgoing.endpoint
    body = {**added_fields(outgoing), **outgoing.options, "model": endpoint.model, "stream": True}
    body |= APIS[endpoint.api].fields(outgoing)
    return wire.encode({name: value for name, value in body.items() if value is not None})
