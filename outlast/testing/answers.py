"""A turn in the words of each API: as one body, or as the events of a stream."""

import json
from collections.abc import Iterator

from outlast.models.wire import Json, is_json_object
from outlast.testing.requests import ModelRequest, signature, thinking_signature
from outlast.testing.turns import Call, Turn

Event = tuple[Json, bool]
"""An event, and whether it carries a chunk of text."""

_STREAMED = ("text", "thinking", "signature", "input")


class Answer:
    """Ids come from the turn's number, so the same request always gets the same answer."""

    def __init__(self, request: ModelRequest, turn: Turn, cached_tokens: int) -> None:
        self.request = request
        self.turn = turn
        self.text = "".join(turn.chunks)
        self.cached_tokens = cached_tokens
        written = [self.text, turn.reasoning or "", *(call.name + call.arguments for call in turn.calls)]
        self.output_tokens = sum(map(len, written)) // 4 + 1

    def body(self) -> Json:
        raise NotImplementedError

    def events(self) -> Iterator[Event]:
        raise NotImplementedError

    def calls(self) -> Iterator[tuple[str, Call, Json]]:
        """Each call with its id and opaque fields. The id tells a later request's parser what to demand."""
        marks = f"_s{self.request.seal}" if self.turn.has_opaque_fields else ""
        if self.turn.reasoning and self.request.api == "chat":
            marks += f"_r{self.request.seal}"
        for index, call in enumerate(self.turn.calls):
            call_id = f"call_{self.request.turn}_{index}{marks}" if call.id is None else call.id
            opaque = (
                {"extra_content": {"signature": signature(call_id)}} if self.turn.has_opaque_fields else {}
            )
            yield call_id, call, opaque


class ResponsesAnswer(Answer):
    def body(self) -> Json:
        return self._envelope() | {
            "status": "incomplete" if self.turn.is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self.turn.is_cut_off else None,
            "output": list(self._items()),
            "usage": {
                "input_tokens": self.request.tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": len(self.turn.reasoning or "") // 4},
                "total_tokens": self.request.tokens + self.output_tokens,
            },
        }

    def _envelope(self) -> Json:
        return {
            "id": f"resp_{self.request.turn}",
            "object": "response",
            "created_at": 0,
            "model": self.request.model,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }

    def _items(self) -> Iterator[Json]:
        suffix = f"{self.request.turn}_{self.request.seal}"
        if self.turn.reasoning:
            yield {
                "type": "reasoning",
                "id": f"rs_{suffix}",
                "summary": [{"type": "summary_text", "text": self.turn.reasoning}],
                "encrypted_content": signature(f"rs_{suffix}"),
            }
            suffix += "_reasoned"
        if self.text or self.turn.refusal:
            part: Json = {"type": "output_text", "text": self.text, "annotations": []}
            yield {
                "type": "message",
                "id": f"msg_{suffix}",
                "role": "assistant",
                "status": "completed",
                "phase": "commentary" if self.turn.calls or self.turn.is_unfinished else "final_answer",
                "content": [{"type": "refusal", "refusal": self.turn.refusal} if self.turn.refusal else part],
            }
        for index, (call_id, call, opaque) in enumerate(self.calls()):
            item = {
                "type": "function_call",
                "id": f"fc_{index}_{suffix}",
                "call_id": call_id,
                "name": call.name,
            }
            if call.name in self.request.namespaces:
                item["namespace"], item["name"] = self.request.namespaces[call.name]
            if call.name in self.request.custom_tools:
                item |= {"type": "custom_tool_call", "id": f"ctc_{index}_{suffix}", "input": call.arguments}
            else:
                item["arguments"] = call.arguments
            yield item | {"status": "completed", **opaque}

    def events(self) -> Iterator[Event]:
        for number, (kind, fields) in enumerate(self._events()):
            yield (
                {"type": f"response.{kind}", "sequence_number": number, **fields},
                kind == "output_text.delta",
            )

    def _events(self) -> Iterator[tuple[str, Json]]:
        response = self.body()
        yield "created", {"response": self._envelope() | {"status": "in_progress", "output": []}}
        for index, item in enumerate(response["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            unwritten = {name: type(item[name])() for name in ("content", "arguments") if name in item}
            yield "output_item.added", {"output_index": index, "item": item | unwritten}
            if item["type"] == "function_call":
                yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            elif item["type"] == "message" and not self.turn.refusal:
                place |= {"content_index": 0}
                yield "content_part.added", place | {"part": item["content"][0] | {"text": ""}}
                for chunk in self.turn.chunks:
                    yield "output_text.delta", place | {"delta": chunk, "logprobs": []}
            yield "output_item.done", {"output_index": index, "item": item}
        yield response["status"], {"response": response}


class ChatAnswer(Answer):
    def body(self) -> Json:
        message: Json = {"role": "assistant", "content": self.text or None, **self._asides()}
        if self.turn.calls:
            message["tool_calls"] = list(self._tool_calls())
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason()}
        return self._envelope("chat.completion") | {"choices": [choice], "usage": self._usage()}

    def events(self) -> Iterator[Event]:
        yield self._chunk({"role": "assistant", **self._asides()}), False
        for chunk in self.turn.chunks:
            yield self._chunk({"content": chunk}), True
        for index, call in enumerate(self._tool_calls()):
            arguments = call["function"]["arguments"]
            opening = call | {"index": index, "function": call["function"] | {"arguments": ""}}
            yield self._chunk({"tool_calls": [opening]}), False
            yield self._chunk({"tool_calls": [{"index": index, "function": {"arguments": arguments}}]}), False
        yield self._chunk({}, self._finish_reason()), False
        if (self.request.body.get("stream_options") or {}).get("include_usage"):
            yield self._chunk({}) | {"choices": [], "usage": self._usage()}, False

    def _envelope(self, kind: str) -> Json:
        return {
            "id": f"chatcmpl-{self.request.turn}",
            "object": kind,
            "created": 0,
            "model": self.request.model,
        }

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._envelope("chat.completion.chunk") | {"choices": [choice]}

    def _asides(self) -> Json:
        asides = {"reasoning_content": self.turn.reasoning, "refusal": self.turn.refusal}
        return {name: text for name, text in asides.items() if text}

    def _tool_calls(self) -> Iterator[Json]:
        for call_id, call, opaque in self.calls():
            function = {"name": call.name, "arguments": call.arguments}
            yield {"id": call_id, "type": "function", "function": function, **opaque}

    def _finish_reason(self) -> str:
        return "length" if self.turn.is_cut_off else "tool_calls" if self.turn.calls else "stop"

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.request.tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens": self.output_tokens,
            "total_tokens": self.request.tokens + self.output_tokens,
        }


