"""A program's requests: reading one that came from the sandbox, storing it, and comparing two."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from pydantic_core import from_json

from outlast.core.conversation import Message, ProgramRequest, RelayOutcome
from outlast.core.errors import OutlastError
from outlast.core.text import mask, preview
from outlast.engine.transitions import open_calls
from outlast.guest.secrets import SHORTEST_IN_FILES
from outlast.harnesses import Harness
from outlast.harnesses.apis import APIS, comparable
from outlast.models import wire
from outlast.storage.checkpoints.checkpoint import Relayed

_NEW_AT_EACH_START = ("client_metadata", "metadata")
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, StopIteration)


def notices_by_call(context: Sequence[Message], new: Sequence[str]) -> dict[str, str]:
    """What Outlast tells the model beside results. The `new` notices go with the first call that is open.

    The program's session knows nothing of them, so they are put into each of its requests again.
    """
    notices = {each.call_id: each.notices for each in context if each.role == "tool"}
    notices |= dict.fromkeys(open_calls(context)[:1], tuple(new))
    return {call: "\n".join(f"[{notice}]" for notice in each) for call, each in notices.items() if each}


def read(
    harness: Harness, outcome: RelayOutcome, secrets: Sequence[str], notices: Mapping[str, str]
) -> ProgramRequest:
    """The request without secrets. One that cannot be read is empty, and the model step refuses it."""
    api = APIS[harness.api]
    wanted = (*harness.headers, harness.session_header, "user-agent")
    headers = {
        name: mask(value, secrets)
        for name, value in outcome.headers.items()
        if name.startswith(wanted) and re.fullmatch(r"[a-z0-9_-]+", name) and re.fullmatch(r"[ -~]*", value)
    }
    # A short secret, such as `1`, would be found in the JSON itself. Tool output may be JSON within JSON.
    spellings = [secret for secret in secrets if len(secret) >= SHORTEST_IN_FILES]
    for _ in range(2):
        spellings += [json.dumps(each, ensure_ascii=False)[1:-1] for each in spellings]
    try:
        body = _parsed(mask(outcome.request or "", set(spellings)))
        items = body.pop(api.conversation_field)
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        request = ProgramRequest(
            headers=headers,
            fields={name: value for name, value in body.items() if value is not None},
            conversation=tuple(api.with_notices(item, notices) for item in harness.without_resumes(items)),
            conversation_field=api.conversation_field,
        )
        # Later steps read these parts, and must not fail on them.
        harness.purpose(request), api.hosted(request, web_search=False), [*api.results(items)]
        [*map(api.is_the_models, items)]
    except _UNREADABLE:
        return ProgramRequest()
    return request


def _parsed(text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:  # JavaScript may cut a text between the two halves of a character.
        return from_json(wire.encode(json.loads(text)), allow_inf_nan=False)


def session_of(harness: Harness, request: ProgramRequest) -> str:
    session = request.headers.get(harness.session_header, "")
    if not re.fullmatch(r"\w[\w-]{0,99}", session):
        raise OutlastError("harness_failed", f"{harness.title} named no valid session: {preview(session)!r}")
    return session


def as_change(request: ProgramRequest, earlier: ProgramRequest | None) -> Relayed:
    """What a checkpoint holds of a request, which mostly repeats the one before."""
    if earlier is None:
        return Relayed(request=request)
    pairs = zip(request.conversation, earlier.conversation, strict=False)
    kept = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    fields = {
        name: None if earlier.fields.get(name) == each else each for name, each in request.fields.items()
    }
    change = request.model_copy(update={"fields": fields, "conversation": request.conversation[kept:]})
    return Relayed(request=change, kept=kept)


def asks_the_same(harness: Harness, one: ProgramRequest, other: ProgramRequest) -> bool:
    """Whether a reply to one fits the other: both have one purpose, at one point of the conversation."""
    is_the_models = APIS[harness.api].is_the_models
    replies = [sum(map(is_the_models, each.conversation)) for each in (one, other)]
    return harness.purpose(one) == harness.purpose(other) and replies[0] == replies[1]


def differences(one: ProgramRequest, other: ProgramRequest) -> list[str]:
    names = sorted({*one.fields, *other.fields}.difference(_NEW_AT_EACH_START))
    found = [name for name in names if comparable(one.fields.get(name)) != comparable(other.fields.get(name))]
    is_same = comparable([*one.conversation]) == comparable([*other.conversation])
    return found if is_same else ["conversation", *found]
