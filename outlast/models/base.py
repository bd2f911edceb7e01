"""One model call: what goes in and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from outlast.core.conversation import Message, Reply
from outlast.core.errors import OutlastError


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON schema."""


@dataclass(frozen=True)
class CompletionRequest:
    instructions: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    cache_key: str


@dataclass(frozen=True)
class Tokens:
    input: int = 0
    """Cached tokens included."""
    cached: int = 0
    output: int = 0


@dataclass(frozen=True)
class Completion:
    reply: Reply
    tokens: Tokens


class ContextOverflow(OutlastError):
    """The server refused the request as too long."""

    def __init__(self, message: str) -> None:
        super().__init__("context_overflow", message)
