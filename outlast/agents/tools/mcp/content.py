"""What goes to an MCP tool and what comes back: checking arguments, and reading results."""

import base64
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import jsonschema
import mcp_types
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry
from referencing.exceptions import Unresolvable

from outlast.core.conversation import Image
from outlast.core.media import media_type_of
from outlast.core.text import clip, preview
from outlast.models.schemas import compiles

MAX_IMAGE_BYTES = 10 * 2**20
MAX_TEXT_CHARACTERS = 100_000
"""A server may return any amount, and every later request pays for it."""
_LONGEST_REPEAT = 100
"""Structured content may repeat shorter strings from the other content."""


def validator(schema: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]] | None:
    """A function that checks arguments, or None if the schema is valid in no dialect of JSON Schema.

    Older dialects are tried too, since many servers write one without saying so.
    """
    declared = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    for dialect in (declared, jsonschema.Draft7Validator, jsonschema.Draft4Validator):
        with suppress(jsonschema.SchemaError):
            dialect.check_schema(schema, format_checker=None)  # It would refuse patterns that `re` lacks.
            break
    else:
        return None
    own_dialect = {name: value for name, value in schema.items() if name != "$schema"}
    # With a registry of our own, a `$ref` to an address is never fetched.
    checker = jsonschema.validators.extend(dialect, {"pattern": _pattern})(own_dialect, registry=Registry())

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            error = jsonschema.exceptions.best_match(checker.iter_errors(arguments))
        except Unresolvable:
            raise ValueError(
                "they cannot be checked, since the tool's schema refers outside itself"
            ) from None
        except re.error:  # In `patternProperties`. The server checks its arguments too.
            return arguments
        if error:
            where = ".".join(map(str, error.absolute_path)) or "arguments"
            raise ValueError(f"{preview(where)}: {preview(error.message, 500)}")
        return arguments

    return validate


def _pattern(checker: Any, pattern: str, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _matches(pattern: str, text: str) -> bool:
    """Patterns are JavaScript's. Pydantic's engine has the Unicode classes that `re` lacks."""
    if compiles(pattern):
        return bool(re.search(pattern, text))
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(text)
    except SchemaError:
        return True  # Left to the server.


def result_parts(result: mcp_types.CallToolResult) -> tuple[str, list[Image]]:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if (structured := result.structured_content) is not None and not _already_said(
        structured, result.content
    ):
        shown = {string for block in result.content for string in _strings(block.model_dump(mode="json"))}
        texts.append(json.dumps(_without(structured, shown), ensure_ascii=False))
    return clip("\n".join(texts), MAX_TEXT_CHARACTERS), [part for part in parts if isinstance(part, Image)]


def _part(block: mcp_types.ContentBlock) -> str | Image:
    match block:
        case mcp_types.TextContent():
            return block.text
        case mcp_types.ResourceLink():
            return f"[Link: {block.name}, {block.uri}] {block.description or ''}".strip()
        case mcp_types.EmbeddedResource(resource=mcp_types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case mcp_types.EmbeddedResource(resource=mcp_types.BlobResourceContents() as blob):
            return _image(blob.blob, blob.mime_type)
        case mcp_types.ImageContent():
            return _image(block.data, block.mime_type)
    return f"[Content of type {block.type} is left out.]"


def _image(encoded: str, claimed: str | None) -> str | Image:
    """The image, if its bytes show one. An image that the model refuses would fail every later request."""
    with suppress(ValueError):
        data = base64.b64decode(encoded)
        media_type = media_type_of(data) or ""
        if media_type.startswith("image/") and len(data) <= MAX_IMAGE_BYTES:
            return Image(media_type=media_type, base64=base64.b64encode(data).decode())
    return (
        f"[Data of type {preview(claimed or 'unknown')} is left out: "
        f"it is no PNG, JPEG, GIF or WebP image of up to {MAX_IMAGE_BYTES >> 20} MiB.]"
    )


def _already_said(structured: Any, content: list[mcp_types.ContentBlock]) -> bool:
    """Whether the ordinary content repeats the structured one, which may wrap a bare value in one key."""
    texts = [block.text for block in content if isinstance(block, mcp_types.TextContent)]
    values = [_parsed(text) for text in texts]
    blocks = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in content]
    forms = [*texts, *values, texts, values, blocks] if content else []
    unwrapped = [*structured.values()] if isinstance(structured, dict) and len(structured) == 1 else []
    return any(form in (structured, *unwrapped) for form in forms)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
    elif isinstance(value, str) and len(value) > _LONGEST_REPEAT:
        yield value


def _without(value: Any, shown: set[str]) -> Any:
    if isinstance(value, dict):
        return {name: _without(each, shown) for name, each in value.items()}
    if isinstance(value, list):
        return [_without(each, shown) for each in value]
    return "[shown above]" if isinstance(value, str) and value in shown else value


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
