"""The paths that an agent may not change, such as the tests that its `verify` runs."""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property

from outlast.guest.overlay import WHITEOUT_TARGET
from outlast.manifests.paths import parents
from outlast.sandboxes.provider import WORKSPACE
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.snapshots.draft import parent_of
from outlast.storage.snapshots.ignore import BY_PRODUCT_RULES, Ignored, Rule, parse_rules
from outlast.storage.snapshots.tree import Tree

_NOT_THE_PROJECTS = {".git", ".tox", ".venv", "venv", "node_modules", "site-packages"}
"""A glob reaches into these only if it names them, or `**/tests/**` would forbid installing a package."""

SET_ASIDE = ".unused"
_USER_SITE = ".local/lib/python*/site-packages"
_START_UP_FILES = [
    *(".profile", ".bash_profile", ".bash_login", ".bashrc", ".zshenv", ".zprofile"),
    *(".npmrc", ".yarnrc", ".yarnrc.yml", ".bunfig.toml", ".local/etc/npmrc", ".config/pnpm/rc"),
    *(".node_modules", ".node_libraries", ".config/go/env", ".cargo/config", ".cargo/config.toml"),
    *(".mavenrc", ".m2/settings.xml", ".gradle/init.d", ".gradle/init.gradle", ".gradle/init.gradle.kts"),
    *(".gradle/gradle.properties", ".rspec", ".config/rspec", ".bundle/config"),
    *(f"{_USER_SITE}/{name}" for name in ("usercustomize*", "sitecustomize*")),
]
"""The paths in a home that shells, build tools and test runners obey without being told to."""


class UnreadableChange(Exception):
    """A diff would hide a file's content. This fails the predicate that wanted it, so a person is asked."""


@dataclass(frozen=True)
class ProposedChange:
    """What a `review` predicate is given: one step's changes to the workspace."""

    paths: list[str]
    """The files and symlinks that were added, changed or removed, from /workspace.

    Installed packages and caches are left out, unless git would show them.
    """
    _make_diff: Callable[[], str]

    @cached_property
    def diff(self) -> str:
        """The changes to `paths`. It raises if one that git does not ignore is binary or too large."""
        return self._make_diff()


class Protection:
    """Lists of globs as in a `.gitignore`. A `!` makes an exception only within its own list. Blocking.

    The caches that tests write among protected files may change, and are removed before a check.
    """

    def __init__(
        self,
        snapshots: Snapshots,
        lists: Sequence[Sequence[str]],
        first_files: Callable[[], Snapshot] = Snapshot,
    ) -> None:
        """`first_files` gives the workspace that the task began with."""
        self._snapshots = snapshots
        self._first_files = first_files
        self._in_by_product = cache(self._is_in_by_product)
        self._lists = [[rule for glob in globs for rule in _rules(glob)] for globs in lists]

    def covers(self, path: str, is_directory: bool = False) -> bool:
        return any(_last_match_protects(rules, path, is_directory) for rules in self._lists)

    def violations(self, before: Snapshot, after: Snapshot) -> list[str]:
        """The protected paths that differ. A new directory counts only by what is in it."""
        found = []
        for path in self._snapshots.changed_paths(before, after):
            old, new = (self._snapshots.entry(snapshot, path) for snapshot in (before, after))
            is_directory = all(entry.kind == "dir" for entry in (old, new) if entry)
            if (old or not is_directory) and self.covers(path, is_directory):
                found += [] if self._is_cache(path, is_directory) else [path]
        return found

    def caches(self, workspace: Snapshot) -> list[str]:
        """The caches among the protected files, where planted bytecode could stand in for a test."""
        found = {
            path
            for path, entry in self._snapshots.entries(workspace).items()
            if self._is_cache(path, entry.kind == "dir") and self.covers(path, entry.kind == "dir")
        }
        return sorted(path for path in found if parent_of(path) not in found)

    def covers_nothing_in(self, workspace: Snapshot) -> bool:
        entries = self._snapshots.entries(workspace)
        return not any(self.covers(path, entry.kind == "dir") for path, entry in entries.items())

    def _is_cache(self, path: str, is_directory: bool) -> bool:
        """The project's own files are never caches.

        The task's first files say which those are, since the agent can change what git tracks.
        """
        if not self._in_by_product(path, is_directory):
            return False
        tree, ignored = self._first
        # Running the tests would not bring back the packages that a task was given, tracked or not.
        return not (tree.get(path) and (ignored.is_tracked(path) or "node_modules" in path.split("/")))

    def _is_in_by_product(self, path: str, is_directory: bool) -> bool:
        parent = parent_of(path)
        return bool(parent and self._in_by_product(parent, True)) or any(
            rule.matches(path, is_directory) for rule in BY_PRODUCT_RULES
        )

    @cached_property
    def _first(self) -> tuple[Tree, Ignored]:
        tree = self._snapshots.tree(self._first_files())
        return tree, Ignored(tree)


