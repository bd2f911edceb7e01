"""Anthropic's Messages API."""

import json
from collections import defaultdict
from itertools import groupby

from outlast.core.conversation import Image, Message, Reply, ToolCall, ToolResult
from outlast.core.media import PDF, Media
from outlast.models import images, wire
from outlast.models.base import Tokens
from outlast.models.outgoing import Outgoing
from outlast.models.servers import Quirk
from outlast.models.wire import ClaimId, Json, ServerError

PATH = "/v1/messages"
MAX_TOKENS = 32_000
"""The API demands a limit. Every current Claude can write this much."""
_FEWER_TOKENS = 4096
_THINKING = ("thinking", "redacted_thinking")
_WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
"""Every Claude model accepts this version. Later versions also run code on the server."""
_AFTER_THE_RESULT = "[The tool's result ends here. What follows is the user's next message.]"
_IMAGE_TOO_LARGE = "The image here is too large to send, and could not be made smaller, so you cannot see it."
_BLOCK_SIZE = 4
"""What a block adds to the output, in characters, beside its deltas."""


def optional_fields(outgoing: Outgoing) -> Json:
    # At the top level, `cache_control` applies to the last block, so earlier messages need not change.
    return {"cache_control": {"type": "ephemeral"}}


def fields(outgoing: Outgoing) -> Json:
    request, options = outgoing.request, outgoing.options
    tools: list[Json] = [
        {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
        for tool in request.tools
    ]
    if request.web_search:
        tools.append(_WEB_SEARCH)
    messages = []
    for is_reply, run in groupby(outgoing.messages, lambda message: message.role == "assistant"):
        blocks = [block for message in run for block in _blocks(message, outgoing.prefix)]
        messages.append({"role": "assistant" if is_reply else "user", "content": blocks})
    _keep_searches_whole(messages, can_search=request.web_search)
    # Thinking counts towards the limit, which must exceed its budget.
    thinking = (options.get("thinking") or {}).get("budget_tokens") or 0
    usual = _FEWER_TOKENS if Quirk.SHORT_REPLIES in outgoing.quirks else MAX_TOKENS
    return {
        "max_tokens": options.get("max_tokens") or max(usual, thinking + _FEWER_TOKENS),
        "system": request.instructions or None,
        "tools": tools or None,
        "messages": messages,
    }


def _keep_searches_whole(messages: list[Json], *, can_search: bool) -> None:
    """Make each web search in the messages valid for the server, or remove it.

    Claude may search and call a tool in one reply. The search's result then starts the next reply. The server
    allows only tool results between the search and its result, and refuses either one without the other.
    """
    contents: list[list[Json]] = [*(message["content"] for message in messages), [], []]
    begun: set[str] = set()
    for index, message in enumerate(messages):
        blocks = message["content"]
        if message["role"] == "user" or not (begun or any(map(_search_id, blocks))):
            continue
        begun |= {block["id"] for block in blocks if _runs_on_server(block)}
        ended = {block["tool_use_id"] for block in blocks if "tool_use_id" in block}
        # `halves` has the results whose search is missing, which a compaction may have removed.
        halves, begun = ended - begun, begun - ended
        between, after = contents[index + 1 : index + 3]
        is_interrupted = between and between[0]["type"] != "tool_result"
        never_ran = after and begun.isdisjoint(map(_search_id, after))
        if is_interrupted or never_ran or (between and not after and not can_search):
            halves, begun = halves | begun, set()
        elif begun and between:
            messages[index + 1]["content"] = _as_results_only(between)
        kept = [block for block in blocks if _search_id(block) not in halves]
        message["content"] = kept or _text_block(wire.EMPTY_REPLY)


def _search_id(block: Json) -> str | None:
    """The id that a search and its result share. `block` must be from a reply."""
    return block.get("id" if _runs_on_server(block) else "tool_use_id")


def _runs_on_server(block: Json) -> bool:
    """Whether the block calls a tool that the server runs, such as a search or an MCP tool."""
    return bool(block["type"].endswith("_tool_use"))


def _as_results_only(blocks: list[Json]) -> list[Json]:
    *results, last = (block for block in blocks if block["type"] == "tool_result")
    if others := [block for block in blocks if block["type"] != "tool_result"]:
        last = {**last, "content": [*last["content"], *_text_block(_AFTER_THE_RESULT), *others]}
    return [*results, last]


def _blocks(message: Message, prefix: str) -> list[Json]:
    if message.role == "tool":
        return [_tool_result(message)]
    if message.role == "user":
        return [*map(_media_block, message.media), *_text_block(message.text)] or _text_block("(no text)")
    if not message.items:
        blocks = [*_text_block(message.text), *map(_tool_use, message.calls)]
    elif message.prefix == prefix:
        blocks = list(message.items)
    else:
        blocks = [block for block in message.items if block["type"] not in _THINKING]
    return blocks or _text_block(wire.EMPTY_REPLY)


def _text_block(text: str) -> list[Json]:
    """A list with one text block. It is empty for blank text, which the API refuses."""
    return [{"text": text, "type": "text"}] if text.strip() else []


def _tool_use(call: ToolCall) -> Json:
    function = wire.sendable(call)
    arguments = wire.storable(json.loads(function["arguments"]))
    return {"id": call.id, "input": arguments, "name": function["name"], "type": "tool_use"}


def _tool_result(result: ToolResult) -> Json:
    content = [*_text_block(result.full_text), *map(_media_block, result.images)]
    return {
        "type": "tool_result",
        "tool_use_id": result.call_id,
        "is_error": result.is_error,
        "content": content or _text_block("(no output)"),
    }


def _media_block(file: Image | Media) -> Json:
    if isinstance(file, Media) and file.media_type == PDF:
        return {"type": "document", "title": file.name, "source": _source(file)}
    if image := images.fitted(file):
        return {"type": "image", "source": _source(image)}
    return _text_block(f"[{_IMAGE_TOO_LARGE}]")[0]


def _source(file: Image | Media) -> Json:
    return {"type": "base64", "media_type": file.media_type, "data": file.base64}


class Reader(wire.Reader):
    def __init__(self) -> None:
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[int, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        """The deltas of each field of each block."""
        self._usage: Json = {}
        self._first_input = 0
        self._stop_reason: str | None = None
        self._last_text: int | None = None

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "message_start":
                self._first_input = self._count(event["message"].get("usage")).input
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
                self.written += _BLOCK_SIZE
            case "content_block_delta":
                return self._add_delta(event["index"], event["delta"])
            case "message_delta":
                self._count(event.get("usage"))
                self._stop(event["delta"])
            case "message_stop":
                self.finished = True
            case kind if kind == "error" or event.get("error"):
                raise ServerError(event)
        return ""

    def feed_whole(self, body: Json) -> None:
        self._blocks = dict(enumerate(body["content"]))
        self._first_input = self._count(body.get("usage")).input
        self._stop(body)
        self.finished = True

    def _add_delta(self, index: int, delta: Json) -> str:
        if delta.pop("type") == "citations_delta":
            block = self._blocks[index]
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        for name, piece in delta.items():
            if isinstance(piece, str):
                self._pieces[index][name].append(piece)
                self.written += len(piece)
        if not (text := delta.get("text")):
            return ""
        last, self._last_text = self._last_text, index
        return str(text) if last in (None, index, index - 1) else f"{wire.BETWEEN_TEXTS}{text}"

    def _count(self, usage: Json | None) -> Tokens:
        """Update the token counts, where each new value replaces the old one.

        If the server took several steps, only `iterations` has the counts of them all.
        """
        self._usage |= {name: value for name, value in (usage or {}).items() if value is not None}
        steps = self._usage.get("iterations") or [self._usage]

        def total(name: str) -> int:
            return sum(step.get(name) or 0 for step in steps)

        read, written = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
        self.tokens = Tokens(
            input=total("input_tokens") + read + written,
            cached=read,
            cache_write=written,
            cache_write_1h=(self._usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0,
            output=total("output_tokens"),
            searches=(self._usage.get("server_tool_use") or {}).get("web_search_requests") or 0,
            speed=self._usage.get("speed"),
        )
        return self.tokens

    def _stop(self, delta: Json) -> None:
        self._stop_reason = delta.get("stop_reason") or self._stop_reason
        if self._stop_reason == "refusal":
            why = (delta.get("stop_details") or {}).get("explanation")
            raise ServerError({"code": "refusal", "message": why or "It gave no reason."})
        if self._stop_reason == "schema_enforcement_failed":
            raise ServerError({"code": "tool_use_failed", "message": "The output did not fit its schema."})
        self.finished |= self._stop_reason is not None

    def reply(self, claim_id: ClaimId) -> Reply:
        cut_off = self._stop_reason in ("max_tokens", "model_context_window_exceeded")
        blocks, calls = [], []
        for index, start in self._blocks.items():
            added = {name: (start.get(name) or "") + "".join(p) for name, p in self._pieces[index].items()}
            block = wire.storable(start | added)
            arguments = block.pop("partial_json", None)
            if block["type"] == "tool_use":
                function = {"name": block["name"], "arguments": arguments or block.get("input")}
                calls.append(wire.read_call(claim_id(block.get("id")), function, cut_off=cut_off))
                block |= _tool_use(calls[-1])
            elif arguments and wire.is_json_object(arguments):
                block["input"] = json.loads(arguments)
            blocks.append(block)

        # A citation splits a sentence into blocks, so text blocks that follow each other are joined.
        runs = (run for is_text, run in groupby(blocks, lambda block: block["type"] == "text") if is_text)
        texts = ["".join(block["text"] for block in run) for run in runs]
        items = tuple(wire.storable([block for block in blocks if _can_go_back(block)]))
        if any(block["type"] == "server_tool_use" for block in blocks):
            # The server read the conversation once for each search, and counted every pass as input.
            self.context_tokens = self._first_input + len(wire.encode({"": items})) // wire.BYTES_PER_TOKEN
        return Reply(
            text=wire.BETWEEN_TEXTS.join(filter(None, texts)),
            calls=tuple(calls),
            cut_off=cut_off,
            unfinished="paused" if self._stop_reason == "pause_turn" and not calls else None,
            items=items,
        )


def _can_go_back(block: Json) -> bool:
    """The API refuses blank text, and thinking that was cut off before its signature."""
    match block["type"]:
        case "text":
            return bool(block["text"].strip())
        case "thinking":
            return bool(block.get("signature"))
    return True
