"""What a scripted model can do in one turn."""

import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    id: str | None = None


@dataclass(frozen=True)
class HttpError:
    status: int
    message: str
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Turn:
    """One answer. Make it with `say`, `call`, `raw_call`, `refuse` or `error`, and join them with `+`."""

    chunks: tuple[str, ...] = ()
    calls: tuple[Call, ...] = ()
    refusal: str | None = None
    error: HttpError | None = None
    reasoning: str | None = None
    has_opaque_fields: bool = False
    is_cut_off: bool = False
    is_unfinished: bool = False
    is_endless: bool = False
    wait: float | threading.Event = 0
    pause: float | threading.Event = 0
    drop_after: int | None = None
    repeats: int = 0
    then: "Turn | None" = None

    def __add__(self, other: "Turn") -> "Turn":
        """Text and several calls in one reply: `say("Looking.") + call("a") + call("b")`."""
        changed = {name: value for name, value in vars(other).items() if value != getattr(_PLAIN, name)}
        changed.update(chunks=self.chunks + other.chunks, calls=self.calls + other.calls)
        return replace(self, **changed)

    def with_reasoning(self, thought: str = "Thinking it over.") -> "Turn":
        """Reason first. The server then demands the reasoning back with the reply."""
        return replace(self, reasoning=thought)

    def with_opaque_fields(self) -> "Turn":
        """Put a signature on each call. The server then demands it back."""
        return replace(self, has_opaque_fields=True)

    def cut_off(self) -> "Turn":
        """End as a model does that runs out of output tokens."""
        return replace(self, is_cut_off=True)

    def unfinished(self) -> "Turn":
        """Stop without an answer: commentary on Responses, and a paused search on Messages."""
        return replace(self, is_unfinished=True)

    def endless(self) -> "Turn":
        """Repeat the last chunk of text until the client hangs up."""
        return replace(self, is_endless=True)

    def after(self, wait: float | threading.Event) -> "Turn":
        """Answer only after so many seconds, or once the event is set."""
        return replace(self, wait=wait)

    def paced(self, pause: float | threading.Event) -> "Turn":
        """After each chunk of text, wait so many seconds, or until the event is set."""
        return replace(self, pause=pause)

    def dropped(self, after: int = 0) -> "Turn":
        """Drop the connection after so many chunks of text."""
        return replace(self, drop_after=after)

    def times(self, count: int, *, then: "Turn") -> "Turn":
        """Answer like this the first `count` times that the same request comes, and then with `then`."""
        return replace(self, repeats=count, then=then)


_PLAIN = Turn()


def say(*chunks: str) -> Turn:
    """Text, streamed in the chunks given. With none, an empty reply."""
    return Turn(chunks=tuple(filter(None, chunks)))


def call(name: str, /, **arguments: Any) -> Turn:
    return raw_call(name, json.dumps(arguments))


def raw_call(name: str, arguments: str, *, id: str | None = None) -> Turn:
    """A call whose arguments, and id if given, are sent as they are, however broken."""
    return Turn(calls=(Call(name, arguments, id),))


def refuse(reason: str) -> Turn:
    return Turn(refusal=reason)


def error(
    status: int = 500,
    message: str = "The scripted model failed, as its script says.",
    *,
    code: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Turn:
    return Turn(error=HttpError(status, message, code, headers or {}))
