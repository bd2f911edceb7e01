"""GitHub's OpenAPI description, from its makers' npm package. It is downloaded once and cached."""

import json
import re
import subprocess
import tarfile
from functools import cache

from jsonschema import Draft4Validator

from tests.support.cache import cached

PACKAGE = "@octokit/openapi@24.0.0"
BLANKS = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": []}


@cache
def description():
    path = cached("github-openapi-24.0.0.json", _download)
    return json.loads(path.read_text("utf-8"), object_hook=_with_null)


def _download(scratch):
    subprocess.run(["npm", "pack", "--silent", "--ignore-scripts", PACKAGE], cwd=scratch, check=True)
    with tarfile.open(next(scratch.glob("*.tgz"))) as archive:
        text = archive.extractfile("package/generated/api.github.com.json").read()
    (scratch / "description").write_bytes(text)
    return scratch / "description"


def _with_null(schema):
    """OpenAPI 3.0 says `nullable` where JSON Schema has a type."""
    if schema.get("nullable") is True:
        return {"anyOf": [{"type": "null"}, schema | {"nullable": False}], "nullable": True}
    return {"anyOf" if key == "oneOf" else key: value for key, value in schema.items()}


class Operation:
    """One route. Its methods raise for whatever the description does not allow."""

    def __init__(self, method, template):
        self._spec = description()["paths"][template][method.lower()]

    def check_request(self, query, body):
        known = {each["name"]: each for each in map(_resolved, self._spec.get("parameters", ()))}
        for name, value in query.items():
            assert known[name]["in"] == "query"
            schema = _resolved(known[name]["schema"])
            _validate(int(value) if schema.get("type") == "integer" else value, schema)
            if schema.get("format") == "date-time":
                assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", value)
        if body is not None:
            schema = self._spec["requestBody"]["content"]["application/json"]["schema"]
            assert body.keys() <= schema["properties"].keys()
            _validate(body, schema)

    def response(self, status, body):
        """`body`, with every other field that the description requires."""
        content = _resolved(self._spec["responses"][str(status)]).get("content")
        if not content:
            return body
        schema = content["application/json"]["schema"]
        whole = _filled(body, schema)
        _validate(whole, schema)
        return whole


def _resolved(schema):
    while "$ref" in schema:
        _, _, section, name = schema["$ref"].split("/")
        schema = description()["components"][section][name]
    return schema


def _validate(value, schema):
    Draft4Validator({"allOf": [schema], "components": description()["components"]}).validate(value)


def _filled(value, schema):
    """Raises `KeyError` for a field that the description does not have. `...` stands for any valid value."""
    schema = _resolved(schema)
    if value is None or (value is ... and schema.get("nullable")):
        return None
    if choices := schema.get("anyOf"):
        for choice in map(_resolved, choices):
            if choice.get("type") != "null" and not (
                isinstance(value, dict) and choice.get("type") in BLANKS
            ):
                try:
                    return _filled(value, choice)
                except KeyError:
                    continue
        raise KeyError(value)
    if isinstance(value, list):
        return [_filled(item, schema["items"]) for item in value]
    if isinstance(value, dict) or (value is ... and schema.get("type", "object") == "object"):
        fields = dict.fromkeys(schema.get("required", ()), ...) | ({} if value is ... else value)
        return {name: _filled(each, schema["properties"][name]) for name, each in fields.items()}
    return schema.get("enum", [BLANKS[schema["type"]]])[0] if value is ... else value