def start_up_files(home: Tree) -> list[str]:
    """The paths in a home's snapshot that can change what the machine's programs do. Blocking."""
    found, installed = [], cache(lambda site: _installed_in(home, site))
    for path, entry in home.stack.flatten().items():
        if entry.target == WHITEOUT_TARGET or path.endswith(SET_ASIDE) or path.count("/") > 4:
            continue
        # A symlink in place of a directory could lead to such a file elsewhere.
        is_listed = any(_matches(path, each, or_above=entry.kind == "symlink") for each in _START_UP_FILES)
        # The snapshot may have just the bytecode of a package that `setup` installed, and not its record.
        is_module = _matches(path, f"{_USER_SITE}/*") and (
            entry.kind != "dir" or any(home.get(f"{path}/__init__.{end}") for end in ("py", "pyc"))
        )
        if is_listed or (is_module and path not in installed(parent_of(path))):
            found.append(path)
    return sorted(found)


def _matches(path: str, pattern: str, or_above: bool = False) -> bool:
    names, globs = path.split("/"), pattern.split("/")
    return (len(names) == len(globs) or (or_above and len(names) < len(globs))) and all(
        map(fnmatchcase, names, globs)
    )


def _installed_in(home: Tree, site: str) -> set[str]:
    """The entries of Python's user site that belong to a package, by the lists that installers keep."""
    installed = set[str]()
    for path in (path for path in home.inside(site) if parent_of(path) == site):
        if path.endswith(".dist-info"):
            files = [f"{site}/{row}" for row in home.read(f"{path}/RECORD").decode(errors="replace").split()]
        elif path.endswith(".egg-info"):
            rows = home.read(f"{path}/installed-files.txt").decode(errors="replace").split()
            files = [posixpath.normpath(f"{path}/{row}") for row in rows]
        elif path.endswith(".egg-link"):
            files = [f"{site}/easy-install.pth"]
        else:
            continue
        installed.add(path)
        installed.update("/".join(file.partition(",")[0].split("/")[:5]) for file in files)
    return installed


def is_installed_or_cached(file: str) -> bool:
    if not _NOT_THE_PROJECTS.isdisjoint(file.split("/")):
        return True
    places = [(file, False), *((parent, True) for parent in parents(file))]
    return any(rule.matches(*place) for place in places for rule in BY_PRODUCT_RULES)


def _rules(glob: str) -> list[Rule]:
    negation, pattern = ("!", glob[1:]) if glob.startswith("!") else ("", glob)
    for root in (f"{WORKSPACE}/", "./"):
        if pattern.startswith(root):
            pattern = "/" + (pattern.removeprefix(root) or "**")
    return parse_rules("", (negation + pattern).encode())


def _last_match_protects(rules: Sequence[Rule], path: str, is_directory: bool) -> bool:
    last = next((rule for rule in reversed(rules) if _reaches(rule, path, is_directory)), None)
    return last is not None and not last.negated


def _reaches(rule: Rule, path: str, is_directory: bool) -> bool:
    """Whether the rule matches the path, or a directory above it."""
    for parent in parents(path):
        if rule.matches(parent, True):
            return True
        if (name := parent.rpartition("/")[2]) in _NOT_THE_PROJECTS and name not in rule.globs:
            return False
    return rule.matches(path, is_directory)
