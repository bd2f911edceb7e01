"""The messages of a conversation, in a form that every model API can be given."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from outlast.core.media import Media


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class UserMessage(_Frozen):
    role: Literal["user"] = "user"
    text: str
    source: Literal["prompt", "person", "outlast", "summary", "project"] = "outlast"
    """Who wrote it: the task's starter, someone who used `say`, Outlast itself, a compaction, or the
    file in the workspace that `by` names, such as an AGENTS.md."""
    by: str | None = None
    media: tuple[Media, ...] = ()
    from_person: str | None = None
    """If this message is a code block's output, the part that a person said. A compaction keeps that part."""


class ToolCall(_Frozen):
    id: str
    """Unique within its reply, and never empty."""
    name: str
    arguments: str
    """As the model wrote them: JSON, if all went well."""
    built_in: bool | None = None
    """True for a call that a harness runs by itself."""


class Reply(_Frozen):
    role: Literal["assistant"] = "assistant"
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    """The model ran out of output tokens."""
    unfinished: Literal["commentary", "paused"] | None = None
    """The text is no answer: the model only said what it is doing, or the server paused its own tools."""
    rejection: str | None = None
    """Why the server itself rejected the call that the model wrote."""
    origin: str = ""
    """The API, server and model that wrote `items`. Any other model is sent only `text` and `calls`."""
    items: tuple[dict[str, Any], ...] = ()
    """The server's own output, whole: reasoning, ids and opaque fields."""
    prefix: str = ""
    """A hash of the instructions and tools to which Claude's thinking is bound.

    It is empty if that thinking can no longer be sent back.
    """


class Image(_Frozen):
    media_type: str
    base64: str


class ToolResult(_Frozen):
    role: Literal["tool"] = "tool"
    call_id: str
    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()
    notices: tuple[str, ...] = ()
    """What Outlast tells the model beside the result, such as that the sandbox is a new one."""
    from_person: str | None = None
    """The part of this that a person said, which a compaction keeps: an answer, a refusal or an edit."""

    @property
    def full_text(self) -> str:
        """What the model reads."""
        if not self.notices:
            return self.text
        return "\n".join([*(f"[{notice}]" for notice in self.notices), self.text])


Message = Annotated[UserMessage | Reply | ToolResult, Field(discriminator="role")]


def media_of(message: Message) -> tuple[Image | Media, ...]:
    if message.role == "assistant":
        return ()
    return message.images if message.role == "tool" else message.media


class ProgramRequest(_Frozen):
    """A harness's request to its model, in the words of that model's API."""

    headers: dict[str, str] = {}
    """Names are in lower case."""
    fields: dict[str, Any] = {}
    """The body, less the conversation."""
    conversation: tuple[dict[str, Any], ...] = ()
    conversation_field: str = ""

    @property
    def body(self) -> dict[str, Any]:
        return {**self.fields, self.conversation_field: [*self.conversation]}


class RelayOutcome(_Frozen):
    """Where a harness stopped. This report comes from the sandbox, and is not to be trusted."""

    handed_over: bool = False
    """Whether the running program was given the model's reply. If not, the program was started anew."""
    missing: Literal["program", "session"] | None = None
    request: str | None = None
    """The body of the model request on which the program now waits."""
    headers: dict[str, str] = {}
    exit_code: int | None = None
    """If this and `request` are both None, the program was stopped before it could exit."""


class Workarounds(_Frozen):
    """What a task has learned to do differently for one model on one server."""

    quirks: tuple[str, ...] = ()
    """Values of `servers.Quirk`."""
    dropped_fields: tuple[str, ...] = ()
    plain_before: int = 0
    """Replies before this index of the context go back as text and calls alone."""
    hidden_media: tuple[int, ...] = ()
    """The indexes of messages whose images and PDFs are left out."""
