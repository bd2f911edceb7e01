"""Tools' schemas as servers take them, and validation that still keeps to the original."""

from functools import partial

import jsonschema
import pytest

from outlast import tool
from outlast.agents.tools.mcp.content import validator
from outlast.models.base import ToolSpec
from outlast.models.schemas import portable
from outlast.testing import ScriptedModel
from tests.models.support import ask, served_by

TEXT = {"type": "string"}


def having(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
    } | ({"required": required} if required else {})


SCHEMAS = {
    "anyOf on top": (
        {
            "anyOf": [
                having(["id", "a"], id=TEXT, a=TEXT),
                having(["id", "b"], id={"type": "integer"}, b=TEXT),
            ]
        },
        {"id": 1, "b": "x"},
        {"id": 1},
    ),
    "oneOf of references": (
        {"oneOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}]}
        | {"$defs": {"A": having(["a"], a=TEXT), "B": having(["b"], b=TEXT)}},
        {"a": "x"},
        {"a": "x", "b": "x"},
    ),
    "allOf on top": ({"allOf": [having(["a"], a=TEXT), having(b=TEXT)]}, {"a": "x"}, {"b": "x"}),
    "a recursive reference on top": (
        {"$ref": "#/$defs/N", "$defs": {"N": having(["a"], a=TEXT, next={"$ref": "#/$defs/N"})}},
        {"a": "x", "next": {"a": "y"}},
        {"a": "x", "next": {}},
    ),
    "an old tuple": (
        having(a={"type": "array", "items": [TEXT, {"type": "integer"}]}),
        {"a": ["x", 1]},
        {"a": [1, "x"]},
    ),
    "an array of anything": (having(items={"type": "array"}), {"items": [1]}, {"items": 1}),
    "an old bound": (having(a={"minimum": 0, "exclusiveMinimum": True}), {"a": 1}, {"a": 0}),
    "a Unicode class": (having(a=TEXT | {"pattern": r"^\p{L}+$"}), {"a": "Zoë"}, {"a": "R2"}),
}


@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS.values(), ids=SCHEMAS)
async def test_a_schema_is_offered_in_a_form_that_servers_take(models, schema, good, bad):
    offered, validate = portable(schema), validator(schema)
    jsonschema.validate(good, offered, jsonschema.Draft202012Validator)
    assert good.keys() <= offered["properties"].keys()
    assert validate(good) == good
    with pytest.raises(ValueError):
        validate(bad)
    with ScriptedModel("Hi.") as server:
        await ask(models, served_by(server, "responses"), tools=[ToolSpec("f", "", offered)])


def test_a_tuple_parameter_is_an_array_with_items():
    @tool
    def move(to: tuple[int, int], path: list[tuple[str, float]] = ()): ...

    to, path = move.parameters["properties"].values()
    assert to == {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}
    assert path["items"]["items"] == {"anyOf": [TEXT, {"type": "number"}]}
    with pytest.raises(ValueError):
        move.validate({"to": [1, 2], "path": [[1.5, "a"]]})


def test_a_partial_or_a_callable_object_is_a_tool_and_bound_arguments_stay_hidden():
    def search(index: str, query: str, token: str, limit: int = 3):
        """Search the docs."""
        return index, query, token, limit

    class Greeter:
        def __call__(self, name: str): ...

    bound = tool(partial(search, "docs", token="secret"))
    assert (bound.name, bound.description) == ("search", "Search the docs.")
    assert list(bound.parameters["properties"]) == ["query", "limit"]
    assert bound(**bound.validate({"query": "q"})) == ("docs", "q", "secret", 3)
    with pytest.raises(ValueError):
        bound.validate({"query": "q", "token": "mine"})
    assert tool(Greeter()).parameters["properties"] == {"name": TEXT}
