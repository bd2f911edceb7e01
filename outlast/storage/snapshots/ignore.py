"""Which paths of a snapshot are by-products, by git's rules."""

import codecs
import re
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from outlast.storage.snapshots.draft import parent_of
from outlast.storage.snapshots.git import repository_of
from outlast.storage.snapshots.tree import Tree

BY_PRODUCTS = b"""
__pycache__/
.pytest_cache/
.mypy_cache/
.ruff_cache/
.hypothesis/
.coverage
*.egg-info/
node_modules/
"""
"""Ignored in every workspace, as if by the user's global ignore file."""
MAX_RULES_BYTES = 2**20


class Rule(NamedTuple):
    """One line of an ignore file."""

    directory: str
    """Where the file is: empty, or ending in `/`."""
    globs: list[str]
    """One for each name in a path. `**` stands for any number of names."""
    negated: bool
    only_directories: bool

    def matches(self, path: str, is_directory: bool) -> bool:
        names = path.removeprefix(self.directory).split("/")
        if (self.only_directories and not is_directory) or not fnmatchcase(names[-1], self.globs[-1]):
            return False
        reached = {0}  # How many names the globs so far can stand for.
        for glob in self.globs:
            if glob == "**" and reached:
                reached = set(range(min(reached), len(names) + 1))
            else:
                reached = {n + 1 for n in reached if n < len(names) and fnmatchcase(names[n], glob)}
        return len(names) in reached


class Ignored:
    """Says whether git would leave a path out, or it is part of a Python virtual environment.

    It reads only the ignore files on the way to that path.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._rules = cache(self._read_rules)
        self._tracked = cache(self._read_tracked)
        self._excluded = cache(self._is_excluded)

    def __call__(self, path: str, is_directory: bool = False) -> bool:
        return self._excluded(path, is_directory) and path not in self._tracked(parent_of(path))

    def _is_excluded(self, path: str, is_directory: bool) -> bool:
        parent, _, name = path.rpartition("/")
        if name == ".git" or (parent and self._excluded(parent, True)):
            return True
        if is_directory and self._tree.get(f"{path}/pyvenv.cfg"):
            return True
        last = next(
            (rule for rule in reversed(self._rules(parent)) if rule.matches(path, is_directory)), None
        )
        return last is not None and not last.negated

    def _read_rules(self, directory: str) -> list[Rule]:
        """Those that apply in the directory. The last one that matches decides."""
        prefix = directory and directory + "/"
        if directory and not self._tree.get(prefix + ".git"):
            inherited = self._rules(parent_of(directory))
        else:
            excluded = self._tree.read(prefix + ".git/info/exclude", MAX_RULES_BYTES)
            inherited = parse_rules(prefix, BY_PRODUCTS + excluded)
        own = parse_rules(prefix, self._tree.read(prefix + ".gitignore", MAX_RULES_BYTES))
        return inherited + own if own else inherited

    def _read_tracked(self, directory: str) -> set[str]:
        """The files in the index of the repository that the directory belongs to, and their directories."""
        repository = repository_of(self._tree, directory)
        if repository is None:
            return self._tracked(parent_of(directory)) if directory else set()
        tracked: set[str] = set()
        for entry in repository.index or ():
            path = f"{directory}/{entry.path.decode(errors='surrogateescape')}".lstrip("/")
            while path and path not in tracked:
                tracked.add(path)
                path = parent_of(path)
        return tracked


def parse_rules(directory: str, data: bytes) -> list[Rule]:
    rules = []
    for line in data.removeprefix(codecs.BOM_UTF8).splitlines():
        text = line.decode(errors="surrogateescape")
        trimmed = text.rstrip(" ")
        text = text[: len(trimmed) + trimmed.endswith("\\")]  # A backslash keeps one space.
        pattern = text.removeprefix("!").removesuffix("/")
        if not pattern or text.startswith("#"):
            continue
        globs = [_glob(name) for name in pattern.removeprefix("/").split("/")]
        if "/" not in pattern:
            globs.insert(0, "**")
        if globs[-1] == "**":
            globs.append("*")  # What is inside the directory, and not the directory itself.
        rules.append(Rule(directory, globs, text.startswith("!"), text.endswith("/")))
    return rules


def _glob(name: str) -> str:
    """Git's spelling as `fnmatch` takes it."""
    return re.sub(r"\\(.)|\[\^", lambda m: re.sub(r"[*?[]", r"[\g<0>]", m[1]) if m[1] else "[!", name)
