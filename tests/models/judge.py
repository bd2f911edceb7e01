"""What a recorded response means. It imports nothing of Outlast's, so that it cannot share a mistake."""

import json
import re
from dataclasses import dataclass, field


@dataclass
class Verdict:
    text: str = ""
    calls: list = field(default_factory=list)
    """Each an id, a name and the parsed arguments."""
    usage: tuple | None = None
    """Input, cached and output tokens."""
    error: str | None = None
    cause: str = ""


def judge(record):
    if record["status"] != 200:
        return failed(json.loads(record["body"])["error"], record["status"])
    events = [json.loads(data) for data in re.findall(r"^data: ?(\{.*)$", record["body"], re.MULTILINE)]
    for event in events:
        if error := event.get("error"):
            return failed(error, error.get("status_code") or error["code"])
    return {"chat": chat, "responses": responses, "messages": messages}[record["api"]](events)


def failed(error, status):
    cause = error.get("metadata", {}).get("raw") or error["message"]
    if error.get("code") == "tool_use_failed":
        return Verdict(error="back to the model", cause=cause)
    return Verdict(
        error={400: "request_refused", 404: "request_refused", 429: "rate_limited"}[status], cause=cause
    )


def chat(events):
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls") or []]
    calls = []
    for opening in (piece for piece in pieces if piece.get("id")):
        own = [
            piece["function"].get("arguments", "") for piece in pieces if piece["index"] == opening["index"]
        ]
        calls.append((opening["id"], opening["function"]["name"], json.loads("".join(own))))
    usages = [
        usage for event in events if (usage := event.get("usage") or event.get("x_groq", {}).get("usage"))
    ]
    usage = None
    if usages:
        cached = (usages[-1].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        usage = (usages[-1]["prompt_tokens"], cached, usages[-1]["completion_tokens"])
    return Verdict("".join(delta.get("content") or "" for delta in deltas), calls, usage)


def responses(events):
    """From the deltas and the single items, where Outlast prefers the closing event's list."""
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    calls = [
        (item["call_id"], item["name"], json.loads(item["arguments"]))
        for item in items
        if item["type"] == "function_call"
    ]
    text = "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
    usage = events[-1]["response"]["usage"]
    counts = (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"])
    return Verdict(text, calls, counts)


def messages(events):
    text, calls, is_parted = "", [], False
    for opening in (event for event in events if event["type"] == "content_block_start"):
        block = opening["content_block"]
        deltas = [e["delta"] for e in events if "delta" in e and e.get("index") == opening["index"]]
        if block["type"] == "text":
            text += "\n\n" * is_parted + "".join(delta.get("text", "") for delta in deltas)
        elif block["type"] == "tool_use":
            arguments = "".join(delta["partial_json"] for delta in deltas)
            calls.append((block["id"], block["name"], json.loads(arguments)))
        is_parted = bool(text) and block["type"] != "text"
    (last,) = (event["usage"] for event in events if event["type"] == "message_delta")
    sent = cached = written = 0
    for usage in last.get("iterations", [last]):
        cached += usage["cache_read_input_tokens"]
        sent += usage["input_tokens"] + usage["cache_creation_input_tokens"]
        written += usage["output_tokens"]
    return Verdict(text, calls, (sent + cached, cached, written))
