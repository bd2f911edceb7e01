"""What the worker reads in a program's requests and in their replies, for each of the two APIs.

A reply is stored as the body that its server would send without streaming. The calls that people approve and
the stream that the program gets are both made from that body, so the two cannot differ.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from outlast.core.conversation import ProgramRequest, Reply, ToolCall, ToolResult
from outlast.harnesses.base import MCP_SERVER
from outlast.models import wire
from outlast.models.wire import Json

_OWN = f"mcp__{MCP_SERVER}"


class Api(ABC):
    path: str
    conversation_field: str
    server_fields: tuple[str, ...]
    """Fields with which a request makes the model's server act, or use what it keeps for the account."""

    def hosted(self, request: ProgramRequest, *, web_search: bool) -> str | None:
        """The first thing in the request that the model's server would run or fetch by itself."""
        fields = [name for name in self.server_fields if request.fields.get(name)]
        tools = [kind for kind in self._hosted_tools(request) if not (web_search and "web_search" in kind)]
        remote = ["fetching content"] if any(map(_is_remote, _parts(request.conversation))) else []
        return next(iter([*fields, *tools, *remote]), None)

    def stream(self, body: Json) -> str:
        return "".join(
            f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in self._events(body)
        )

    @abstractmethod
    def body(self, events: list[Json], reply: Reply) -> Json:
        """The reply that came as these events, or as this one whole body."""

    @abstractmethod
    def calls(self, body: Json) -> list[ToolCall]: ...

    @abstractmethod
    def edited(self, body: Json, edits: Mapping[str, Json]) -> Json:
        """The reply with other arguments for the calls that have these ids."""

    @abstractmethod
    def results(self, conversation: Iterable[Json]) -> Iterator[ToolResult]: ...

    @abstractmethod
    def with_notices(self, item: Json, notices: Mapping[str, str]) -> Json:
        """An item of the conversation, with a notice before each result whose call's id is in `notices`."""

    @abstractmethod
    def is_the_models(self, item: Json) -> bool: ...

    @abstractmethod
    def _hosted_tools(self, request: ProgramRequest) -> Iterator[str]: ...

    @abstractmethod
    def _events(self, body: Json) -> Iterator[Json]: ...


class Responses(Api):
    path = "/v1/responses"
    conversation_field = "input"
    server_fields = ("background", "conversation", "previous_response_id", "prompt")

    def body(self, events: list[Json], reply: Reply) -> Json:
        response = next((event["response"] for event in reversed(events) if "response" in event), events[-1])
        streamed = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
        # The other fields only repeat the request.
        kept = ("id", "object", "model", "status", "incomplete_details", "end_turn", "usage")
        output = max(streamed, response.get("output") or [], key=len)
        return {name: response[name] for name in kept if name in response} | {"output": output}

    def calls(self, body: Json) -> list[ToolCall]:
        return [self._call(item) for item in body["output"] if item.get("call_id")]

    def edited(self, body: Json, edits: Mapping[str, Json]) -> Json:
        def edit(item: Json) -> Json:
            if (arguments := edits.get(item.get("call_id", ""))) is None:
                return item
            return item | (
                {"arguments": json.dumps(arguments)} if item["type"] == "function_call" else arguments
            )

        return body | {"output": [*map(edit, body["output"])]}

    def results(self, conversation: Iterable[Json]) -> Iterator[ToolResult]:
        for item in conversation:
            if item.get("type", "").endswith("_output"):
                yield ToolResult(call_id=item.get("call_id", ""), text=_text(item.get("output", "")))

    def with_notices(self, item: Json, notices: Mapping[str, str]) -> Json:
        notice = item.get("type", "").endswith("_output") and notices.get(item.get("call_id", ""))
        return item | {"output": _after(notice, item.get("output", ""), "input_text")} if notice else item

    def is_the_models(self, item: Json) -> bool:
        return item.get("role") == "assistant" or item.get("type", "").endswith("_call")

    def _call(self, item: Json) -> ToolCall:
        namespace, name = item.get("namespace"), item.get("name") or item["type"].removesuffix("_call")
        arguments = item.get("arguments") or "{}"
        if item["type"] != "function_call":
            inputs = {field: item[field] for field in ("input", "action", "arguments") if field in item}
            arguments = json.dumps(inputs, ensure_ascii=False)
        full_name = name if namespace in (None, "functions") else f"{namespace}__{name}"
        return _call(item["call_id"], full_name, arguments)

    def _hosted_tools(self, request: ProgramRequest) -> Iterator[str]:
        tools = [tool for each in (request.fields, *request.conversation) for tool in each.get("tools") or ()]
        for tool in tools:
            tools += tool.get("tools") or ()
            is_local_search = (tool["type"], tool.get("execution")) == ("tool_search", "client")
            if tool["type"] not in ("function", "custom", "namespace") and not is_local_search:
                yield str(tool["type"])

    def _events(self, body: Json) -> Iterator[Json]:
        yield {"type": "response.created", "response": body | {"status": "in_progress", "output": []}}
        for index, item in enumerate(body["output"]):
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        yield {"type": f"response.{body.get('status', 'completed')}", "response": body}


