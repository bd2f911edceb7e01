"""The Responses API, used without state: each request carries the whole context."""

from dataclasses import replace

from outlast.core.conversation import Image, Reply, ToolResult, UserMessage
from outlast.core.media import PDF, Media
from outlast.models import wire
from outlast.models.base import Tokens
from outlast.models.outgoing import Outgoing
from outlast.models.wire import ClaimId, Json, ServerError

PATH = "/responses"
_ITEM_SIZE = 40
"""What an item adds to the output, in characters, beside its deltas."""


def optional_fields(outgoing: Outgoing) -> Json:
    return {
        "prompt_cache_key": wire.cache_key(outgoing.request.cache_key),
        # OpenAI sends encrypted reasoning by default. Azure sends it only if asked, and without it cannot
        # find the reasoning that we send back.
        "include": ["reasoning.encrypted_content"],
    }


def fields(outgoing: Outgoing) -> Json:
    request = outgoing.request
    items: list[Json] = []
    for message in outgoing.messages:
        if message.role == "tool":
            output = _output(message)
            items.append({"type": "function_call_output", "call_id": message.call_id, "output": output})
        elif message.role == "assistant":
            items += _own(message) if message.items else _rebuilt(message)
        else:
            items.append({"role": "user", "content": _content(message)})
    tools: list[Json] = [
        # By default, `strict` would make every optional argument a required one.
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": False,
        }
        for tool in request.tools
    ]
    if request.web_search:
        tools.append({"type": "web_search"})
    return {
        "store": False,
        "instructions": request.instructions or None,
        "tools": tools or None,
        "input": items,
    }


def _own(reply: Reply) -> tuple[Json, ...]:
    items = reply.items
    # The server refuses reasoning without the item that it led to.
    while items and items[-1].get("type") == "reasoning":
        items = items[:-1]
    return items


def _rebuilt(reply: Reply) -> list[Json]:
    items: list[Json] = [
        {"type": "function_call", "call_id": call.id, **wire.sendable(call)} for call in reply.calls
    ]
    if reply.text or not items:
        items.insert(0, {"type": "message", "role": "assistant", "content": reply.text or wire.EMPTY_REPLY})
    return items


def _content(message: UserMessage) -> str | list[Json]:
    if not message.media:
        return message.text
    return [*map(_media_part, message.media), {"type": "input_text", "text": message.text}]


def _output(result: ToolResult) -> str | list[Json]:
    if not result.images:
        return result.full_text
    return [{"type": "input_text", "text": result.full_text}, *map(_media_part, result.images)]


def _media_part(file: Image | Media) -> Json:
    if isinstance(file, Media) and file.media_type == PDF:
        return {"type": "input_file", "filename": file.name, "file_data": wire.data_url(file)}
    return {"type": "input_image", "image_url": wire.data_url(file)}


class Reader(wire.Reader):
    def __init__(self) -> None:
        self._items: list[Json] = []
        self._deltas: list[str] = []
        self._writing: object = None
        self._cut_off = False

    def feed(self, event: Json) -> str:
        if isinstance(delta := event.get("delta"), str):
            self.written += len(delta)
        match event.get("type"):
            case "response.output_text.delta" if delta:
                is_next_message = self._deltas and event.get("output_index") != self._writing
                self._writing = event.get("output_index")
                self._deltas.append((wire.BETWEEN_TEXTS if is_next_message else "") + delta)
                return self._deltas[-1]
            case "response.output_item.done":
                self._items.append(event["item"])
                self.written += _ITEM_SIZE
            case "response.completed" | "response.incomplete" | "response.failed":
                self._finish(event["type"].removeprefix("response."), event["response"])
            case kind if kind == "error" or event.get("error"):
                raise ServerError(event)
        return ""

    def feed_whole(self, body: Json) -> None:
        self._finish(body["status"], body)

    def _finish(self, ending: str, response: Json) -> None:
        # Some servers list the output only in the final event, and others only in earlier events.
        if len(output := response.get("output") or []) >= len(self._items):
            self._items = output
        if usage := response.get("usage"):
            searches = sum(map(_is_search, self._items))
            self.tokens = replace(
                _tokens(usage), searches=searches, service_tier=response.get("service_tier")
            )
        status = response.get("status") or ending
        if status == "failed":
            raise ServerError(response.get("error") or "The response failed.")
        if (response.get("incomplete_details") or {}).get("reason") == "content_filter":
            raise ServerError({"code": "content_filter", "message": "A content filter stopped the reply."})
        self._cut_off = status == "incomplete"
        self.finished = True

    def reply(self, claim_id: ClaimId) -> Reply:
        items: list[Json] = wire.storable(self._items)
        answers, commentary, calls = [], [], []
        for item in items:
            if item.get("type") == "message" and (text := _text(item)):
                if item.get("phase") == "commentary":
                    commentary.append(text)
                else:
                    answers.append(text)
            elif item.get("type") == "function_call":
                call = wire.read_call(claim_id(item.get("call_id")), item, cut_off=self._cut_off)
                item.update(wire.sendable(call), call_id=call.id)
                calls.append(call)
        text = wire.BETWEEN_TEXTS.join(answers or commentary)
        if not text and self._deltas:  # The message was never closed, so `items` is not the whole reply.
            text, items = wire.storable("".join(self._deltas)), []
        return Reply(
            text=text,
            calls=tuple(calls),
            cut_off=self._cut_off,
            unfinished="commentary" if commentary and not (answers or calls) else None,
            items=tuple(dict(sorted(item.items())) for item in items),
        )


def _tokens(usage: Json) -> Tokens:
    details = usage.get("input_tokens_details") or {}
    return Tokens(
        input=usage.get("input_tokens") or 0,
        cached=details.get("cached_tokens") or 0,
        cache_write=details.get("cache_write_tokens") or 0,
        output=usage.get("output_tokens") or 0,
    )


def _is_search(item: Json) -> bool:
    """Whether the item is a billed search. Opening a page, or finding text in it, is free."""
    action = item.get("action") or {}
    return item.get("type") == "web_search_call" and action.get("type", "search") == "search"


def _text(message: Json) -> str:
    parts = message.get("content") or []
    for part in parts:
        if part.get("type") == "refusal":
            raise ServerError({"code": "refusal", "message": part.get("refusal")})
    return "".join(part.get("text") or "" for part in parts if part.get("type") == "output_text")
