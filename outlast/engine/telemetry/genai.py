"""Attributes, as OpenTelemetry's conventions for generative AI name them."""

import json
import os
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any
from urllib.parse import urlsplit

from outlast.core.contracts import Usage
from outlast.core.conversation import Message, Reply
from outlast.models.base import CompletionRequest
from outlast.models.endpoint import Endpoint

Attributes = dict[str, str | int | float | Sequence[str]]
Show = Callable[[str], str]
"""Masks the secrets in a text and shortens it, so that it may leave the worker."""


def wants_content() -> bool:
    value = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return value.lower() in ("true", "span_only", "span_and_event")


def of_endpoint(endpoint: Endpoint) -> Attributes:
    address = urlsplit(endpoint.address)
    return {
        "gen_ai.provider.name": endpoint.server.name,
        "gen_ai.request.model": endpoint.model,
        "server.address": address.hostname or "",
        "server.port": address.port or (443 if address.scheme == "https" else 80),
    }


def of_usage(usage: Usage) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        **({} if usage.cost is None else {"outlast.cost": usage.cost}),
    }


def finish_reason(reply: Reply) -> str:
    return "length" if reply.cut_off else "tool_call" if reply.calls else "stop"


def of_content(request: CompletionRequest, reply: Reply, show: Show) -> Attributes:
    """The content of a request and its reply.

    Only new input is included, or spans would grow without bound.
    """
    new = [*takewhile(lambda message: message.role != "assistant", reversed(request.messages))][::-1]
    content = {
        "gen_ai.system_instructions": [{"type": "text", "content": show(request.instructions)}],
        "gen_ai.input.messages": [_message(message, show) for message in new],
        "gen_ai.output.messages": [_message(reply, show) | {"finish_reason": finish_reason(reply)}],
    }
    return {name: json.dumps(value, ensure_ascii=False) for name, value in content.items()}


def _message(message: Message, show: Show) -> dict[str, Any]:
    if message.role == "tool":
        parts = [{"type": "tool_call_response", "id": message.call_id, "response": show(message.full_text)}]
    else:
        parts = [{"type": "text", "content": show(message.text)}] if message.text else []
    for call in message.calls if message.role == "assistant" else ():
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": show(call.arguments)}
        )
    return {"role": message.role, "parts": parts}
