"""A request as a script sees it."""

import json
from dataclasses import dataclass, field

from outlast.core.text import digest
from outlast.harnesses.apis import comparable
from outlast.models import summary
from outlast.models.config import Api
from outlast.models.wire import Json

_IMAGE_TOKENS = 800
_HARNESS_PREAMBLES = ("<environment_context>", "<system-reminder>", "# AGENTS.md instructions")


@dataclass
class ModelRequest:
    api: Api
    body: Json = field(repr=False)
    raw: bytes = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    """Names are in lower case."""
    seal: str = field(repr=False)
    """Marks what this server, API and model wrote, so that it is known again without any state."""
    turn: int = 0
    """How many replies the conversation has had, from 0. Those that a compaction folded away count too."""
    instructions: str = field(default="", repr=False)
    tools: list[str] = field(default_factory=list)
    user_texts: list[str] = field(default_factory=list, repr=False)
    results: list[str] = field(default_factory=list, repr=False)
    """The tool results that are still in the context, oldest first."""
    images: list[str] = field(default_factory=list, repr=False)
    """As data URLs."""
    documents: list[str] = field(default_factory=list, repr=False)
    """The PDFs, as data URLs."""
    last_text: str = field(default="", repr=False)
    """The latest user text or tool result."""

    custom_tools: list[str] = field(default_factory=list, repr=False)
    """Those of `tools` that take text in place of JSON."""
    namespaces: dict[str, tuple[str, str]] = field(default_factory=dict, repr=False)
    """For each of `tools` that is in a namespace, that namespace and the tool's name in it."""

    @property
    def model(self) -> str:
        return str(self.body.get("model"))

    @property
    def prompt(self) -> str:
        """The first user text, less what a harness puts before it."""
        return next((text for text in self.user_texts if not text.startswith(_HARNESS_PREAMBLES)), "")

    @property
    def last_result(self) -> str:
        return self.results[-1] if self.results else ""

    @property
    def is_compaction(self) -> bool:
        return self.instructions == summary.INSTRUCTIONS

    @property
    def tokens(self) -> int:
        files = [*self.images, *self.documents]
        return (len(self.raw) - sum(map(len, files))) // 4 + _IMAGE_TOKENS * len(files)


def seal_for(url: str, api: str, model: object) -> str:
    return digest(f"{url} {api} {model}", 8)


def signature(call_id: str) -> str:
    return f"signed:{call_id}"


def thinking_signature(request: ModelRequest, earlier_messages: list[Json]) -> str:
    """Binds thinking to all that came before it, as new Claude models do."""
    prefix = comparable([request.body.get("system"), request.body.get("tools"), earlier_messages])
    return signature(request.seal + digest(json.dumps(prefix, sort_keys=True), 24))
