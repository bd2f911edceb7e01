"""Where a project keeps instructions and skills for agents, and how a subfolder gets those above it."""

import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from outlast.manifests.paths import is_plain, join, parents, within

INSTRUCTION_FILES = ("AGENTS.override.md", "AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md")
"""A directory's instructions are in the first of these files that is not empty."""
SKILL_FOLDERS = (".agents/skills", ".claude/skills")
MAX_IMPORT_DEPTH = 5

ENCLOSING = "enclosing"
"""In a folder's `.git`: the instructions and skills above the folder, laid out as they were there."""
FOLDER_PATH = "OUTLAST_FOLDER_PATH"
"""In a folder's `.git`: where the folder lies in the larger repository."""

_CODE = re.compile(r"^ *(```|~~~).*?(?:^ *\1|\Z)|`[^`\n]*`", re.DOTALL | re.MULTILINE)
_IMPORT = re.compile(r"(?<![^\s(])@((?:\\ |\S)+)")


def imports(text: str) -> list[str]:
    """What an instruction file names as `@docs/rules.md`, relative to itself. Not all of them are files."""
    found = (name.rstrip(".,;:!?)").replace("\\ ", " ") for name in _IMPORT.findall(_CODE.sub("", text)))
    return list(dict.fromkeys(found))


def copy_enclosing(
    top: Path, folder: str, git_dir: Path, visible: Callable[[list[str]], Iterable[str]]
) -> None:
    """Copies what applies to `folder` from above it into its own `git_dir`, where no diff shows it.

    `visible` gives the files at or below some paths that may be attached.
    """
    places = [
        join(above, name) for above in ("", *parents(folder)) for name in INSTRUCTION_FILES + SKILL_FOLDERS
    ]
    copied: set[str] = set()
    for _ in range(MAX_IMPORT_DEPTH + 2):  # One round for the files themselves, and one for a symlink.
        found = {path for path in visible(places) if not within(path, folder)} - copied
        copied |= found
        named = (target for path in found for target in _copy(top, path, git_dir / ENCLOSING))
        if not (places := list(filter(is_plain, named))):
            break
    if copied:
        (git_dir / FOLDER_PATH).write_bytes(os.fsencode(folder))


def _copy(top: Path, path: str, mirror: Path) -> list[str]:
    """Returns the paths that the file leads to: a symlink's target, or its imports."""
    source, copy = top / path, mirror / path
    if source.parent.resolve() != source.parent or not (source.is_symlink() or source.is_file()):
        return []
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, copy, follow_symlinks=False)

    def from_top(name: str) -> str:
        return posixpath.normpath(posixpath.join(posixpath.dirname(path), name))

    if source.is_symlink():
        return [from_top(os.readlink(source))]
    names = imports(source.read_text("utf-8-sig", "replace")) if path.endswith(".md") else []
    return [target for target in map(from_top, names) if os.path.isfile(top / target)]