class Messages(Api):
    path = "/v1/messages"
    conversation_field = "messages"
    server_fields = ("container", "mcp_servers")

    def body(self, events: list[Json], reply: Reply) -> Json:
        body = dict(next((event["message"] for event in events if "message" in event), events[-1]))
        for event in (event for event in events if event.get("type") == "message_delta"):
            counts = {name: count for name, count in (event.get("usage") or {}).items() if count is not None}
            body |= event["delta"] | {"usage": body.get("usage", {}) | counts}
        # The reply's own blocks have their keys sorted, and the model should find its calls as it wrote them.
        written = {call.id: json.loads(wire.sendable(call)["arguments"]) for call in reply.calls}
        return self.edited(body | {"content": list(reply.items)}, written)

    def calls(self, body: Json) -> list[ToolCall]:
        uses = (block for block in body["content"] if block["type"] == "tool_use")
        return [_call(use["id"], use["name"], json.dumps(use["input"], ensure_ascii=False)) for use in uses]

    def edited(self, body: Json, edits: Mapping[str, Json]) -> Json:
        blocks = [b | {"input": edits[b["id"]]} if b.get("id") in edits else b for b in body["content"]]
        return body | {"content": blocks}

    def results(self, conversation: Iterable[Json]) -> Iterator[ToolResult]:
        for part in _parts(conversation):
            if part.get("type") == "tool_result":
                text, is_error = _text(part.get("content", "")), bool(part.get("is_error"))
                yield ToolResult(call_id=part["tool_use_id"], text=text, is_error=is_error)

    def with_notices(self, item: Json, notices: Mapping[str, str]) -> Json:
        if notice := notices.get(item.get("tool_use_id", "")):
            return item | {"content": _after(notice, item.get("content", ""), "text")}
        if isinstance(blocks := item.get("content"), list) and item.get("role") == "user":
            return item | {"content": [self.with_notices(block, notices) for block in blocks]}
        return item

    def is_the_models(self, item: Json) -> bool:
        return item.get("role") == "assistant"

    def _hosted_tools(self, request: ProgramRequest) -> Iterator[str]:
        yield from (
            kind
            for tool in request.fields.get("tools", ())
            if (kind := tool.get("type") or "custom") != "custom"
        )
        # A system message may add tools too. The type of each hosted one ends in a date.
        added = [item for item in request.conversation if item.get("role") == "system"]
        yield from re.findall(r'"type": "(\w+_\d{8})"', json.dumps(added))

    def _events(self, body: Json) -> Iterator[Json]:
        ending = {name: value for name, value in body.items() if name.startswith("stop_")}
        yield {"type": "message_start", "message": body | dict.fromkeys(ending) | {"content": []}}
        for index, block in enumerate(body["content"]):
            streamed = [name for name in ("text", "thinking", "signature", "input") if name in block]
            start = block | {name: type(block[name])() for name in streamed}
            yield {"type": "content_block_start", "index": index, "content_block": start}
            for name in streamed:
                delta = {"type": f"{name}_delta", name: block[name]}
                if name == "input":
                    delta = {"type": "input_json_delta", "partial_json": json.dumps(block[name])}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": body.get("usage", {})}
        yield {"type": "message_stop"}


APIS: dict[str, Api] = {"responses": Responses(), "messages": Messages()}


def comparable(value: Any) -> Any:
    """A part of a request without its cache marks, which move on with each request."""
    if isinstance(value, list):
        return [*map(comparable, value)]
    if not isinstance(value, dict):
        return value
    if "role" in value and isinstance(text := value.get("content"), str):  # Only a block can carry a mark.
        value = value | {"content": [{"type": "text", "text": text}]}
    return {name: comparable(each) for name, each in value.items() if name != "cache_control"}


def _call(call_id: str, name: str, arguments: str) -> ToolCall:
    own_name = name.removeprefix(f"{_OWN}__")
    call = ToolCall(id=call_id, name=own_name, arguments=arguments, built_in=own_name == name or None)
    return call.model_copy(update={"name": wire.sendable(call)["name"]})


def _parts(items: Iterable[Json]) -> Iterator[Json]:
    """The items, the parts of their content, and the parts of those."""
    for item in items:
        yield item
        for inner in (item.get("content"), item.get("output"), item.get("source")):
            if isinstance(inner, list | dict):
                yield from _parts(inner if isinstance(inner, list) else [inner])


def _is_remote(part: Json) -> bool:
    is_linked_image = not str(part.get("image_url") or "data:").startswith("data:")
    return (
        is_linked_image
        or part.get("type") in ("url", "item_reference")
        or bool(part.get("file_url") or part.get("file_id"))
    )


def _after(notice: str, content: str | list[Json], text_type: str) -> str | list[Json]:
    if notice in _text(content):  # The result of one of the agent's own tools has its notices already.
        return content
    return (
        f"{notice}\n{content}"
        if isinstance(content, str)
        else [{"type": text_type, "text": notice}, *content]
    )


def _text(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", f"[{part.get('type')}]") for part in content)
