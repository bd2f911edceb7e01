"""From a function's signature and docstring to a JSON schema and its validator."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from outlast.agents.tools.context import ToolContext
from outlast.core.errors import OutlastError
from outlast.models.schemas import portable


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        inner, bound = _unwrapped(function)
        self.name: str = getattr(function, "__name__", "") or getattr(inner, "__name__", type(inner).__name__)
        docstring = docstring_parser.parse(inspect.getdoc(inner) or "")
        described = {parameter.arg_name: parameter.description for parameter in docstring.params}
        hints = get_type_hints(_annotated(inner), include_extras=True)

        self.description = (docstring.description or "").strip()
        self.context_parameter: str | None = None
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if name in bound:  # The app chose it, and it may be a secret: the model neither sees nor sets it.
                continue
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise OutlastError("bad_tool", f"{self.name}: `{parameter}` cannot be passed by name")
            hint = hints.get(name, ToolContext if name == "ctx" else Any)
            if _is_context(hint):
                self.context_parameter = name
                continue
            if described.get(name):
                hint = Annotated[hint, Field(description=described[name])]
            # An alias lets a parameter have any name, even one of BaseModel's own, such as `schema`.
            field = f"argument_{len(fields)}"
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[field] = (Annotated[hint, Field(alias=name)], default)
            self._names[field] = name

        self._model: type[BaseModel] = create_model(
            "Arguments", __config__=ConfigDict(extra="forbid"), **fields
        )
        self.parameters = portable(self._model.model_json_schema(schema_generator=_WithoutTitles))
        del self.parameters["title"]

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The function's keyword arguments, of their declared types and with defaults filled in."""
        values = self._model.model_validate_json(to_json(arguments))
        return {name: getattr(values, field) for field, name in self._names.items()}


def _unwrapped(function: Callable[..., Any]) -> tuple[Callable[..., Any], set[str]]:
    """The function inside any `partial`, and the keywords that those have bound."""
    bound: set[str] = set()
    while isinstance(function, partial):
        bound |= function.keywords.keys()
        function = function.func
    return function, bound


def _annotated(function: Callable[..., Any]) -> Any:
    """An object that can be called has its annotations on `__call__`."""
    return function if hasattr(function, "__name__") else type(function).__call__


def _is_context(hint: Any) -> bool:
    return any((get_origin(option) or option) is ToolContext for option in (hint, *get_args(hint)))
