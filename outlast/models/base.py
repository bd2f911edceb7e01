"""One model call: what goes in, what comes out, and how it can fail."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from outlast.core.contracts import Usage
from outlast.core.conversation import Message, Reply, Workarounds
from outlast.core.errors import Outage, OutlastError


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
    web_search: bool = False
    workarounds: Workarounds = field(default_factory=Workarounds)


@dataclass(frozen=True)
class Tokens:
    """What a server bills for one request."""

    input: int = 0
    """All input tokens, including those read from the cache and those written to it."""
    cached: int = 0
    output: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    """The part of `cache_write` that is kept for an hour, at a higher price."""
    searches: int = 0
    service_tier: str | None = None
    speed: str | None = None
    reported_cost: float | None = None


@dataclass(frozen=True)
class Completion:
    reply: Reply
    usage: Usage
    context_tokens: int
    """The size of the conversation with this reply."""
    workarounds: Workarounds
    """The request's workarounds, and any that this call had to add."""


class ContextOverflow(OutlastError):
    """The server refused the request as too long."""

    def __init__(self, message: str) -> None:
        super().__init__("context_overflow", message)


class RequestRefused(OutlastError):
    """The server refused something in the request, so a changed request may succeed."""

    def __init__(self, message: str, status: int, details: str, param: str | None) -> None:
        super().__init__("request_refused", message)
        self.status = status
        self.details = details
        """Everything that the server said. The message has a shortened form."""
        self.param = param

    @property
    def may_be_about_messages(self) -> bool:
        return self.param is None or self.param.startswith(("input", "messages", "validation"))


class CallRejected(Exception):
    """The server found the model's call malformed, and sent an error in place of the reply."""


class BrokenReply(Outage):
    """A request failed after it may have been billed, so it is retried only a limited number of times."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__("model_unavailable", message, retry_after)
