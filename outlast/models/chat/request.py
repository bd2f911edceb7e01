"""Writing a Chat Completions request."""

from collections.abc import Collection, Iterator

from outlast.core.conversation import Reply, UserMessage
from outlast.core.media import PDF, Media
from outlast.models import wire
from outlast.models.outgoing import Outgoing
from outlast.models.servers import STREAM_ONLY_FIELDS, Quirk
from outlast.models.wire import Json

PATH = "/chat/completions"
_STANDARD_FIELDS = {"role", "content", "tool_calls", "id", "type", "function"}
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
"""Google's documented stand-in for a call that Gemini did not make."""


def optional_fields(outgoing: Outgoing) -> Json:
    return {
        "prompt_cache_key": wire.cache_key(outgoing.request.cache_key),
        "stream_options": {"include_usage": True},
        "reasoning_effort": "none" if Quirk.TOOLS_WITHOUT_REASONING in outgoing.quirks else None,
    }


def echoed_fields(outgoing: Outgoing) -> set[str]:
    """The names of the non-standard fields in the server's replies, which are sent back to it."""
    messages = [item for each in outgoing.messages if each.role == "assistant" for item in each.items]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    return {name for part in (*messages, *calls) for name in part} - _STANDARD_FIELDS


def fields(outgoing: Outgoing) -> Json:
    request = outgoing.request
    search = (outgoing.endpoint.server.chat_search or {}) if request.web_search else {}
    tools = [
        {
            "type": "function",
            "function": {"name": tool.name, "description": tool.description, "parameters": tool.parameters},
        }
        for tool in request.tools
    ]
    messages = list(_messages(outgoing))
    if Quirk.ALTERNATING_ROLES in outgoing.quirks:
        messages = _alternating(messages)
    return {**search, "tools": [*tools, *search.get("tools", ())] or None, "messages": messages}


def _messages(outgoing: Outgoing) -> Iterator[Json]:
    if instructions := outgoing.request.instructions:
        role = "user" if Quirk.NO_SYSTEM_ROLE in outgoing.quirks else "system"
        yield {"role": role, "content": instructions}
    dropped = STREAM_ONLY_FIELDS | outgoing.dropped_fields
    # A tool message holds only text, and no other message may come between two of them. So the images of tool
    # results follow the last result, in a user message.
    images: list[Json] = []
    for message in outgoing.messages:
        if images and message.role != "tool":
            yield {"role": "user", "content": images}
            images = []
        if message.role == "tool":
            yield {"role": "tool", "tool_call_id": message.call_id, "content": message.full_text}
            for image in message.images:
                images.append({"type": "text", "text": f"An image from the result of {message.call_id}:"})
                images.append({"type": "image_url", "image_url": {"url": wire.data_url(image)}})
        elif message.role == "assistant":
            reply = _own(message.items[0], dropped) if message.items else _rebuilt(message)
            yield _with_demanded_fields(reply, outgoing.quirks)
        else:
            yield {"role": "user", "content": _content(message)}
    if images:
        yield {"role": "user", "content": images}


def _content(message: UserMessage) -> str | list[Json]:
    if not message.media:
        return message.text
    return [*map(_media_part, message.media), *_parts(message.text)]


def _media_part(file: Media) -> Json:
    if file.media_type == PDF:
        return {"type": "file", "file": {"filename": file.name, "file_data": wire.data_url(file)}}
    return {"type": "image_url", "image_url": {"url": wire.data_url(file)}}


def _parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _own(message: Json, dropped: frozenset[str]) -> Json:
    kept = {name: value for name, value in message.items() if name not in dropped}
    if calls := kept.get("tool_calls"):
        kept["tool_calls"] = [_own(call, dropped) for call in calls]
    return kept


def _rebuilt(reply: Reply) -> Json:
    if not reply.calls:
        return {"content": reply.text or wire.EMPTY_REPLY, "role": "assistant"}
    calls = [{"function": wire.sendable(call), "id": call.id, "type": "function"} for call in reply.calls]
    return {"content": reply.text or None, "role": "assistant", "tool_calls": calls}


def _with_demanded_fields(reply: Json, quirks: Collection[str]) -> Json:
    """Fill in fields that this server demands, but that another model or the server itself left out."""
    if Quirk.REASONED_CALLS in quirks:
        reply = {"reasoning_content": "", **reply}
    calls = reply.get("tool_calls")
    if Quirk.SIGNED_CALLS in quirks and calls and not any("extra_content" in call for call in calls):
        reply = {**reply, "tool_calls": [{"extra_content": _NO_SIGNATURE, **call} for call in calls]}
    return reply


def _alternating(messages: list[Json]) -> list[Json]:
    """Join user messages that follow each other, and put a reply between a result and a user message."""
    result = messages[:1]
    for message in messages[1:]:
        match result[-1]["role"], message["role"]:
            case "user", "user":
                first, second = result.pop()["content"], message["content"]
                both_text = isinstance(first, str) and isinstance(second, str)
                joined = first + wire.BETWEEN_TEXTS + second if both_text else _parts(first) + _parts(second)
                message = {"role": "user", "content": joined}
            case "tool", "user":
                result.append({"role": "assistant", "content": wire.EMPTY_REPLY})
        result.append(message)
    return result
