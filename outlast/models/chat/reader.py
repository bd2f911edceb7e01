"""Reads a Chat Completions stream. Every server writes it a little differently."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from outlast.core.conversation import Reply
from outlast.models import wire
from outlast.models.base import Tokens
from outlast.models.servers import STREAM_ONLY_FIELDS
from outlast.models.wire import ClaimId, Json, ServerError

_TEXT_FIELDS = ("content", "refusal", "reasoning", "reasoning_content")


def _merge(into: Json, delta: Json) -> None:
    """Merge unknown fields into `into`. A server may send one once, in pieces, or with every chunk."""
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
        """Whether the next chunk begins another call.

        Servers reuse indexes, and repeat or omit ids and names, so none of these alone can tell.
        """
        if not (next_name and self.name):
            return False
        if next_name != self.name or (next_id and self.id and next_id != self.id):
            return True
        return wire.is_json_object("".join(self.arguments))

    def echoes(self, other: "_Call") -> bool:
        if self.arguments and not (self.id and "".join(self.arguments) == "".join(other.arguments)):
            return False
        return self.name == other.name and self.id in (None, other.id)


def _add_reasoning_detail(blocks: list[Json], fragment: Json) -> None:
    """Add a fragment to the last block of reasoning, or start a new block with it.

    The fragments of one block have the same index. The block's signature comes last and covers all of them.
    """
    last = blocks[-1] if blocks else {}
    is_same = all(fragment.get(name) in (None, last.get(name)) for name in ("type", "index"))
    is_text = fragment.get("type", last.get("type")) in ("reasoning.text", "reasoning.summary")
    starts_next = last.get("signature") and fragment.get("text")
    if not (last and is_same and is_text) or starts_next:
        blocks.append(fragment)
        return
    for name, value in fragment.items():
        if value:
            last[name] = (last.get(name) or "") + value if name in ("text", "summary") else value


def _tokens(usage: Json, service_tier: str | None) -> Tokens:
    details, sent = usage.get("prompt_tokens_details") or {}, usage.get("prompt_tokens") or 0
    cost = usage.get("cost")
    return Tokens(
        input=sent,
        cached=details.get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")
        or usage.get("cached_tokens")
        or 0,
        cache_write=details.get("cache_write_tokens") or 0,
        # Gemini counts its thinking only in the total.
        output=max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - sent),
        service_tier=service_tier,
        # With a key of the user's own, OpenRouter reports only its fee.
        reported_cost=cost if isinstance(cost, int | float) and not usage.get("is_byok") else None,
    )


class Reader(wire.Reader):
    def __init__(self) -> None:
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._reasoning_details: list[Json] = []
        self._opaque: Json = {}
        self._calls: dict[object, list[_Call]] = {}
        self._cut_off = False

    def feed(self, event: Json) -> str:
        if usage := event.get("usage") or (event.get("x_groq") or {}).get("usage"):
            self.tokens = _tokens(usage, event.get("service_tier"))
        if event.get("error") or event.get("object") == "error":
            raise ServerError(event)
        if not event.get("choices") or (choice := event["choices"][0]).get("index"):
            return ""
        text = self._add_delta(choice.get("delta") or {})
        if error := choice.get("error"):
            raise ServerError(error)
        if reason := choice.get("finish_reason"):
            self._finish(reason)
        return text

    def feed_whole(self, body: Json) -> None:
        choice = body["choices"][0]
        for index, call in enumerate(choice["message"].get("tool_calls") or ()):
            call["index"] = index
        self.feed({**body, "choices": [{**choice, "delta": choice["message"]}]})
        self.finished = True

    def feed_done(self) -> None:
        # Some servers give no finish reason. Their reply counts as finished only if its usage has arrived,
        # since a gateway may send `[DONE]` after a broken stream.
        self.finished |= self.tokens is not None

    def _add_delta(self, delta: Json) -> str:
        delta.pop("role", None)
        if isinstance(parts := delta.get("content"), list):
            self.written += sum(len(str(part.get("thinking", ""))) for part in parts)
            delta["content"] = "".join(part["text"] for part in parts if part.get("type") == "text")
        text, before = delta.get("content"), self.written
        for name in _TEXT_FIELDS:
            if isinstance(delta.get(name), str):
                self._texts[name].append(delta.pop(name))
                self.written += len(self._texts[name][-1])
        is_repeated = self.written > before  # OpenRouter sends its reasoning in two fields.
        for fragment in delta.pop("reasoning_details", None) or ():
            self.written += 0 if is_repeated else len(fragment.get("text") or fragment.get("summary") or "")
            _add_reasoning_detail(self._reasoning_details, fragment)
        for piece in delta.pop("tool_calls", None) or ():
            self._add_to_call(piece)
        _merge(self._opaque, {name: value for name, value in delta.items() if name not in STREAM_ONLY_FIELDS})
        return text if isinstance(text, str) else ""

    def _add_to_call(self, piece: Json) -> None:
        index = piece.pop("index", None)
        call_id, function = piece.pop("id", None) or None, piece.pop("function", None) or {}
        name, arguments = function.pop("name", None), function.pop("arguments", None)
        # A chunk with an id and no name continues the call with that id, whatever its index.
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
            self.written += len(call.arguments[-1])
        self.written += len(name or "")
        _merge(call.opaque, {**piece, "function": function})

    def _finish(self, reason: str) -> None:
        if reason.startswith("content_filter"):
            raise ServerError({"code": "content_filter", "message": "A content filter stopped the reply."})
        if "malformed_function_call" in reason.lower():
            raise ServerError({"code": "tool_use_failed", "message": "The call was malformed."})
        if reason in ("error", "abort", "insufficient_system_resource"):
            raise ServerError(f"The reply ended early: {reason}.")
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

    def reply(self, claim_id: ClaimId) -> Reply:
        texts = wire.storable({name: "".join(parts) for name, parts in self._texts.items()})
        # A server may demand its reasoning back even when that is empty.
        texts = {name: text for name, text in texts.items() if text or name.startswith("reasoning")}
        if "refusal" in texts:
            raise ServerError({"code": "refusal", "message": texts["refusal"]})
        message = {"content": None, **self._opaque, **texts, "role": "assistant"}
        if self._reasoning_details:
            message["reasoning_details"] = self._reasoning_details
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
            items=(wire.storable(message),),
        )
