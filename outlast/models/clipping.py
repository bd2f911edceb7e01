"""Measuring messages, and cutting the middle out of those that are too long. Sizes are in characters."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from outlast.core.conversation import Image, Message, Reply, media_of
from outlast.core.media import PDF, Media
from outlast.core.text import clip
from outlast.models import summary, wire
from outlast.models.outgoing import without_media

SHORTEST = 200
"""No text is clipped below this."""
_STILL_OF_USE = 1000
"""Other texts are clipped down to this size before any text from a person is clipped."""
_FRAME = 40
_IMAGE = 4000
"""An image costs about a thousand tokens, whatever its bytes."""
_PDF_BYTES_PER_CHARACTER = 8
_NO_ROOM = "An image or PDF was left out here: the conversation had no room for it."
_FAVOUR = 8
"""A person's text is kept this many times longer than a tool's, since a tool can be called again."""


def size(messages: Iterable[Message], *, image_bytes: bool = False) -> int:
    total = 0
    for message in messages:
        length = len(message.text)
        if message.role == "assistant":
            length += sum(len(call.arguments) + _FRAME for call in message.calls)
            length = max(length, len(wire.encode({"": message.items})))
        length += sum(len(file.base64) if image_bytes else media_size(file) for file in media_of(message))
        total += length + _FRAME
    return total


def media_size(file: Image | Media) -> int:
    """An estimate of a file's size, as the number of characters that cost as many tokens."""
    return max(_IMAGE, len(file.base64) // _PDF_BYTES_PER_CHARACTER) if file.media_type == PDF else _IMAGE


def fit(messages: Sequence[Message], goal: int, *, spare_people: bool = False) -> list[Message]:
    """Clip the longest texts until the messages come to about `goal`, or nothing is left to clip."""
    lowest = _STILL_OF_USE if spare_people else SHORTEST // _FAVOUR
    limit = max(goal, SHORTEST, lowest)
    while True:
        clipped = [m if spare_people and _is_from_a_person(m) else _clipped(m, limit) for m in messages]
        if limit == lowest or size(clipped, image_bytes=True) <= goal:
            return clipped
        limit = max(limit * 3 // 4, lowest)


def _is_from_a_person(message: Message) -> bool:
    if message.role == "user":
        return message.source in ("prompt", "person")
    return message.role == "tool" and message.from_person is not None


def _clipped(message: Message, limit: int) -> Message:
    if message.role == "assistant":
        return _clipped_reply(message, max(limit, SHORTEST))
    is_favoured = _is_from_a_person(message) or (message.role == "user" and message.source != "outlast")
    limit = limit * _FAVOUR if is_favoured else max(limit, SHORTEST)
    if message.role == "user" and message.source == "summary":
        replies, notes = summary.split_heading(message.text)
        return message.model_copy(update={"text": summary.with_heading(clip(notes, limit), replies)})
    message = message.model_copy(update={"text": clip(message.text, limit)})
    has_room = sum(len(file.base64) for file in media_of(message)) <= limit
    return message if has_room else without_media(message, _NO_ROOM)


def _clipped_reply(reply: Reply, limit: int) -> Reply:
    def in_items(value: Any, name: str = "") -> Any:
        """Reasoning and opaque fields stay whole, since servers verify them."""
        if isinstance(value, str):
            if name == "arguments":
                return _clipped_arguments(value, limit)
            return clip(value, limit) if name in ("content", "text") else value
        if name == "input" and len(written := json.dumps(value, ensure_ascii=False)) > limit:
            return json.loads(_clipped_arguments(written, limit))
        if name not in ("", "content", "tool_calls", "function"):
            return value
        if isinstance(value, list):
            return [in_items(each, name) for each in value]
        if isinstance(value, dict) and value.get("type") not in ("reasoning", "server_tool_use"):
            return {key: in_items(each, key) for key, each in value.items()}
        return value

    calls = [c.model_copy(update={"arguments": _clipped_arguments(c.arguments, limit)}) for c in reply.calls]
    items = tuple(map(in_items, reply.items))
    return reply.model_copy(update={"text": clip(reply.text, limit), "calls": tuple(calls), "items": items})


def _clipped_arguments(arguments: str, limit: int) -> str:
    """Clip a call's arguments. The result is still a JSON object, or servers would refuse it."""
    if len(arguments) <= limit:
        return arguments
    return json.dumps({"too_long_to_show": clip(arguments, limit)}, ensure_ascii=False)
