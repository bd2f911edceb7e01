"""What the three APIs share: the reader's interface, and calls and text in a form that servers accept."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from outlast.core.conversation import Image, Message, Reply, ToolCall
from outlast.core.media import Media
from outlast.core.text import digest
from outlast.models.base import Tokens

Json = dict[str, Any]
ClaimId = Callable[[object], str]

EMPTY_REPLY = "(no reply)"
"""Servers refuse an empty reply. It cannot be left out, since some refuse two user messages in a row."""
BETWEEN_TEXTS = "\n\n"
BYTES_PER_TOKEN = 4

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")


class ServerError(Exception):
    """An error as the server sent it. `status` is None if the error arrived in a 200 response."""

    def __init__(
        self, body: object, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        self.body, self.status, self.headers = body, status, headers or {}


class Reader(ABC):
    """Builds a reply from the events of one stream."""

    finished = False
    tokens: Tokens | None = None
    """The server's latest count."""
    context_tokens: int | None = None
    """The size of the conversation, where that is not the sum of `tokens`."""
    written = 0
    """Characters of output so far, reasoning and calls included. Keep-alive events add none."""

    @abstractmethod
    def feed(self, event: Json) -> str:
        """Take an event, and return the text that it adds."""

    @abstractmethod
    def feed_whole(self, body: Json) -> None:
        """Take the answer of a server that did not stream."""

    def feed_done(self) -> None:  # noqa: B027
        """Take the `[DONE]` with which some streams end."""

    @abstractmethod
    def reply(self, claim_id: ClaimId) -> Reply: ...


def encode(body: Json) -> bytes:
    try:
        return to_json(body)
    except PydanticSerializationError:  # A lone surrogate, which the faster encoder refuses.
        return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def storable(value: Any) -> Any:
    """`value` with keys sorted and no lone surrogates, so that storing it changes no byte of a request."""
    text = json.dumps(value, ensure_ascii=False, sort_keys=True)
    # UTF-16 also rejoins a pair that arrived in two chunks.
    return json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def id_claimer(messages: Sequence[Message]) -> ClaimId:
    """A function that keeps a server's call id if it is new to the conversation, and else makes one."""
    earlier = [call.id for message in messages if message.role == "assistant" for call in message.calls]
    taken = set(earlier)
    latest = earlier[-1] if earlier else ""

    def claim(wanted: object) -> str:
        nonlocal latest
        call_id = wanted if isinstance(wanted, str) else ""
        while not call_id or call_id in taken:
            # The new id is derived from the last one, so it is the same on a retry and differs from the ids
            # that a compaction has removed.
            call_id = latest = f"call_{digest(latest, 24)}"
        taken.add(call_id)
        return call_id

    return claim


def read_call(call_id: str, function: Json, *, cut_off: bool) -> ToolCall:
    arguments = function.get("arguments") or ""
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    if not arguments.strip() and not cut_off:
        arguments = "{}"
    return ToolCall(id=call_id, name=function.get("name") or "", arguments=arguments)


def is_json_object(text: str) -> bool:
    try:
        return isinstance(from_json(text, allow_inf_nan=False), dict)
    except (ValueError, TypeError):
        return False


def sendable(call: ToolCall) -> Json:
    """The call's name and arguments, repaired, since servers refuse a broken call in the conversation.

    The call's result still tells the model what was wrong.
    """
    return {
        "arguments": call.arguments if is_json_object(call.arguments) else "{}",
        "name": _NOT_IN_NAMES.sub("_", call.name[:64]) or "_",
    }


def portable_id(call_id: str, *, short: bool = False) -> str:
    if short:
        return digest(call_id, 9)
    return call_id if _PORTABLE_ID.fullmatch(call_id) else f"call_{digest(call_id, 24)}"


def cache_key(key: str) -> str:
    return key if len(key) <= 64 else digest(key, 24)


def data_url(file: Image | Media) -> str:
    return f"data:{file.media_type};base64,{file.base64}"
