"""A request, adapted to one server but not yet encoded for its API."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from outlast.core.conversation import Message, Reply, UserMessage, Workarounds
from outlast.core.text import digest
from outlast.models import wire
from outlast.models.base import CompletionRequest
from outlast.models.endpoint import Endpoint
from outlast.models.servers import Quirk

MEDIA_REFUSED = "The model's server refused the image or PDF here, so you cannot see it."
GO_ON = "Go on."


@dataclass(frozen=True)
class Outgoing:
    request: CompletionRequest
    endpoint: Endpoint
    options: dict[str, Any]

    def with_workarounds(self, workarounds: Workarounds) -> "Outgoing":
        endpoint = self.endpoint
        if Quirk.CHAT_ONLY in workarounds.quirks and endpoint.api == "responses":
            endpoint = replace(endpoint, api="chat")
        return Outgoing(replace(self.request, workarounds=workarounds), endpoint, self.options)

    @cached_property
    def quirks(self) -> frozenset[str]:
        return frozenset((*self.endpoint.server.quirks, *self.request.workarounds.quirks))

    @cached_property
    def dropped_fields(self) -> frozenset[str]:
        return frozenset((*self.endpoint.server.refused_fields, *self.request.workarounds.dropped_fields))

    @cached_property
    def prefix(self) -> str:
        """See `Reply.prefix`."""
        if self.endpoint.api != "messages":
            return ""
        request = self.request
        return digest(wire.encode({"": [request.instructions, request.tools, request.web_search]}), 24)

    @cached_property
    def messages(self) -> list[Message]:
        """The messages to send.

        A reply that still has `items` is sent as it came. Any other is rebuilt from its text and calls.
        """
        messages = list(self._with_portable_replies())
        last = messages[-1] if messages else None
        if isinstance(last, Reply) and not (last.items and last.unfinished == "paused"):
            # A request must not end with a reply, unless that is the server's own paused one.
            messages.append(UserMessage(text=GO_ON))
        return messages

    def _with_portable_replies(self) -> Iterator[Message]:
        origin = None if Quirk.PLAIN_REPLIES in self.quirks else self.endpoint.origin
        short = Quirk.SHORT_CALL_IDS in self.quirks
        new_ids: dict[str, str] = {}
        for message in without_refused_parts(self.request):
            if message.role == "assistant":
                new_ids = {}
                if message.origin != origin or not _has_items(message):
                    new_ids = {call.id: wire.portable_id(call.id, short=short) for call in message.calls}
                    calls = tuple(call.model_copy(update={"id": new_ids[call.id]}) for call in message.calls)
                    message = message.model_copy(update={"items": (), "calls": calls})
            elif message.role == "tool" and message.call_id in new_ids:
                message = message.model_copy(update={"call_id": new_ids[message.call_id]})
            yield message


def _has_items(reply: Reply) -> bool:
    """Whether the reply's items can be sent back. Servers refuse reasoning that led to no output."""
    return bool(reply.items and (reply.text or reply.calls or reply.unfinished))


def without_refused_parts(request: CompletionRequest) -> list[Message]:
    messages, workarounds = list(request.messages), request.workarounds
    for index, message in enumerate(messages[: workarounds.plain_before]):
        if message.role == "assistant":
            messages[index] = message.model_copy(update={"items": ()})
    for index in workarounds.hidden_media:
        messages[index] = without_media(messages[index], MEDIA_REFUSED)
    return messages


def without_media(message: Message, notice: str) -> Message:
    if message.role == "tool":
        return message.model_copy(update={"images": (), "notices": (*message.notices, notice)})
    return message.model_copy(update={"media": (), "text": f"[{notice}]\n{message.text}"})
