"""Measuring messages, and cutting the middle out of those that are too long. Sizes are in characters."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from outlast.core.conversation import Message, Reply, ToolResult
from outlast.core.text import clip
from outlast.models import summary, wire

SHORTEST = 200
"""No text is clipped below this."""
_FRAME = 40
_IMAGE = 4000
"""An image costs about a thousand tokens, whatever its bytes."""
_FAVOUR = 8
"""A tool can be called again, but what a person wrote cannot be had again, so it keeps more."""


def size(messages: Iterable[Message], *, image_bytes: bool = False) -> int:
    total = 0
    for message in messages:
        length = len(message.text)
        if message.role == "assistant":
            length += sum(len(call.arguments) + _FRAME for call in message.calls)
            length = max(length, len(wire.encode({"": message.items})))
        elif message.role == "tool":
            length += sum(len(image.base64) if image_bytes else _IMAGE for image in message.images)
        total += length + _FRAME
    return total


def fit(messages: Sequence[Message], goal: int) -> list[Message]:
    """Clip the longest texts until the messages come to about `goal`, or nothing is left to clip."""
    limit = max(goal, SHORTEST)
    while True:
        clipped = [_clipped(message, limit) for message in messages]
        if limit == SHORTEST // _FAVOUR or size(clipped, image_bytes=True) <= goal:
            return clipped
        limit = max(limit * 3 // 4, SHORTEST // _FAVOUR)


def _clipped(message: Message, limit: int) -> Message:
    if message.role == "tool":
        return _clipped_result(message, max(limit, SHORTEST))
    if message.role == "assistant":
        return _clipped_reply(message, max(limit, SHORTEST))
    if message.source == "summary":
        replies, notes = summary.split_heading(message.text)
        text = summary.with_heading(clip(notes, limit * _FAVOUR), replies)
    else:
        text = clip(message.text, max(limit, SHORTEST) if message.source == "outlast" else limit * _FAVOUR)
    return message.model_copy(update={"text": text})


def _clipped_result(result: ToolResult, limit: int) -> ToolResult:
    images = tuple(image for image in result.images if len(image.base64) <= limit)
    notices = result.notices
    if len(images) < len(result.images):
        notices += ("An image was left out: the conversation had no room for it.",)
    return result.model_copy(update={"text": clip(result.text, limit), "images": images, "notices": notices})


def _clipped_reply(reply: Reply, limit: int) -> Reply:
    def in_items(value: Any, name: str = "") -> Any:
        """Reasoning and opaque fields stay whole, since servers verify them."""
        if isinstance(value, str):
            if name == "arguments":
                return _clipped_arguments(value, limit)
            return clip(value, limit) if name in ("content", "text") else value
        if name not in ("", "content", "tool_calls", "function"):
            return value
        if isinstance(value, list):
            return [in_items(each, name) for each in value]
        if isinstance(value, dict) and value.get("type") != "reasoning":
            return {key: in_items(each, key) for key, each in value.items()}
        return value

    calls = [c.model_copy(update={"arguments": _clipped_arguments(c.arguments, limit)}) for c in reply.calls]
    items = tuple(map(in_items, reply.items))
    return reply.model_copy(update={"text": clip(reply.text, limit), "calls": tuple(calls), "items": items})


def _clipped_arguments(arguments: str, limit: int) -> str:
    """Still a JSON object, or servers would refuse it."""
    if len(arguments) <= limit:
        return arguments
    return json.dumps({"too_long_to_show": clip(arguments, limit)}, ensure_ascii=False)
