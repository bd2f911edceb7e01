"""What differs between model servers, as data.

A server that is listed here gets its workarounds from the first request. Any other server, or a listed one
behind a gateway, gets the same workarounds once it has refused a request in the words given here.
"""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from outlast.models.config import Api


class Quirk(StrEnum):
    """A way in which a server departs from its API. The values are stored with tasks."""

    CHAT_ONLY = "chat_only"
    """The server has no Responses API."""
    PLAIN_REPLIES = "plain_replies"
    """The server does not take its own reasoning or item ids back."""
    NO_SYSTEM_ROLE = "no_system_role"
    ALTERNATING_ROLES = "alternating_roles"
    """A user message may only follow an assistant message."""
    SHORT_CALL_IDS = "short_call_ids"
    """A call id is nine letters or digits."""
    SIGNED_CALLS = "signed_calls"
    """Each call needs a thought signature, also one that another model made."""
    REASONED_CALLS = "reasoned_calls"
    """Each reply needs `reasoning_content`, also one that another model wrote."""
    TOOLS_WITHOUT_REASONING = "tools_without_reasoning"
    SHORT_REPLIES = "short_replies"
    """Our default `max_tokens` is more than the model can write."""


QUIRK_SYMPTOMS = {
    Quirk.NO_SYSTEM_ROLE: r"not support '?system|system (role|message)s? .{0,10}not supported"
    r"|developer instruction is not enabled",
    Quirk.ALTERNATING_ROLES: r"unexpected role 'user' after|roles must alternate",
    Quirk.SHORT_CALL_IDS: r"call ids? .{0,120}length (of )?9",
    Quirk.SIGNED_CALLS: r"missing a .?thought_signature",
    Quirk.REASONED_CALLS: r"missing .?reasoning_content|reasoning_content.{0,40}(is missing|must be passed)",
    Quirk.TOOLS_WITHOUT_REASONING: r"tools with reasoning_effort|reasoning_effort.{0,10}to .?none",
    Quirk.SHORT_REPLIES: r"max_tokens: \d+ > \d+",
}

STREAM_ONLY_FIELDS = frozenset({"annotations", "channel", "executed_tools", "index", "token_id"})
"""Chat servers send these in a delta, and never need them back. Every other field of a reply goes back."""


@dataclass(frozen=True)
class Server:
    name: str
    """The value of OpenTelemetry's `gen_ai.provider.name`."""
    host: str
    """A regular expression for the server's host name."""
    api: Api
    """The API to use unless the model names another."""
    key_variable: str | None = None
    quirks: tuple[Quirk, ...] = ()
    refused_fields: tuple[str, ...] = ()
    extra_fields: dict[str, Any] = field(default_factory=dict)
    chat_search: dict[str, Any] | None = None
    """What turns on hosted search on Chat Completions: request fields, or `tools` to add."""


_SEARCH_OPTIONS: dict[str, Any] = {"web_search_options": {}}

# OPENAI_API_KEY is not listed: it goes only to the default server, which `base_url` never is.
OPENAI = Server("openai", r"(.+\.)?api\.openai\.com", "responses", chat_search=_SEARCH_OPTIONS)
ANTHROPIC = Server("anthropic", r"api\.anthropic\.com", "messages", "ANTHROPIC_API_KEY")
OTHER = Server("openai_compatible", r".*", "responses", chat_search=_SEARCH_OPTIONS)
"""Any server that its address does not identify, such as vLLM, Ollama, llama.cpp or a gateway."""

SERVERS = (
    OPENAI,
    ANTHROPIC,
    Server(
        "azure.ai.openai",
        r".+\.(openai|cognitiveservices|services\.ai)\.azure\.com",
        "responses",
        "AZURE_OPENAI_API_KEY",
    ),
    Server(
        "openrouter",
        r"(.+\.)?openrouter\.ai",
        "chat",
        "OPENROUTER_API_KEY",
        extra_fields={"cache_control": {"type": "ephemeral"}},
        chat_search={"tools": [{"type": "openrouter:web_search"}]},
    ),
    Server(
        "gcp.gemini",
        r"generativelanguage\.googleapis\.com",
        "chat",
        "GEMINI_API_KEY",
        quirks=(Quirk.SIGNED_CALLS,),
        refused_fields=("prompt_cache_key",),
    ),
    Server(
        "groq",
        r"api\.groq\.com",
        "chat",
        "GROQ_API_KEY",
        refused_fields=("prompt_cache_key", "include"),
        chat_search={"tools": [{"type": "browser_search"}]},
    ),
    Server(
        "cerebras", r"api\.cerebras\.ai", "chat", "CEREBRAS_API_KEY", refused_fields=("prompt_cache_key",)
    ),
    Server("deepseek", r"api\.deepseek\.com", "chat", "DEEPSEEK_API_KEY", quirks=(Quirk.REASONED_CALLS,)),
    Server(
        "mistral_ai",
        r"(api|codestral)\.mistral\.ai",
        "chat",
        "MISTRAL_API_KEY",
        quirks=(Quirk.ALTERNATING_ROLES, Quirk.SHORT_CALL_IDS),
        refused_fields=("prompt_cache_key", "stream_options"),
    ),
    OTHER,
)


def server_at(host: str) -> Server:
    return next(server for server in SERVERS if re.fullmatch(server.host, host))
