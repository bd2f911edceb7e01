"""What goes to an MCP tool and what comes back: checking arguments, and reading results."""

import base64
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jsonschema
import mcp_types
from referencing import Registry
from referencing.exceptions import Unresolvable

from outlast.core.conversation import Image
from outlast.core.text import preview

MAX_IMAGE_BYTES = 10 * 2**20
_IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"(?s)RIFF....WEBP",
}


def validator(schema: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]] | None:
    """None if the schema is valid in no dialect. Many servers write an older one without saying so."""
    declared = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    for dialect in (declared, jsonschema.Draft7Validator, jsonschema.Draft4Validator):
        with suppress(jsonschema.SchemaError):
            dialect.check_schema(schema)
            break
    else:
        return None
    # With a registry of our own, a `$ref` to an address is never fetched.
    checker = dialect(schema, registry=Registry())

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            error = jsonschema.exceptions.best_match(checker.iter_errors(arguments))
        except Unresolvable:
            raise ValueError(
                "they cannot be checked, since the tool's schema refers outside itself"
            ) from None
        if error:
            where = ".".join(map(str, error.absolute_path)) or "arguments"
            raise ValueError(f"{preview(where)}: {preview(error.message, 500)}")
        return arguments

    return validate


def result_parts(result: mcp_types.CallToolResult) -> tuple[str, list[Image]]:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if result.structured_content is not None and not _already_said(result.structured_content, texts):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(texts), [part for part in parts if isinstance(part, Image)]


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
    """Judged by its bytes: an image that the model's server refuses would fail every later request."""
    with suppress(ValueError):
        data = base64.b64decode(encoded)
        for media_type, signature in _IMAGE_SIGNATURES.items():
            if re.match(signature, data) and len(data) <= MAX_IMAGE_BYTES:
                return Image(media_type=media_type, base64=base64.b64encode(data).decode())
    return (
        f"[Data of type {preview(claimed or 'unknown')} is left out: "
        f"it is no PNG, JPEG, GIF or WebP image of up to {MAX_IMAGE_BYTES >> 20} MiB.]"
    )


def _already_said(structured: Any, texts: list[str]) -> bool:
    """Servers mostly send structured content as text too, and wrap a bare value in `result`."""
    values = [_parsed(text) for text in texts]
    forms = [*texts, *values, texts, values]
    return any(structured in (form, {"result": form}) for form in forms if texts)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
