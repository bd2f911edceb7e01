"""Prints what programs may rely on, one fact a line. It runs under any release, to compare two."""

import dataclasses
import inspect
from importlib import import_module

import typer
from pydantic import BaseModel

import outlast
from outlast import starter, testing
from outlast.web.app import create_app
from outlast.web.settings import WebSettings

DOCUMENTED = {
    "outlast": outlast.__all__,
    "outlast.testing": testing.__all__,
    "outlast.batch": ["BatchTask", "read_batch", "run_batch", "stable_id"],
    "outlast.cli.program": ["follow", "follow_batch", "run"],
    "outlast.jsonl": ["BadLines", "read_lines"],
    "outlast.maintenance": ["check", "gc"],
    "outlast.telemetry": ["configure_logging"],
    "outlast.tools.builtin": ["handoff"],
}
MAX_DEPTH = 4
MADE_BY_FUNCTIONS = ("Tool", "Turn", "ModelRequest")
"""The manual never calls these classes itself."""


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        yield f"{name}({parameter.name}=)"
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({parameter.name} at {place})"


def names():
    for module, exported in DOCUMENTED.items():
        for attribute in exported:
            name, value = f"{module}.{attribute}", getattr(import_module(module), attribute)
            yield name
            if inspect.isfunction(value):
                yield from parameters(name, value)
            elif inspect.isclass(value) and issubclass(value, BaseModel):
                yield from (f"{name}.{field}" for field in value.model_fields)
            elif inspect.isclass(value):
                for member, method in inspect.getmembers(value, inspect.isfunction):
                    if (member == "__init__" and attribute not in MADE_BY_FUNCTIONS) or member[0] != "_":
                        yield from parameters(f"{name}.{member}", method)
                if dataclasses.is_dataclass(value):
                    yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))


def commands():
    for name, command in typer.main.get_command(starter.app).commands.items():
        yield f"outlast {name}"
        for place, parameter in enumerate(command.params):
            is_option = parameter.param_type_name == "option"
            yield from (f"outlast {name} {each}" for each in (parameter.opts if is_option else [place]))


def routes():
    described = create_app(None, None, WebSettings())._app.openapi()

    def fields(path, node):
        """By where they are, since a schema's own name is not part of the API."""
        if isinstance(node, list):
            node = dict(enumerate(node))
        for key, child in node.items() if isinstance(node, dict) else ():
            if key == "$ref":
                yield from fields(path, described["components"]["schemas"][child.rpartition("/")[2]])
            elif key == "properties" and path.count(".") < MAX_DEPTH:
                for name, schema in child.items():
                    yield f"{path}.{name}"
                    yield from fields(f"{path}.{name}", schema)
            elif key != "properties":
                yield from fields(path, child)

    for path, methods in described["paths"].items():
        for method, route in methods.items():
            yield from (f"{method} {path}?{each['name']}" for each in route.get("parameters", []))
            yield from fields(f"{method} {path} request", route.get("requestBody"))
            yield from fields(f"{method} {path} response", route["responses"])


if __name__ == "__main__":
    print(*names(), *commands(), *routes(), sep="\n")
