"""A task's steps as people read them. The terminal and the desk both draw a step from its `Description`."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from outlast.agents import prompts
from outlast.core.contracts import Usage
from outlast.core.conversation import Image, Message, Reply, ToolResult, UserMessage
from outlast.core.media import Media
from outlast.storage.checkpoints.actions import Action
from outlast.storage.checkpoints.checkpoint import CallRecord, StepKind

_INTERRUPTED = "[a person interrupted"
"""The start of the line that the guest adds to the output of an interrupted command."""
_UNDONE = ("This call was undone", "This call's changes were undone")
"""The starts of the notices of a call that changed a protected path, or whose review was rejected."""
_FAILED = ("The task is not done until `", "Your code failed:", "A person interrupted `")
"""The starts of the messages about a `verify` command or a code block that did not succeed."""
_OUTCOMES = {"refused": "not run", "rejected": "not run", "unknown": "outcome unknown"}


class Part(BaseModel):
    """One piece of a step's text."""

    kind: Literal["prompt", "person", "summary", "project", "outlast", "reply", "call", "output", "notice"]
    """What the text is. "prompt", "person", "summary", "project" and "outlast" name a message's source."""
    text: str
    """The text itself. For a call, this is its arguments as the model wrote them."""
    name: str | None = None
    """The person who said it, the project's file that it is from, or the tool of a call or an output."""
    call_id: str | None = None
    """Joins an output to its call in the reply before."""
    is_error: bool = False
    media: tuple[Media | Image, ...] = ()


class Description(BaseModel):
    title: str
    outcome: str = ""
    """For a step that did not simply succeed, such as `not run` or `merge conflict`."""
    parts: list[Part]


class LogEntry(BaseModel):
    """One step."""

    type: Literal["step"] = "step"
    step: int
    kind: StepKind
    agent: str
    summary: str
    at: datetime
    messages: list[Message]
    """What the step added to the conversation. For a compaction, its summary."""
    call: CallRecord | None = None
    model: str | None = None
    usage: Usage | None = None
    """The tokens and cost of the model requests since the step before, unfinished ones included."""
    workspace: str
    """The id of the step's files. It changes whenever anything in the workspace does, even a cache."""
    files_changed: bool = False
    """The step's diff shows something. What git ignores, caches and `.git` do not count."""
    answered_by: str | None = None
    """For a question, the person whose answer is the result."""
    actions: list[Action] = []
    """Who acted on the task between this step and the next. `watch` gives a step before they are known."""

    def describe(self) -> Description:
        title = {
            "start": f"task for {self.agent}",
            # A harness's sandbox can make requests that are no part of the conversation.
            "model": self.agent if self.messages else self.summary,
            "message": "message" if self._has_words() else self.summary,
            "compaction": "the conversation was compacted",
        }.get(self.kind, self.summary)
        parts = [*self._parts()]
        outcome = self._outcome(parts) if self.kind == "tool" else ""
        if self.answered_by:
            parts.append(Part(kind="outlast", text=f"Answered by {self.answered_by}"))
        # The list of conflicts ends a long text, where it would be folded away or shortened.
        for part in [each for each in parts if each.kind == "outlast" or (self.call and self.call.child)]:
            rest, _, last = part.text.rpartition("\n\n")
            if last.startswith(prompts.merge_conflicts([])):
                part.text, outcome = rest, "merge conflict"
                parts.append(Part(kind="notice", text=last))
        shown = [part for part in parts if part.text.strip() or part.media or part.kind == "call"]
        return Description(title=title, outcome=outcome, parts=shown)

    def _outcome(self, parts: list[Part]) -> str:
        if self.call and self.call.outcome in _OUTCOMES:
            return _OUTCOMES[self.call.outcome]
        if not (errors := [part.text for part in parts if part.is_error]):
            return ""
        if any(part.kind == "notice" and part.text.removeprefix("[").startswith(_UNDONE) for part in parts):
            return "undone"
        return "interrupted" if any(map(_was_interrupted, errors)) else "failed"

    def _has_words(self) -> bool:
        """Whether the step read any text. An empty message only stops a task, or lets it go on."""
        return any(isinstance(message, UserMessage) for message in self.messages)

    def _parts(self) -> Iterator[Part]:
        tool = self.call.tool if self.call else None
        tools: dict[str, str] = {}  # A step that adopts an attempt has calls together with their results.
        for place, message in enumerate(self.messages):
            if isinstance(message, Reply):
                tools = {call.id: call.name for call in message.calls}
                yield from _reply(message)
            elif isinstance(message, ToolResult):
                yield from _result(message, tools.get(message.call_id, tool))
            else:
                yield _said(message, is_output=self.kind == "tool" and place == 0)


def _was_interrupted(output: str) -> bool:
    return output == prompts.HARNESS_STOPPED or output.rpartition("\n")[2].startswith(_INTERRUPTED)


def _reply(reply: Reply) -> Iterator[Part]:
    yield Part(kind="reply", text=reply.text)
    if reply.rejection:
        yield Part(kind="notice", text=f"The server rejected a call: {reply.rejection}")
    if reply.cut_off:
        yield Part(kind="notice", text="The reply was cut off at the model's limit.")
    for call in reply.calls:
        yield Part(kind="call", name=call.name, call_id=call.id, text=call.arguments)


def _result(result: ToolResult, tool: str | None) -> Iterator[Part]:
    for notice in result.notices:
        yield Part(kind="notice", text=f"[{notice}]")
    yield Part(
        kind="output",
        name=tool,
        call_id=result.call_id,
        text=result.text,
        is_error=result.is_error,
        media=result.images,
    )


def _said(message: UserMessage, *, is_output: bool) -> Part:
    """The output of a code block or of `verify` reaches the model as a message from Outlast."""
    if is_output and message.source == "outlast":
        is_error = message.text.startswith(_FAILED)
        return Part(kind="output", text=message.text, is_error=is_error, media=message.media)
    return Part(kind=message.source, name=message.by, text=message.text, media=message.media)
