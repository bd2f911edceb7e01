"""The Responses API, used without state: each request carries the whole context."""

from collections.abc import Callable

from outlast.core.conversation import Reply, ToolResult
from outlast.models import wire
from outlast.models.base import CompletionRequest, Tokens
from outlast.models.wire import Json, StreamFailed

PATH = "/responses"
_BETWEEN_MESSAGES = "\n\n"


def defaults(request: CompletionRequest) -> Json:
    return {"prompt_cache_key": wire.cache_key(request.cache_key)}


def fields(request: CompletionRequest, origin: str) -> Json:
    items: list[Json] = []
    is_own = False
    for message in request.messages:
        if message.role == "tool":
            call_id = message.call_id if is_own else wire.portable_id(message.call_id)
            items.append({"type": "function_call_output", "call_id": call_id, "output": _output(message)})
        elif message.role == "assistant":
            is_own = message.origin == origin and bool(message.items) and bool(message.text or message.calls)
            items += _own(message) if is_own else _rebuilt(message)
        else:
            items.append({"role": "user", "content": message.text})
    tools = [
        # Left unsaid, `strict` would make every optional argument a required one.
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": False,
        }
        for tool in request.tools
    ]
    return {
        "store": False,
        "instructions": request.instructions or None,
        "tools": tools or None,
        "input": items,
    }


def _own(reply: Reply) -> tuple[Json, ...]:
    items = reply.items
    while items and items[-1].get("type") == "reasoning":  # Refused without the item that it led to.
        items = items[:-1]
    return items


def _rebuilt(reply: Reply) -> list[Json]:
    items: list[Json] = [
        {"type": "function_call", "call_id": wire.portable_id(call.id), **wire.sendable(call)}
        for call in reply.calls
    ]
    if reply.text or not items:
        items.insert(0, {"type": "message", "role": "assistant", "content": reply.text or wire.EMPTY_REPLY})
    return items


def _output(result: ToolResult) -> str | list[Json]:
    text = result.full_text if result.notices else result.text
    if not result.images:
        return text
    images = [{"type": "input_image", "image_url": wire.data_url(image)} for image in result.images]
    return [{"type": "input_text", "text": text}, *images]


class Reader:
    def __init__(self, most_tokens: int | None) -> None:
        self._most_tokens = most_tokens
        self.finished = False
        self.tokens: Tokens | None = None
        self._items: list[Json] = []
        self._deltas: list[str] = []
        self._writing: object = None
        self._cut_off = False

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "response.output_text.delta" if event.get("delta"):
                is_next_message = self._deltas and event.get("output_index") != self._writing
                self._writing = event.get("output_index")
                self._deltas.append((_BETWEEN_MESSAGES if is_next_message else "") + event["delta"])
                return self._deltas[-1]
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self._finish(event["type"].removeprefix("response."), event["response"])
            case "error":
                raise StreamFailed(event)
        return ""

    def _finish(self, ending: str, response: Json) -> None:
        status = response.get("status") or ending
        if status == "failed":
            raise StreamFailed(response.get("error") or "The response failed.")
        if (response.get("incomplete_details") or {}).get("reason") == "content_filter":
            raise StreamFailed({"code": "content_filter", "message": "A content filter stopped the reply."})
        self._cut_off = status == "incomplete"
        # Some servers list the output only here, and others only as they go.
        if len(output := response.get("output") or []) >= len(self._items):
            self._items = output
        if usage := response.get("usage"):
            self.tokens = Tokens(
                input=usage.get("input_tokens") or 0,
                cached=(usage.get("input_tokens_details") or {}).get("cached_tokens") or 0,
                output=usage.get("output_tokens") or 0,
            )
            # llama.cpp calls every reply completed.
            self._cut_off |= self._most_tokens is not None and self.tokens.output >= self._most_tokens
        self.finished = True

    def reply(self, origin: str, claim_id: Callable[[object], str]) -> Reply:
        items: list[Json] = wire.storable(self._items)
        texts, calls = [], []
        for item in items:
            if item.get("type") == "message":
                texts.append(_text(item))
            elif item.get("type") == "function_call":
                call = wire.read_call(claim_id(item.get("call_id")), item, cut_off=self._cut_off)
                item.update(wire.sendable(call), call_id=call.id)
                calls.append(call)
        text = _BETWEEN_MESSAGES.join(filter(None, texts))
        if not text and self._deltas:  # The message was never closed, so `items` is not the whole reply.
            text, items = wire.storable("".join(self._deltas)), []
        items = [dict(sorted(item.items())) for item in items]
        return Reply(text=text, calls=tuple(calls), cut_off=self._cut_off, origin=origin, items=tuple(items))


def _text(message: Json) -> str:
    parts = message.get("content") or []
    for part in parts:
        if part.get("type") == "refusal":
            raise StreamFailed({"code": "refusal", "message": part.get("refusal")})
    return "".join(part.get("text") or "" for part in parts if part.get("type") == "output_text")
