"""A tool's JSON schema in a form that model servers take.

The result may allow more than the original. Calls are validated against the original.
"""

import re
from typing import Any

Schema = dict[str, Any]

_ONE_SCHEMA = ("items", "additionalProperties", "contains", "propertyNames", "not", "if", "then", "else")
_ALTERNATIVES = ("anyOf", "oneOf")
_MANY_SCHEMAS = (*_ALTERNATIVES, "allOf")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_NOT_ON_TOP = {*_MANY_SCHEMAS, "$ref", "$schema", "enum", "const", "not", "if", "then", "else"}


def portable(schema: Schema) -> Schema:
    """Servers demand a plain object at the top, `items` in each array, and JSON Schema 2020-12."""
    schema = _modern(schema)
    properties, required = _flattened(schema, schema, frozenset())
    top = {name: value for name, value in schema.items() if name not in {*_NOT_ON_TOP, "required"}}
    return top | {"type": "object", "properties": properties} | ({"required": required} if required else {})


def _modern(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    _rewrite_tuple(schema)
    _rewrite_draft_4(schema)
    if isinstance(pattern := schema.get("pattern"), str) and not compiles(pattern):
        hint = f"Must match the pattern {schema.pop('pattern')}"
        schema["description"] = " ".join(filter(None, [schema.get("description"), hint]))
    if not all(map(compiles, schema.get("patternProperties", ()))):
        del schema["patternProperties"]
        schema.pop("additionalProperties", None)

    for name, value in schema.items():
        if name in _ONE_SCHEMA:
            schema[name] = _modern(value)
        elif name in _MANY_SCHEMAS:
            schema[name] = [_modern(each) for each in value]
        elif name in _NAMED_SCHEMAS:
            schema[name] = {key: {} if each is True else _modern(each) for key, each in value.items()}
    return schema


def compiles(pattern: str) -> bool:
    """OpenAI refuses a pattern that Python's `re` does not take, such as one with `\\p{L}`."""
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def _rewrite_tuple(schema: Schema) -> None:
    """A tuple becomes an array of any of its members' types."""
    items = schema.get("items")
    members = items if isinstance(items, list) else schema.pop("prefixItems", None)
    if members:
        rest = schema.pop("additionalItems", items)
        schema["items"] = _any_of([*members, rest] if isinstance(rest, dict) else members)
    elif not isinstance(items, dict) and "array" in str(schema.get("type")):
        schema["items"] = {}


def _rewrite_draft_4(schema: Schema) -> None:
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)


def _flattened(schema: Any, root: Schema, followed: frozenset[str]) -> tuple[Schema, list[str]]:
    """Every property of `schema` or its branches, and the names that are required whichever branch holds."""
    if not isinstance(schema, dict):
        return {}, []
    always = [_flattened(part, root, followed) for part in schema.get("allOf", ())]
    if (ref := schema.get("$ref")) and ref not in followed:
        always.append(_flattened(_resolve(ref, root), root, followed | {ref}))
    for keyword in _ALTERNATIVES:
        if branches := [_flattened(part, root, followed) for part in schema.get(keyword, ())]:
            names = dict.fromkeys(name for properties, _ in branches for name in properties)
            either = {name: _any_of([each[name] for each, _ in branches if name in each]) for name in names}
            in_all = [name for name in branches[0][1] if all(name in required for _, required in branches)]
            always.append((either, in_all))

    properties, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    for more, also_required in always:
        properties |= {name: each for name, each in more.items() if name not in properties}
        required += [name for name in also_required if name not in required]
    return properties, required


def _resolve(ref: str, root: Schema) -> Any:
    target: Any = root if ref.startswith("#/") else None
    for name in ref.split("/")[1:]:
        target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _any_of(schemas: list[Any]) -> Any:
    distinct = [schema for index, schema in enumerate(schemas) if schema not in schemas[:index]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
