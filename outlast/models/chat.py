"""The Chat Completions API, as vLLM, Ollama, llama.cpp and others speak it."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from outlast.core.conversation import Reply
from outlast.models import wire
from outlast.models.base import CompletionRequest, Tokens
from outlast.models.wire import Json, StreamFailed

PATH = "/chat/completions"
_TEXT_FIELDS = ("content", "refusal", "reasoning", "reasoning_content")


def defaults(request: CompletionRequest) -> Json:
    return {"prompt_cache_key": wire.cache_key(request.cache_key), "stream_options": {"include_usage": True}}


def fields(request: CompletionRequest, origin: str) -> Json:
    messages: list[Json] = (
        [{"role": "system", "content": request.instructions}] if request.instructions else []
    )
    # A tool message holds only text, and nothing may stand between two of them, so images follow the last.
    images: list[Json] = []
    is_own = False
    for message in request.messages:
        if images and message.role != "tool":
            messages.append({"role": "user", "content": images})
            images = []
        if message.role == "tool":
            call_id = message.call_id if is_own else wire.portable_id(message.call_id)
            text = message.full_text if message.notices else message.text
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
            for image in message.images:
                images.append({"type": "text", "text": f"An image from the result of {call_id}:"})
                images.append({"type": "image_url", "image_url": {"url": wire.data_url(image)}})
        elif message.role == "assistant":
            is_own = message.origin == origin and bool(message.items) and bool(message.text or message.calls)
            messages.append(message.items[0] if is_own else _rebuilt(message))
        else:
            messages.append({"role": "user", "content": message.text})
    if images:
        messages.append({"role": "user", "content": images})
    tools = [
        {
            "type": "function",
            "function": {"name": tool.name, "description": tool.description, "parameters": tool.parameters},
        }
        for tool in request.tools
    ]
    return {"tools": tools or None, "messages": messages}


def _rebuilt(reply: Reply) -> Json:
    if not reply.calls:
        return {"role": "assistant", "content": reply.text or wire.EMPTY_REPLY}
    calls = [
        {"id": wire.portable_id(call.id), "type": "function", "function": wire.sendable(call)}
        for call in reply.calls
    ]
    return {"role": "assistant", "content": reply.text or None, "tool_calls": calls}


def _merge(into: Json, delta: Json) -> None:
    """Add up fields that we do not know, which a server may send once, in pieces, or with every chunk."""
    for name, value in delta.items():
        known: Any = into.get(name)
        if value is None or value == known:
            continue
        if isinstance(value, dict) and isinstance(known, dict):
            _merge(known, value)
        elif isinstance(value, str | list) and type(value) is type(known):
            into[name] += value
        else:
            into[name] = value


@dataclass
class _Call:
    id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    opaque: Json = field(default_factory=dict)

    def is_over(self, next_id: str | None, next_name: str | None) -> bool:
        """Does this chunk begin another call? Servers reuse indexes, and repeat or omit ids and names."""
        if not (next_name and self.name):
            return False
        if next_name != self.name or (next_id and self.id and next_id != self.id):
            return True
        return wire.is_json_object("".join(self.arguments))

    def echoes(self, other: "_Call") -> bool:
        if self.arguments and not (self.id and "".join(self.arguments) == "".join(other.arguments)):
            return False
        return self.name == other.name and self.id in (None, other.id)


class Reader:
    def __init__(self) -> None:
        self.finished = False
        self.tokens: Tokens | None = None
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._opaque: Json = {}
        self._calls: dict[object, list[_Call]] = {}
        self._cut_off = False

    def feed(self, event: Json) -> str:
        if event.get("object") == "error":
            raise StreamFailed(event)
        if usage := event.get("usage"):
            self.tokens = Tokens(
                input=usage.get("prompt_tokens") or 0,
                cached=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
                output=usage.get("completion_tokens") or 0,
            )
        if not event.get("choices") or (choice := event["choices"][0]).get("index"):
            return ""
        delta = choice.get("delta") or {}
        delta.pop("role", None)
        if isinstance(parts := delta.get("content"), list):
            delta["content"] = "".join(part["text"] for part in parts if part.get("type") == "text")
        text = delta.get("content")
        for name in _TEXT_FIELDS:
            if isinstance(delta.get(name), str):
                self._texts[name].append(delta.pop(name))
        for piece in delta.pop("tool_calls", None) or ():
            self._add_to_call(piece)
        _merge(self._opaque, delta)
        if reason := choice.get("finish_reason"):
            self._finish(reason)
        return text if isinstance(text, str) else ""

    def _add_to_call(self, piece: Json) -> None:
        index = piece.pop("index", None)
        call_id, function = piece.pop("id", None) or None, piece.pop("function", None) or {}
        name, arguments = function.pop("name", None), function.pop("arguments", None)
        # A nameless chunk goes on with the call whose id it carries, whatever its index.
        nearest_first = [self._calls.get(index, []), *self._calls.values()]
        known = (call for calls in nearest_first for call in reversed(calls) if call.id == call_id)
        call = next(known, None) if call_id and not name else None
        if call is None:
            calls = self._calls.setdefault(index, [])
            if not calls or calls[-1].is_over(call_id, name):
                calls.append(_Call(call_id))
            call = calls[-1]
        call.id, call.name = call.id or call_id, call.name or name or ""
        if arguments:
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        _merge(call.opaque, {**piece, "function": function})

    def _finish(self, reason: str) -> None:
        if reason == "content_filter":
            raise StreamFailed({"code": reason, "message": "A content filter stopped the reply."})
        if reason in ("error", "abort", "insufficient_system_resource"):
            raise StreamFailed(f"The reply ended early: {reason}.")
        self._cut_off = reason in ("length", "model_length")
        self.finished = True

    def _whole_calls(self) -> list[_Call]:
        whole: list[_Call] = []
        for first, *others in self._calls.values():
            whole.append(first)
            for call in others:
                if call.echoes(whole[-1]) and not self._cut_off:
                    _merge(whole[-1].opaque, call.opaque)
                else:
                    whole.append(call)
        return whole

    def reply(self, origin: str, claim_id: Callable[[object], str]) -> Reply:
        texts = wire.storable({name: "".join(parts) for name, parts in self._texts.items() if any(parts)})
        if "refusal" in texts:
            raise StreamFailed({"code": "refusal", "message": texts["refusal"]})
        message = {"content": None, **self._opaque, **texts, "role": "assistant"}
        calls = []
        for each in self._whole_calls():
            call_id, name, arguments = wire.storable([each.id, each.name, "".join(each.arguments)])
            call = wire.read_call(
                claim_id(call_id), {"name": name, "arguments": arguments}, cut_off=self._cut_off
            )
            calls.append(call)
            function = {**each.opaque["function"], **wire.sendable(call)}
            message.setdefault("tool_calls", []).append(
                {**each.opaque, "id": call.id, "type": "function", "function": function}
            )
        return Reply(
            text=texts.get("content", ""),
            calls=tuple(calls),
            cut_off=self._cut_off,
            origin=origin,
            items=(wire.storable(message),),
        )
