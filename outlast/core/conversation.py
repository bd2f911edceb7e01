"""The messages of a conversation, in a form that every model API can be given."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class UserMessage(_Frozen):
    role: Literal["user"] = "user"
    text: str
    source: Literal["prompt", "person", "outlast", "summary", "project"] = "outlast"
    """Who wrote it: the task's starter, someone who used `say`, Outlast itself, a compaction, or the
    file in the workspace that `by` names, such as an AGENTS.md."""
    by: str | None = None


class ToolCall(_Frozen):
    id: str
    """Unique within its reply, and never empty."""
    name: str
    arguments: str
    """As the model wrote them: JSON, if all went well."""


class Reply(_Frozen):
    role: Literal["assistant"] = "assistant"
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    """The model ran out of output tokens."""
    origin: str = ""
    """The API, server and model that wrote `items`. Any other is given `text` and `calls` alone."""
    items: tuple[dict[str, Any], ...] = ()
    """The server's own output, whole: reasoning, ids and opaque fields."""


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

    @property
    def full_text(self) -> str:
        """What the model reads."""
        return "\n".join([*(f"[{notice}]" for notice in self.notices), self.text])


Message = Annotated[UserMessage | Reply | ToolResult, Field(discriminator="role")]
