"""What to try when a server refuses a request. A refused request is not billed, so trying costs nothing."""

import re
from collections.abc import Iterator

from outlast.core.conversation import Workarounds, media_of
from outlast.models import apis, chat
from outlast.models.base import RequestRefused
from outlast.models.outgoing import Outgoing
from outlast.models.servers import OTHER, QUIRK_SYMPTOMS, Quirk

_SAYS_UNKNOWN_FIELD = re.compile(
    r"(unknown|unrecogni[sz]ed|unsupported|unexpected|extra|additional) (\w+ )?"
    r"(field|param|propert|argument|input|key)",
    re.IGNORECASE,
)
_SAYS_TOO_MANY_FILES = re.compile(
    r"(too (many|much)|many-|(at most|maximum of|more than|up to) \d+|(number|maximum) of)[ \w]{0,12}"
    r"(image|media|document|PDF|page)",
    re.IGNORECASE,
)
_SAYS_OPAQUE = re.compile(r"encrypted|signature|thinking|reasoning|\bitem\b", re.IGNORECASE)


def diagnose(refusal: RequestRefused, sent: Outgoing, *, may_change_api: bool) -> Workarounds | None:
    """The workaround for the cause that the server's message names, or None if it names no known one."""
    known, said = sent.request.workarounds, f"{refusal.param or ''} {refusal.details}"
    for quirk, symptom in QUIRK_SYMPTOMS.items():
        if quirk not in sent.quirks and re.search(symptom, said, re.IGNORECASE):
            return _with_quirk(known, quirk)

    ours = set(apis.added_fields(sent))
    if sent.endpoint.api == "chat":
        ours |= chat.echoed_fields(sent) - sent.dropped_fields
    if named := ours.intersection(re.findall(r"\w+", said)):
        return _without_fields(known, named)

    lacks_path = refusal.status in (404, 405, 501) and not _SAYS_OPAQUE.search(said)
    if lacks_path and may_change_api and sent.endpoint.api == "responses" and sent.endpoint.server is OTHER:
        return _with_quirk(known, Quirk.CHAT_ONLY)
    return None


def guesses(refusal: RequestRefused, sent: Outgoing) -> Iterator[Workarounds]:
    """Workarounds to try if a refusal names no cause.

    Each guess starts from the request's own workarounds, so that a wrong guess is not carried into the next.
    """
    if not refusal.may_be_about_messages:
        return
    known, messages = sent.request.workarounds, sent.request.messages
    if _SAYS_UNKNOWN_FIELD.search(refusal.details):
        yield _without_fields(known, set(apis.added_fields(sent)))

    plain = _with_plain_replies(sent)
    if _SAYS_OPAQUE.search(refusal.details):
        yield plain
    with_media = [index for index, message in enumerate(messages) if media_of(message)]
    if _SAYS_TOO_MANY_FILES.search(refusal.details):  # The model needs the newest ones most.
        shown = [index for index in with_media if index not in known.hidden_media]
        while len(shown) > 1:
            shown = shown[len(shown) // 2 :]
            yield _hiding(known, [index for index in with_media if index < shown[0]])
    last_reply = max((i for i, message in enumerate(messages) if message.role == "assistant"), default=0)
    yield _hiding(known, [index for index in with_media if index >= last_reply])
    yield plain
    yield _hiding(known, with_media)
    yield _hiding(plain, with_media)


def after_compaction(workarounds: Workarounds) -> Workarounds:
    """Drop the workarounds that name messages by index, since a compaction replaces those messages."""
    return workarounds.model_copy(update={"plain_before": 0, "hidden_media": ()})


def _with_plain_replies(sent: Outgoing) -> Workarounds:
    """Send the replies without their reasoning and other opaque items.

    A server that refuses the very first such reply accepts none. Otherwise, only the old ones have gone
    stale.
    """
    known = sent.request.workarounds
    if sum(message.role == "assistant" and bool(message.items) for message in sent.messages) == 1:
        return _with_quirk(known, Quirk.PLAIN_REPLIES)
    return known.model_copy(update={"plain_before": len(sent.request.messages)})


def _with_quirk(known: Workarounds, quirk: Quirk) -> Workarounds:
    return known.model_copy(update={"quirks": (*known.quirks, quirk.value)})


def _without_fields(known: Workarounds, names: set[str]) -> Workarounds:
    return known.model_copy(update={"dropped_fields": tuple(sorted({*known.dropped_fields, *names}))})


def _hiding(known: Workarounds, indexes: list[int]) -> Workarounds:
    return known.model_copy(update={"hidden_media": tuple(sorted({*known.hidden_media, *indexes}))})
