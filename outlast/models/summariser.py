"""Asks the model for notes on old messages, in parts that fit its real context window."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from outlast.core.conversation import Message, UserMessage
from outlast.core.error_kinds import MODEL_REFUSED
from outlast.core.errors import OutlastError
from outlast.core.text import clip, digest
from outlast.models import summary
from outlast.models.base import CompletionRequest, ContextOverflow, RequestRefused
from outlast.models.budget import Budget
from outlast.models.client import Models
from outlast.models.clipping import SHORTEST
from outlast.models.config import Model
from outlast.models.outgoing import Outgoing
from outlast.models.workarounds import after_compaction

_MOST_PARTS = 12
"""The entries of a longer record are clipped, to bound the time and money that one compaction takes."""
_SMALLEST_PART = 500
_LONGEST_NOTES = 24_000
_NOT_FOR_NOTES = {
    *("tool_choice", "parallel_tool_calls", "max_tool_calls"),
    *("text", "response_format", "output_config", "stop", "stop_sequences"),
}


class Summariser:
    def __init__(
        self,
        models: Models,
        model: Model,
        request: CompletionRequest,
        budget: Budget | None,
        room: int,
        on_answered: Callable[[Outgoing], None],
    ) -> None:
        options = {name: value for name, value in model.options.items() if name not in _NOT_FOR_NOTES}
        self._models = models
        self._model = model.model_copy(update={"options": options})
        self._request = CompletionRequest(
            summary.INSTRUCTIONS, (), (), request.cache_key, workarounds=after_compaction(request.workarounds)
        )
        self._budget = budget
        self._on_answered = on_answered
        self._part_size = room * 3 // 4
        self.room = room
        """The most characters that the server may take. Each refusal lowers it."""

    async def notes(self, task: str, earlier: str, messages: Sequence[Message]) -> str:
        """Read the record part by part, carrying the notes along."""
        notes, record = earlier, [_entry(message) for message in messages]
        parts_left = _MOST_PARTS
        while record and self._part_size >= _SMALLEST_PART:
            # The task may take an eighth of the part, and the notes a quarter.
            task_shown = clip(task, self._part_size // 8)
            notes_shown = clip(notes, self._part_size // 4) or "None."
            opening = f"# The task\n{task_shown}\n\n# Earlier notes\n{notes_shown}\n\n# The record\n"
            space = self._part_size - len(opening)
            part, rest = _first_part(record, space, parts_left)
            try:
                notes = await self._notes_on(opening + part) or _excerpt(notes, part, self._part_size // 4)
            except (ContextOverflow, RequestRefused) as refusal:
                self.room = min(self.room, len(opening + part))
                self._part_size = min(self._part_size, len(opening + part)) // 2
                # Any refusal may be an overflow in unknown words, unless the smallest part is refused too.
                if isinstance(refusal, RequestRefused) and self._part_size < _SMALLEST_PART:
                    raise
                continue
            record, parts_left = rest, parts_left - 1
        if record:
            notes = _excerpt(notes, "\n\n".join(record), _SMALLEST_PART)
        return clip(notes, _LONGEST_NOTES)

    async def _notes_on(self, text: str) -> str:
        """The notes on one part. They are cached, since a rate limit may allow only one part per retry."""
        key, known = digest(f"{self._request.cache_key} {text}"), self._models.notes
        if key not in known:
            known[key] = clip(await self._ask(text), _LONGEST_NOTES)
        return known[key]

    async def _ask(self, text: str) -> str:
        request = replace(self._request, messages=[UserMessage(text=text)])
        try:
            completion = await self._models.complete(self._model, request, lambda _: None, self._budget)
        except OutlastError as error:
            if error.kind == MODEL_REFUSED:
                return ""
            raise
        sent = Outgoing(request, self._models.endpoint(self._model), self._model.options)
        self._on_answered(sent.with_workarounds(completion.workarounds))
        return completion.reply.text.strip()


def _entry(message: Message) -> str:
    if message.role == "assistant":
        calls = [f"Agent called {call.name}: {call.arguments}" for call in message.calls]
        return "\n".join([f"Agent: {message.text}", *calls] if message.text or not calls else calls)
    if message.role == "tool":
        return f"{'Error' if message.is_error else 'Result'}: {message.full_text}"
    files = "".join(f" [{file.name}]" for file in message.media)
    return f"{'Note' if message.source == 'outlast' else message.by or 'User'}: {message.text}{files}"


def _first_part(record: list[str], space: int, parts: int) -> tuple[str, list[str]]:
    """Split off a part of about `space` characters, and return it with the remaining entries.

    Entries are clipped so that the whole record fits in `parts` parts.
    """
    longest = space
    while longest > SHORTEST and sum(min(len(entry), longest) for entry in record) > space * parts:
        longest = max(longest * 3 // 4, SHORTEST)
    entries = [clip(entry, longest) for entry in record]
    share = max(space, sum(map(len, entries)) / parts)
    count = length = 0
    for entry in entries:
        if count and parts > 1 and length + len(entry) > share:
            break
        count, length = count + 1, length + len(entry)
    return clip("\n\n".join(entries[:count]), space), record[count:]


def _excerpt(notes: str, record: str, limit: int) -> str:
    """The notes with an excerpt of the record added, for when the model writes no notes."""
    excerpt = clip(record, min(limit, _LONGEST_NOTES // 4))
    return f"{notes}\n\nThe model wrote no notes on this part. An excerpt:\n{excerpt}".strip()
