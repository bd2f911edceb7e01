"""A model that follows a script, served over HTTP on loopback."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from pydantic_core import from_json

from outlast.models.config import Api
from outlast.testing import harnesses
from outlast.testing.answers import Answer, ChatAnswer, MessagesAnswer, ResponsesAnswer
from outlast.testing.parsers import BadRequest, ChatParser, MessagesParser, Parser, ResponsesParser
from outlast.testing.requests import ModelRequest, seal_for
from outlast.testing.server import Server
from outlast.testing.turns import Turn, error, say

Line = Turn | str | Callable[[ModelRequest], Turn | str]
Script = Sequence[Line] | Line
"""A list with an entry for each turn, or one entry for every turn. An entry may be a function."""


class _Route(NamedTuple):
    api: Api
    parser: type[Parser]
    answer: type[Answer]


_ROUTES = {
    "/v1/responses": _Route("responses", ResponsesParser, ResponsesAnswer),
    "/v1/chat/completions": _Route("chat", ChatParser, ChatAnswer),
    "/v1/messages": _Route("messages", MessagesParser, MessagesAnswer),
}
_CACHE_BLOCK = 128


class ScriptedModel:
    """Speaks the Responses, Chat Completions and Messages APIs while its `with` block lasts.

    The answer depends on the request alone, so retries, forks and concurrent tasks all follow the script.
    """

    def __init__(
        self,
        script: Script,
        *,
        context_limit: int | None = None,
        summary: Line = "The work so far went as scripted.",
        refuse_reasoning: bool = False,
        record: bool = True,
        port: int = 0,
    ) -> None:
        """
        Args:
            context_limit: Refuse requests of more tokens than this, a token being four bytes.
            summary: The answer to compaction requests, which the script never sees.
            refuse_reasoning: Refuse every request that holds a reasoning item.
            record: Keep `requests`. Turn it off for long runs.
            port: By default, a free one.
        """
        self.script = script
        self.requests: list[ModelRequest] = []
        """In order of arrival, refused ones and compaction requests included."""
        self.request_count = 0
        self._context_limit = context_limit
        self._summary = summary
        self._refuse_reasoning = refuse_reasoning
        self._record = record
        self.port = port
        self._lock = threading.Lock()
        self._tries: Counter[int] = Counter()
        self._cached: dict[str, int] = {}

    def __enter__(self) -> Self:
        self._server = Server(self.port, self._respond)
        self.port = self._server.server_address[1]
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.stop()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    @property
    def env(self) -> dict[str, str]:
        """The variables that point a worker here."""
        return {
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": "sk-scripted-model",
            "ANTHROPIC_BASE_URL": self.url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": "sk-scripted-model",
        }

    @property
    def connection_count(self) -> int:
        return self._server.accepted

    def _respond(self, path: str, headers: dict[str, str], raw: bytes) -> tuple[Turn, Answer | None]:
        if (route := _ROUTES.get(path)) is None:
            return error(404, f"The scripted model has no {path}."), None
        try:
            body = from_json(raw)
            request = ModelRequest(
                route.api, body, raw, headers, seal_for(self.url, route.api, body["model"])
            )
        except (ValueError, TypeError, KeyError):
            return error(400, "The body must be a JSON object that names a model."), None
        try:
            turn = self._turn_for(request, route.parser)
        except BadRequest as refusal:
            return error(400, str(refusal)), None
        except Exception as fault:
            return _script_error(f"The script raised {fault!r} at turn {request.turn}."), None
        return turn, None if turn.error else route.answer(request, turn, self._cached_tokens(request))

    def _turn_for(self, request: ModelRequest, parser: type[Parser]) -> Turn:
        try:
            parser(request, refuse_reasoning=self._refuse_reasoning).parse()
        finally:
            with self._lock:
                self.request_count += 1
                if self._record:
                    self.requests.append(request)
        if self._context_limit is not None and request.tokens > self._context_limit:
            if request.api == "messages":
                return error(
                    400, f"prompt is too long: {request.tokens} tokens > {self._context_limit} maximum"
                )
            message = f"Your input of {request.tokens} tokens exceeds the context window of this model."
            return error(400, message, code="context_length_exceeded")

        is_harness_summary = harnesses.asks_for_a_summary(request)
        line = self._summary if request.is_compaction or is_harness_summary else self.script
        if isinstance(line, Sequence) and not isinstance(line, str):
            if request.turn >= len(line):
                return _script_error(f"The script has {len(line)} turns, and one more was asked for.")
            line = line[request.turn]
        answer = line(request) if callable(line) else line
        turn = say(answer) if isinstance(answer, str) else answer
        turn = self._after_repeats(turn, request) if turn.then else turn
        return (
            harnesses.as_summary(turn, request) if is_harness_summary else harnesses.translated(turn, request)
        )

    def _after_repeats(self, turn: Turn, request: ModelRequest) -> Turn:
        with self._lock:
            tries = self._tries[hash(request.raw)]
            self._tries[hash(request.raw)] += 1
        while turn.then and tries >= turn.repeats:
            tries, turn = tries - turn.repeats, turn.then
        return turn

    def _cached_tokens(self, request: ModelRequest) -> int:
        """As much as the last request with this cache key held, unless the conversation has shrunk."""
        body = request.body
        key = body.get("prompt_cache_key")
        if request.api == "messages" and body.get("cache_control"):  # It goes by content, and has no key.
            key = str(hash((request.instructions, request.prompt, *request.tools)))
        if not key:
            return 0
        before, self._cached[key] = self._cached.get(key, 0), request.tokens
        return before - before % _CACHE_BLOCK if before <= request.tokens else 0


def _script_error(message: str) -> Turn:
    """Ends the task at once with the cause. A 500 would be retried, and a plain 400 worked around."""
    return error(400, message, code="script_error")
