"""Shortens a long conversation. Old messages become notes, and the rest is clipped only if it must be."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from outlast.core.conversation import Message, ToolCall, UserMessage
from outlast.core.text import clip
from outlast.models import summary, wire
from outlast.models.base import CompletionRequest, ContextOverflow
from outlast.models.budget import Budget
from outlast.models.client import Models
from outlast.models.clipping import fit, size
from outlast.models.config import Model
from outlast.models.outgoing import Outgoing, without_refused_parts
from outlast.models.summariser import Summariser

_LITTLE = 1000
"""Fewer characters than this are not worth a request."""


def worth_compacting(messages: Sequence[Message]) -> bool:
    """Would folding the old messages make the conversation much shorter?"""
    total = size(messages)
    split = _split(messages, total)
    return split.gain >= max(_LITTLE, total // 4)


def may_be_too_long(messages: Sequence[Message]) -> bool:
    """Whether a refusal in unknown words may be an overflow: the conversation has grown and can shrink."""
    work = size((message for message in messages if message.role != "user"), image_bytes=True)
    return worth_compacting(messages) or work >= max(4 * _LITTLE, size(messages, image_bytes=True) // 2)


async def compact(
    models: Models,
    model: Model,
    request: CompletionRequest,
    *,
    refused: bool,
    budget: Budget | None = None,
    on_answered: Callable[[Outgoing], None] = lambda _: None,
) -> tuple[Message, ...]:
    """Return a shorter conversation. `refused` says that the server has refused this one as too long.

    With `refused` the result is always shorter, and `ContextOverflow` is raised once it cannot be.
    """
    fixed = len(request.instructions) + len(wire.encode({"": [vars(tool) for tool in request.tools]}))
    window = models.listing(model).context_window * wire.BYTES_PER_TOKEN
    summariser = Summariser(models, model, request, budget, max(window, 4 * _LITTLE), on_answered)
    room = max(window - fixed, window // 4)
    messages = without_refused_parts(request)
    before = size(messages, image_bytes=refused)

    context = await _fold(messages, room, summariser)
    if summariser.room < room:  # The server's window has turned out smaller than the model's setting.
        room = summariser.room
        if size(context) > room // 2:
            context = await _fold(context, room, summariser)

    # A refusal does not say how much would fit, so each one must bring real progress.
    enough = min(room, before * 9 // 10) if refused else room
    if size(context, image_bytes=refused) > enough:
        goal = min(room, before) // 3 if refused else room // 2
        clipped = fit(context, goal, spare_people=True)
        if size(clipped, image_bytes=refused) > enough:
            clipped = fit(context, goal)
        # Even the latest exchange is too long. It may have hundreds of calls, or long reasoning.
        if size(clipped, image_bytes=refused) > enough:
            clipped = fit(await _fold(context, room, summariser, keep_latest=False), goal)
        context = clipped
    if refused and size(context, image_bytes=True) > before * 9 // 10:
        raise ContextOverflow(
            "The model's context cannot hold even the shortest form of this conversation: "
            "use a model with a larger one, or shorten the agent's instructions and tools."
        )
    # The kept replies now follow different messages, so Claude would refuse their thinking blocks. An empty
    # prefix leaves those blocks out.
    return tuple(m.model_copy(update={"prefix": ""}) if m.role == "assistant" else m for m in context)


@dataclass(frozen=True)
class _Split:
    prompt: list[Message]
    project: list[Message]
    """The project's instructions, which every compaction keeps."""
    people: list[Message]
    """The messages among `old` that are also kept word for word."""
    summary: UserMessage | None
    old: list[Message]
    latest: list[Message]

    @property
    def gain(self) -> int:
        return size(self.old) - size(self.people)


def _split(messages: Sequence[Message], scale: int, *, keep_latest: bool = True) -> _Split:
    """Divide the messages into those to keep and those to summarise.

    The latest exchanges may take an eighth of `scale`, and the last one is always kept. What people said may
    take half. Without `keep_latest`, which is the last resort, no exchange is kept and people get an eighth.
    """
    prompt = next((m for m in messages if m.role == "user" and m.source == "prompt"), None)
    earlier = next((m for m in messages if m.role == "user" and m.source == "summary"), None)
    project: list[Message] = [m for m in messages if m.role == "user" and m.source == "project"]
    rest = [m for m in messages if m is not prompt and m is not earlier and m not in project]

    # A cut is made only before a reply or after its last result, so calls and results stay together.
    replies = [index for index, message in enumerate(rest) if message.role == "assistant"]
    if not replies:
        cut = 0
    elif keep_latest:
        cut = replies.pop()
        budget = scale // 8 - size(rest[cut:])
        while replies and (budget := budget - size(rest[replies[-1] : cut])) >= 0:
            cut = replies.pop()
    else:
        cut = 1 + max(index for index, message in enumerate(rest) if message.role != "user")

    people = _within(list(_what_people_said(rest[:cut])), max(scale // (2 if keep_latest else 8), _LITTLE))
    return _Split([prompt] if prompt else [], project, people, earlier, rest[:cut], rest[cut:])


def _what_people_said(messages: Sequence[Message]) -> Iterator[Message]:
    """People's messages, and their comments on calls. A comment quotes its call, which will be removed."""
    calls: dict[str, ToolCall] = {}
    for message in messages:
        if message.role == "assistant":
            calls = {call.id: call for call in message.calls}
        elif message.role == "user" and message.source in ("person", "prompt"):
            yield message
        elif message.role == "user" and message.from_person:
            yield UserMessage(text=message.from_person, source="person")
        elif message.role == "tool" and message.from_person:
            text = summary.about_call(calls[message.call_id], message.from_person)
            yield UserMessage(text=text, source="person")


def _within(messages: list[Message], budget: int) -> list[Message]:
    """The last message, and as many others as fit. The longest are dropped first; the notes cover them."""
    sizes = [size([message]) for message in messages]
    shortest_first = sorted(range(len(messages) - 1), key=lambda index: (sizes[index], -index))
    totals = accumulate(sizes[index] for index in shortest_first)
    kept = [index for index, total in zip(shortest_first, totals, strict=True) if total <= budget]
    return [*(messages[index] for index in sorted(kept)), *messages[-1:]]


async def _fold(
    messages: Sequence[Message], room: int, summariser: Summariser, *, keep_latest: bool = True
) -> list[Message]:
    scale = min(size(messages), room)
    split = _split(messages, scale, keep_latest=keep_latest)
    if split.gain <= 0:
        return list(messages)
    replies, earlier = summary.split_heading(split.summary.text if split.summary else "")
    replies += sum(message.role == "assistant" for message in split.old)
    notes = await summariser.notes(split.prompt[0].text if split.prompt else "", earlier, split.old)
    notes = clip(notes, max(min(scale, summariser.room) // 4, _LITTLE))
    folded = UserMessage(text=summary.with_heading(notes, replies), source="summary")
    return [*split.prompt, *split.project, *split.people, folded, *split.latest]
