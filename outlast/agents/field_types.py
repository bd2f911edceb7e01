"""Checks a dataclass's values against its annotations, so that a mistake shows when the app loads.

Pydantic would do it, but it also converts and copies the values, and cannot describe a tool.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Union, get_args, get_origin, get_type_hints

_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    Callable: "a function",
}
_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def wrong_type(instance: Any) -> str | None:
    """What is wrong with the first field whose value does not fit. Text is not quoted: it may be a key."""
    for name, hint in _hints(type(instance)).items():
        value: Any = getattr(instance, name, None)
        if name == "_" or get_origin(hint) is ClassVar or _fits(value, hint):
            continue
        problem = f"`{name}` takes {_wanted(hint)}"
        if get_origin(hint) is Sequence and _is_list(value):
            value = next(item for item in value if not _fits(item, get_args(hint)[0]))
        if name == "tools" and callable(value) and hasattr(value, "__name__"):
            return f"{value.__name__!r} is not a tool; put @tool on it, or call it if it is a class"
        if get_origin(hint) is Literal:
            return problem
        return f"{problem}, not {_given(value)}"
    return None


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_fits(value, each) for each in arguments)
    if origin is Literal:
        return value in arguments
    if origin is Sequence:
        return _is_list(value) and all(_fits(item, arguments[0]) for item in value)
    if isinstance(value, type) and origin is not Callable:
        return hint is Any or (origin is type and issubclass(value, arguments[0]))
    if hint in (int, float):  # Python counts True as a number, and a whole number may be written as 1e6.
        return (
            isinstance(value, int | float)
            and not isinstance(value, bool)
            and (hint is float or value % 1 == 0)
        )
    return hint is Any or isinstance(value, origin or hint)


def _is_list(value: Any) -> bool:
    """A generator does not count, since it would be empty after its first use."""
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)


def _wanted(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(_wanted(each) for each in arguments if each is not NoneType)
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is Sequence:
        return f"a list, each item {_wanted(arguments[0])}"
    if origin is type:
        return f"a subclass of {arguments[0].__name__}"
    return _NAMES.get(origin or hint) or _with_article(origin or hint)


def _given(value: Any) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return repr(value) if isinstance(value, int | float | None) else _with_article(type(value))


def _with_article(kind: type) -> str:
    return f"{'an' if kind.__name__[0] in 'AEIOUaeiou' else 'a'} {kind.__name__}"
