"""Which model an agent talks to."""

import re
from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
)
from pydantic_core import PydanticSerializationError, to_json

Api = Literal["responses", "chat", "messages"]

_RESERVED_FIELDS = {"input", "instructions", "messages", "model", "store", "stream", "system", "tools"}


class Prices(BaseModel):
    """Money per million tokens, in any one currency. The built-in prices are in US dollars."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None
    """By default, the price of other input."""
    cache_write: NonNegativeFloat | None = None
    """By default, the price of other input."""


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    name: str | None = None
    """By default, `OUTLAST_MODEL`."""
    api: Api | None = None
    """By default, the one that suits the server."""
    base_url: str | None = None
    """By default `OPENAI_BASE_URL`, or else OpenAI. For Claude, `ANTHROPIC_BASE_URL`, or else Anthropic."""
    api_key_env: str | None = None
    """The worker variable that holds the key. By default the server's usual one, such as `GROQ_API_KEY`."""
    headers: dict[str, str] = Field(default={}, repr=False)
    context_window: PositiveInt | None = None
    """In tokens. The conversation is compacted before it gets there. By default, the model's known one."""
    attempts: PositiveInt | None = None
    """By default, `OUTLAST_MODEL_ATTEMPTS`."""
    timeout_s: PositiveFloat = 600
    """How long the server may go without adding to its reply."""
    prices: Prices | None = None
    """By default, the model's known ones."""
    options: dict[str, Any] = {}
    """More fields for each request, such as `reasoning` or `temperature`."""

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        if taken := options.keys() & _RESERVED_FIELDS:
            raise ValueError(f"Outlast sets {', '.join(sorted(taken))} itself")
        try:
            to_json(options)
        except PydanticSerializationError as error:
            raise ValueError(f"they must be JSON ({error})") from None
        return options

    @field_validator("headers")
    @classmethod
    def _check_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        headers = {name: value.strip() for name, value in headers.items()}
        for name, value in headers.items():
            if not (re.fullmatch(r"[!#-'*+.^-`|~A-Za-z0-9-]+", name) and re.fullmatch(r"[ -~]*", value)):
                raise ValueError(f"the header {name!r} holds characters that HTTP does not allow")
        return headers

    def __init__(self, name: str | None = None, **fields: Any) -> None:
        super().__init__(name=name, **fields)
