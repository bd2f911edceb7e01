"""Reading a request of each API, as strictly as real servers read it."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from outlast.models import summary
from outlast.models.wire import Json, is_json_object
from outlast.testing import harnesses
from outlast.testing.requests import ModelRequest, signature, thinking_signature

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_OPENAI_FIELDS = {"prompt_cache_key", "stream_options", "include", "store", "max_output_tokens", "reasoning"}


class BadRequest(Exception):
    """Answered with status 400."""


class Parser(ABC):
    """Fills in a request from its body, or raises `BadRequest`."""

    def __init__(self, request: ModelRequest, *, refuse_reasoning: bool) -> None:
        self._request = request
        self._refuse_reasoning = refuse_reasoning
        self._unanswered: set[str] = set()
        self._call_ids: set[str] = set()
        self._is_after_summary = False

    def parse(self) -> None:
        request = self._request
        try:
            self._read(request.body)
        except (LookupError, TypeError, AttributeError) as error:
            raise BadRequest(f"The request is malformed: {error!r}") from None
        self._expect_all_answered()
        if len(request.body.get("prompt_cache_key") or "") > 64:
            raise BadRequest("The cache key is longer than 64 characters.")

    @abstractmethod
    def _read(self, body: Json) -> None: ...

    def _read_tool(self, name: str, schema: Json | None) -> None:
        if name in self._request.tools or not _NAME.fullmatch(name):
            raise BadRequest(f"Tool names must be unique and match {_NAME.pattern}: {name}")
        if schema and (schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf"}):
            raise BadRequest(
                f"The schema of '{name}' must be an object, with no anyOf, oneOf or allOf on top."
            )
        if self._request.api != "messages" and _has_array_without_items(schema):
            raise BadRequest(f"Invalid schema for function '{name}': array schema missing items.")
        self._request.tools.append(name)

    def _begin_reply(self) -> None:
        self._expect_all_answered()
        self._request.turn += 1

    def _read_call(self, call_id: str, function: Json, whole: Json | None, *, longest_id: int) -> None:
        if not 0 < len(call_id) <= longest_id or call_id in self._call_ids:
            raise BadRequest(f"The call id '{call_id}' is empty, repeated or over {longest_id} characters.")
        if not _NAME.fullmatch(function["name"]) or not is_json_object(function["arguments"]):
            raise BadRequest(f"The call '{call_id}' has an invalid name, or arguments that are not JSON.")
        is_signed = f"_s{self._request.seal}" in call_id
        if is_signed and whole and whole.get("extra_content") != {"signature": signature(call_id)}:
            raise BadRequest(f"The call '{call_id}' lacks its signature.")
        # A harness may keep its last replies after a summary that has counted them already.
        if self._is_after_summary and (scripted := re.match(r"call_(\d+)_\d+", call_id)):
            self._request.turn = int(scripted[1]) + 1
        self._call_ids.add(call_id)
        self._unanswered.add(call_id)

    def _read_result(self, call_id: str, content: Any) -> None:
        if call_id not in self._unanswered:
            raise BadRequest(f"No tool call found for the output with call id '{call_id}'.")
        self._unanswered.remove(call_id)
        self._request.last_text = self._text(content)
        self._request.results.append(self._request.last_text)

    def _read_input(self, role: str, content: Any) -> None:
        self._expect_all_answered()
        request, text = self._request, self._text(content)
        if role == "user":
            request.user_texts.append(text)
            request.last_text = text
            request.turn = harnesses.turn_after(text, request.turn) + summary.split_heading(text)[0]
            self._is_after_summary |= bool(harnesses.SUMMARY.search(text))
        else:
            request.instructions = "\n".join(filter(None, [request.instructions, text]))

    def _text(self, content: Any) -> str:
        if isinstance(content, str):
            return content
        for part in content:
            if url := self._data_url(part):
                is_pdf = url.startswith("data:application/pdf;")
                (self._request.documents if is_pdf else self._request.images).append(url)
        return "\n".join(part["text"] for part in content if "text" in part)

    @abstractmethod
    def _data_url(self, part: Json) -> str | None:
        """The image or PDF in a part of a message."""

    def _expect_all_answered(self) -> None:
        if self._unanswered:
            raise BadRequest(f"No tool output found for function call {min(self._unanswered)}.")

    def _expect_reasoning_allowed(self) -> None:
        if self._refuse_reasoning:
            raise BadRequest("This model does not support reasoning items.")


class ResponsesParser(Parser):
    def _read(self, body: Json) -> None:
        self._read_tools(body.get("tools", ()))
        self._request.instructions = body.get("instructions") or ""
        items = body["input"]
        self._read_items([{"role": "user", "content": items}] if isinstance(items, str) else items)

    def _read_tools(self, tools: list[Json], namespace: str = "functions") -> None:
        for tool in tools:
            name = tool.get("name") or tool["type"]
            if tool["type"] == "namespace":
                self._read_tools(tool["tools"], name)
                continue
            if namespace != "functions":
                name = f"{namespace}__{name}"
                self._request.namespaces[name] = namespace, tool["name"]
            self._read_tool(name, tool.get("parameters"))
            if tool["type"] == "custom":
                self._request.custom_tools.append(name)

    def _data_url(self, part: Json) -> str | None:
        return part.get("image_url") or part.get("file_data")

    def _read_items(self, items: list[Json]) -> None:
        previous, reasoned = "input", False
        for item in items:
            kind = item.get("type", "message")
            if kind == "additional_tools":
                self._read_tools(item["tools"])
                continue
            if kind.endswith("_call_output") or (kind == "message" and item["role"] != "assistant"):
                if previous == "reasoning":
                    break
                if kind == "message":
                    self._read_input(item["role"], item["content"])
                else:
                    self._read_result(item["call_id"], item["output"])
                previous, reasoned = "input", False
                continue
            if previous == "input" or (previous == "message" and not kind.endswith("_call")):
                self._begin_reply()
            previous, reasoned = kind, reasoned or kind == "reasoning"
            self._check_item(kind, item, reasoned=reasoned)
        if previous == "reasoning":
            raise BadRequest("A reasoning item was provided without its required following item.")

    def _check_item(self, kind: str, item: Json, *, reasoned: bool) -> None:
        item_id = item.get("id") or ""
        if kind == "reasoning":
            self._expect_reasoning_allowed()
            if not item_id or item.get("encrypted_content") != signature(item_id):
                raise BadRequest(f"The encrypted content of item '{item_id}' could not be verified.")
        elif kind == "function_call":
            self._read_call(item["call_id"], item, item, longest_id=64)
        elif kind == "custom_tool_call":
            self._read_call(item["call_id"], {"name": item["name"], "arguments": "{}"}, None, longest_id=64)
        elif kind != "message":
            raise BadRequest(f"Unknown item type '{kind}'.")
        if item_id and self._request.seal not in item_id:
            raise BadRequest(f"Item with id '{item_id}' not found. Items are not persisted.")
        if item_id.endswith("_reasoned") and not reasoned:
            raise BadRequest(f"Item '{item_id}' was provided without its required reasoning item.")


class ChatParser(Parser):
    def _read(self, body: Json) -> None:
        for tool in body.get("tools", ()):
            function = tool.get("function") or {"name": "web_search"}
            self._read_tool(function["name"], function.get("parameters"))
        self._read_messages(body["messages"])

    def _data_url(self, part: Json) -> str | None:
        url: str | None = part.get("image_url", {}).get("url") or part.get("file", {}).get("file_data")
        return url

    def _read_messages(self, messages: list[Json]) -> None:
        for message in messages:
            if message["role"] == "tool":
                images = len(self._request.images)
                self._read_result(message["tool_call_id"], message["content"])
                if len(self._request.images) > images:
                    raise BadRequest("Images are only allowed in user messages.")
            elif message["role"] == "assistant":
                self._read_assistant(message)
            else:
                self._read_input(message["role"], message["content"])

    def _read_assistant(self, message: Json) -> None:
        self._begin_reply()
        if not (message.get("content") or message.get("tool_calls")):
            raise BadRequest("An assistant message must have content or tool_calls.")
        if message.get("reasoning_content"):
            self._expect_reasoning_allowed()
        for call in message.get("tool_calls") or ():
            self._read_call(call["id"], call["function"], call, longest_id=40)
            if f"_r{self._request.seal}" in call["id"] and not message.get("reasoning_content"):
                raise BadRequest(f"The message with call '{call['id']}' lacks its reasoning_content.")


class MessagesParser(Parser):
    def _read(self, body: Json) -> None:
        if foreign := body.keys() & _OPENAI_FIELDS:
            raise BadRequest(f"{min(foreign)}: Extra inputs are not permitted")
        if not isinstance(body.get("max_tokens"), int):
            raise BadRequest("max_tokens: Field required")
        for tool in body.get("tools", ()):
            self._read_tool(tool["name"], None if "type" in tool else tool["input_schema"])
        self._request.instructions = self._text(body.get("system", ""))
        messages = body["messages"]
        for index, message in enumerate(messages):
            content = message["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            if not blocks or any(block["type"] == "text" and not block["text"].strip() for block in blocks):
                raise BadRequest(f"messages.{index}: text content blocks must contain non-whitespace text")
            if message["role"] == "system" and index:
                self._read_input("system", blocks)
            elif message["role"] == "assistant":
                self._read_assistant(blocks, messages[:index])
                self._request.turn -= blocks[0].get("text") == harnesses.FILLER
            elif message["role"] == "user":
                self._read_user(blocks)
            else:
                raise BadRequest(f"messages.{index}: Unexpected role '{message['role']}'.")
        if messages[-1]["role"] == "assistant" and blocks[-1]["type"] != "server_tool_use":
            raise BadRequest("This model does not support prefill. End the conversation with a user message.")

    def _read_user(self, blocks: list[Json]) -> None:
        for block in blocks:
            if block["type"] == "tool_result":
                self._read_result(block["tool_use_id"], block.get("content", ""))
            elif block["type"] == "text":
                self._read_input("user", block["text"])
            else:
                self._text([block])
        self._expect_all_answered()

    def _read_assistant(self, blocks: list[Json], earlier: list[Json]) -> None:
        self._begin_reply()
        start = 0
        for index, block in enumerate(blocks):
            if block["type"] == "thinking":
                self._expect_reasoning_allowed()
                begun = [{"role": "assistant", "content": blocks[:start]}] if start else []
                if block["signature"] != thinking_signature(self._request, earlier + begun):
                    raise BadRequest(f"messages.{len(earlier)}: Invalid `signature` in `thinking` block")
            elif block["type"] == "tool_use":
                if not re.fullmatch(r"[A-Za-z0-9_-]+", block["id"]):
                    raise BadRequest("tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'")
                function = {"name": block["name"], "arguments": json.dumps(block["input"])}
                self._read_call(block["id"], function, None, longest_id=64)
            elif block["type"] == "server_tool_use" and index + 1 < len(blocks):
                start = index + 1  # The reply paused here, and the next one went on in the same message.
                self._begin_reply()

    def _data_url(self, part: Json) -> str | None:
        if not (source := part.get("source")):
            return None
        if (part["type"] == "image") != (source["media_type"] in _IMAGE_TYPES):
            raise BadRequest(f"A block of type {part['type']} cannot hold {source['media_type']}.")
        return f"data:{source['media_type']};base64,{source['data']}"


def _has_array_without_items(schema: Any) -> bool:
    if isinstance(schema, dict):
        if schema.get("type") == "array" and not isinstance(schema.get("items"), dict):
            return True
        schema = list(schema.values())
    return isinstance(schema, list) and any(map(_has_array_without_items, schema))
