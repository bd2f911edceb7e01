"""Which paths of a snapshot are not a task's work: what git ignores, and untracked by-products of tools."""

import codecs
import re
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from outlast.storage.snapshots.draft import parent_of
from outlast.storage.snapshots.git import repository_of
from outlast.storage.snapshots.tree import Tree

_BY_PRODUCTS = b"""
__pycache__/
.pytest_cache/
.mypy_cache/
.ruff_cache/
.hypothesis/
.coverage
*.egg-info/
node_modules/
"""
"""What tools leave behind, in projects that have no rule for it."""
ENVIRONMENT_PARTS = {"pyvenv.cfg", "bin", "etc", "include", "lib", "lib64", "man", "share"}
"""What `python -m venv .` adds to a directory that also holds a project."""
MAX_RULES_BYTES = 2**20
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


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
        reached = {0}  # The numbers of names that the globs so far can match.
        for glob in self.globs:
            if glob == "**" and reached:
                reached = set(range(min(reached), len(names) + 1))
            else:
                reached = {n + 1 for n in reached if n < len(names) and fnmatchcase(names[n], glob)}
        return len(names) in reached


class Ignored:
    """Says whether git would leave a path out, or it is a by-product. A tracked path is neither.

    It reads only the ignore files on the way to that path.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._rules = cache(self._read_rules)
        self._tracked = cache(self._read_tracked)
        self._by_git = cache(self._is_ignored_by_git)
        self._by_product = cache(self._find_by_product)

    def __call__(self, path: str, is_directory: bool = False) -> bool:
        is_excluded = self._by_git(path, is_directory) or self._by_product(path, is_directory)
        return bool(is_excluded) and not self.is_tracked(path)

    def by_product(self, path: str) -> str | None:
        """The by-product that a file is or lies in, unless git would ignore the file anyway."""
        return None if self._by_git(path, False) else self._by_product(path, False)

    def is_tracked(self, path: str) -> bool:
        """Whether git's index has the path, or a file below it."""
        return path in self._tracked(parent_of(path))

    def _is_ignored_by_git(self, path: str, is_directory: bool) -> bool:
        parent, _, name = path.rpartition("/")
        if name == ".git" or (parent and self._by_git(parent, True)):
            return True
        rule = self._last_rule(path, is_directory)
        return rule is not None and not rule.negated

    def _find_by_product(self, path: str, is_directory: bool) -> str | None:
        parent, _, name = path.rpartition("/")
        if parent and (above := self._by_product(parent, True)):
            return above
        looks_like_one = (
            any(rule.matches(path, is_directory) for rule in BY_PRODUCT_RULES)
            or (name in ENVIRONMENT_PARTS and self._is_environment(parent))
            or ("env" in name.lower() and self._is_environment(path) and not self._tree.get(f"{path}/.git"))
        )
        # It is no by-product if the project tracks something there, or has a rule such as `!node_modules`.
        is_one = looks_like_one and not self.is_tracked(path) and not self._last_rule(path, is_directory)
        return path if is_one else None

    def _is_environment(self, directory: str) -> bool:
        return self._tree.get(f"{directory}/pyvenv.cfg".lstrip("/")) is not None

    def _last_rule(self, path: str, is_directory: bool) -> Rule | None:
        rules = reversed(self._rules(parent_of(path)))
        return next((rule for rule in rules if rule.matches(path, is_directory)), None)

    def _read_rules(self, directory: str) -> list[Rule]:
        """The rules that apply in the directory. The last one that matches decides."""
        prefix = directory and directory + "/"
        if directory and not self._tree.get(prefix + ".git"):
            inherited = self._rules(parent_of(directory))
        else:
            inherited = parse_rules(prefix, self._tree.read(prefix + ".git/info/exclude", MAX_RULES_BYTES))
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
            globs.append("*")  # Match what is inside the directory, and not the directory itself.
        rules.append(Rule(directory, globs, text.startswith("!"), text.endswith("/")))
    return rules


def _glob(name: str) -> str:
    """Translate one name of a gitignore pattern into `fnmatch` syntax."""
    name = re.sub(r"\[:(\w+):\](?=.*\])", lambda m: _CLASSES.get(m[1], m[0]), name)
    return re.sub(r"\\(.)|\[\^", lambda m: re.sub(r"[*?[]", r"[\g<0>]", m[1]) if m[1] else "[!", name)


BY_PRODUCT_RULES = parse_rules("", _BY_PRODUCTS)