class MessagesAnswer(Answer):
    def body(self) -> Json:
        return self._envelope() | self._ending() | {"content": [block for block, _ in self._blocks()]}

    def events(self) -> Iterator[Event]:
        opening: Json = self._envelope() | {"content": [], "stop_reason": None}
        opening["usage"] |= {"output_tokens": 1}
        yield {"type": "message_start", "message": opening}, False
        yield {"type": "ping"}, False
        for index, (block, deltas) in enumerate(self._blocks()):
            unwritten = {name: type(block[name])() for name in _STREAMED if name in block}
            yield {"type": "content_block_start", "index": index, "content_block": block | unwritten}, False
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}, "text" in delta
            yield {"type": "content_block_stop", "index": index}, False
        usage = {"output_tokens": self.output_tokens}
        yield {"type": "message_delta", "delta": self._ending(), "usage": usage}, False
        yield {"type": "message_stop"}, False

    def _envelope(self) -> Json:
        fresh = self.request.tokens - self.cached_tokens
        written = fresh if self.request.body.get("cache_control") else 0
        return {
            "id": f"msg_{self.request.turn}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
            "usage": {
                "input_tokens": fresh - written,
                "cache_creation_input_tokens": written,
                "cache_read_input_tokens": self.cached_tokens,
                "output_tokens": self.output_tokens,
            },
        }

    def _ending(self) -> Json:
        turn = self.turn
        if turn.refusal:
            details = {"type": "refusal", "explanation": turn.refusal}
            return {"stop_reason": "refusal", "stop_details": details}
        reasons = {"max_tokens": turn.is_cut_off, "tool_use": turn.calls, "pause_turn": turn.is_unfinished}
        return {"stop_reason": next((reason for reason, holds in reasons.items() if holds), "end_turn")}

    def _blocks(self) -> Iterator[tuple[Json, list[Json]]]:
        """Each block, with the deltas that make it up."""
        last = self.request.body["messages"][-1]
        if last["role"] == "assistant":  # The reply goes on with the search at which it paused.
            yield (
                {"type": "web_search_tool_result", "tool_use_id": last["content"][-1]["id"], "content": []},
                [],
            )
        if thought := self.turn.reasoning:
            signed = thinking_signature(self.request, self.request.body["messages"])
            yield (
                {"type": "thinking", "thinking": thought, "signature": signed},
                [
                    {"type": "thinking_delta", "thinking": thought},
                    {"type": "signature_delta", "signature": signed},
                ],
            )
        if self.text:
            deltas = [{"type": "text_delta", "text": chunk} for chunk in self.turn.chunks]
            yield {"type": "text", "text": self.text}, deltas
        for call_id, call, _ in self.calls():
            yield _use("tool_use", call_id, call)
        if self.turn.is_unfinished:
            search = Call("web_search", '{"query": "more"}')
            yield _use("server_tool_use", f"srvtoolu_{self.request.turn}", search)


def _use(kind: str, call_id: str, call: Call) -> tuple[Json, list[Json]]:
    arguments = json.loads(call.arguments) if is_json_object(call.arguments) else {}
    block = {"type": kind, "id": call_id, "name": call.name, "input": arguments}
    return block, [{"type": "input_json_delta", "partial_json": call.arguments}]
