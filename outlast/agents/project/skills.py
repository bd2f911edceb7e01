"""Lists skills: folders with a SKILL.md, whose front matter says what the skill is for."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from outlast.agents.project.files import ProjectFiles
from outlast.core.text import preview

MAX_FRONT_MATTER_BYTES = 16 * 2**10
MAX_GROUP_DEPTH = 3
MAX_NAME_BYTES = 64
MAX_DESCRIPTION_BYTES = 1024

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"^([\w-]+)[ \t]*:(.*(?:\n(?![\w-]+[ \t]*:|#).*)*)", re.MULTILINE)
_BLOCK_HEADER = re.compile(r"[|>][-+\d]*[ \t]*(#.*)?\n")
_QUOTED = re.compile(r"""(?:"((?:[^"\\]|\\.)*)"|'((?:[^']|'')*)')(?:\s+#.*)?""", re.DOTALL)


class Skill(NamedTuple):
    name: str
    description: str
    path: str


def skills_in(files: ProjectFiles, directory: str, depth: int = MAX_GROUP_DEPTH) -> Iterator[Skill]:
    """A folder without a SKILL.md may be a group of skills."""
    for folder in files.names(directory):
        path = f"{directory}/{folder}/SKILL.md"
        if head := files.head(path, MAX_FRONT_MATTER_BYTES):
            fields = front_matter(head.text)
            name = preview(fields.get("name") or folder, MAX_NAME_BYTES)
            yield Skill(name, preview(fields.get("description", ""), MAX_DESCRIPTION_BYTES), path)
        elif depth:
            yield from skills_in(files, f"{directory}/{folder}", depth - 1)


def front_matter(text: str) -> dict[str, str]:
    """The top-level fields, each as one line.

    A YAML parser would refuse many real skills, whose descriptions have unquoted colons.
    """
    block = _FRONT_MATTER.match(text)
    return {key: _scalar(value.strip()) for key, value in _FIELD.findall(block[1] if block else "")}


def _scalar(value: str) -> str:
    if header := _BLOCK_HEADER.match(value):
        value = value[header.end() :]
    elif quoted := _QUOTED.fullmatch(value):
        double, single = quoted.groups()
        value = single.replace("''", "'") if double is None else re.sub(r"\\(u\w{4}|.)", _unescaped, double)
    return " ".join(value.split())


def _unescaped(escape: re.Match[str]) -> str:
    if re.fullmatch("u[0-9a-fA-F]{4}", escape[1]):
        return chr(int(escape[1][1:], 16))
    return " " if escape[1] in "nrt" else escape[1]
