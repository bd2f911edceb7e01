"""Reading a JSON Lines file whole, and naming every line that is wrong."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from outlast.core.contracts import explain
from outlast.core.errors import OutlastError
from outlast.core.text import preview

MAX_LINE_CHARACTERS = 64_000_000

T = TypeVar("T")


class BadLines(OutlastError):
    """`problems` has one entry for each bad line."""

    def __init__(self, source: object, problems: Mapping[int, str]) -> None:
        self.problems = [f"line {number}: {problem}" for number, problem in sorted(problems.items())]
        super().__init__("bad_lines", f"{source}, {'; '.join(self.problems)}")


def read_lines(path: Path, parse: Callable[[dict[str, Any], int], T]) -> list[T]:
    """`parse` is given each object and its line's number, and raises ValueError for a bad one."""
    items, problems, number = [], {}, 0
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARACTERS:
                    problems[number] = f"over the limit of {MAX_LINE_CHARACTERS:,} characters"
                    break
                if "\0" in line:
                    problems[number] = "not UTF-8 text; save the file as UTF-8"
                    break
                # Files that were joined have a BOM in the middle.
                if text := line.lstrip("\ufeff").rstrip():
                    try:
                        items.append(parse(_object(text), number))
                    except ValidationError as error:
                        problems[number] = preview(explain(error), 1000)
                    except (ValueError, OutlastError) as error:
                        problems[number] = preview(str(error), 1000)
    except OSError as error:
        raise OutlastError("bad_input", f"Cannot read {path}: {error.strerror}") from None
    if problems:
        raise BadLines(path, problems)
    if not items:
        raise OutlastError("bad_input", f"{path} is empty; write one JSON object on each line")
    return items


def _object(text: str) -> dict[str, Any]:
    if not text.lstrip().startswith("{"):
        raise ValueError("not a JSON object; each line holds one, with no list, comment or fence around it")
    try:
        text.encode()
        value: dict[str, Any] = json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeEncodeError:
        raise ValueError("not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON ({error.msg.removesuffix(' at')} at column {error.colno}); "
            "each line holds one whole object"
        ) from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{preview(name)!r} is given twice")
        fields[name] = value
    return fields
