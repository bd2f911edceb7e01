"""Where a model is working, judged by the paths that its calls name."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from outlast.agents.code_blocks import code_blocks
from outlast.agents.project.files import in_workspace
from outlast.agents.registry import parse_arguments
from outlast.core.conversation import Reply

MAX_WORDS = 100
"""How many words of a command are read. Later ones are usually a file's content, in a here-document."""

_WORD = re.compile(r"""'([^'\n]*)'|"([^"\n]*)"|([^\s'"=:;|&<>()`]+)""")
_PATCHED = re.compile(r"^\*\*\* (?:\w+ File|Move to): (.+)$", re.MULTILINE)


def mentioned_paths(reply: Reply) -> list[str]:
    """The workspace paths that a reply may name. Every word of a command counts, so most do not exist."""
    calls: list[dict[str, Any]] = []
    for call in reply.calls:
        with suppress(ValueError):
            calls.append(parse_arguments(call.arguments))
    if not reply.calls:
        calls = [{"command": block.code} for block in code_blocks(reply.text)]
    return list(dict.fromkeys(path for arguments in calls for path in _of_call(arguments) if path))


def _of_call(arguments: dict[str, Any]) -> Iterator[str | None]:
    texts = {name: value for name, value in arguments.items() if isinstance(value, str)}
    directory = in_workspace(texts.get("workdir", ""))
    yield directory
    yield in_workspace(texts.get("path", ""))
    previous = ""
    for word in _words(texts.get("command", "")):
        yield (path := _seen_from(directory, word))
        if previous in ("cd", "pushd"):
            directory = path
        previous = word
    for patched in _PATCHED.findall(texts.get("patch") or texts.get("command", "")):
        yield _seen_from(directory, patched.strip())


def _words(command: str) -> Iterable[str]:
    return ("".join(word.groups("")) for word in islice(_WORD.finditer(command), MAX_WORDS))


def _seen_from(directory: str | None, path: str) -> str | None:
    """`directory` is None once the command has left the workspace."""
    return None if directory is None and not path.startswith("/") else in_workspace(path, directory or "")
