"""Which files of a local directory are attached.

A checkout comes as git sees it. Secrets files and virtual environments stay behind unless git tracks them.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

from outlast.manifests.git.checkout import Checkout, GitDirectory
from outlast.manifests.git.repository import LocalRepository, is_git_dir
from outlast.manifests.instructions import copy_enclosing
from outlast.manifests.paths import join, missing, parents, shown

SECRETS_FILE = re.compile(
    r"\.env(?!.*\.(example|sample|template|dist|defaults)$)([._-].*)?|.+\.env|\.envrc|\.git-credentials",
    re.IGNORECASE | re.DOTALL,
)
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class _GitView:
    """A checkout's paths, with the directories above them, relative to the selection's root."""

    tracked: set[str]
    untracked: set[str]
    fold: Callable[[str], str]
    """Maps all spellings of a path that name one file on this disk to the same text."""
    by_folded: dict[str, str]
    """The tracked paths by their folded form. Empty if this disk tells all spellings apart."""

    def has(self, path: str) -> bool:
        return path in self.tracked or path in self.untracked


class Selection:
    """The paths of a directory that are attached, and those left out. All are relative to `root`."""

    def __init__(
        self,
        root: Path,
        scratch: Path,
        *,
        include: Iterable[str],
        private: Collection[Path],
        trusted: bool,
        folder_gets_git: bool,
    ) -> None:
        """`private` directories are never attached.

        With `folder_gets_git`, a folder of a larger repository gets a `.git` of its own.
        """
        self.root, self._scratch = root, scratch
        self._boundary = None if trusted else root
        self._private = set(map(str, private))
        self._included = set(include)
        self._above_included = _with_parents(self._included) - self._included

        self.chosen: list[str] = []
        self.left_out: list[str] = []
        """The topmost paths only. A directory ends in `/`."""
        self.lfs_pointers: list[str] = []
        self.uncommitted: list[str] | None = None
        """The paths with uncommitted changes, or None unless the root is a trusted checkout."""

        self._names_in_index: dict[str, str] = {}
        """Git's spelling of each path whose last name is spelled in another way on disk."""
        self._bare: dict[str, GitDirectory] = {}
        self._checkouts: dict[str, Checkout] = {}
        """The checkouts that get a `.git` in the workspace."""
        folder = self._enclosing_checkout()
        if folder and folder.tracked and folder_gets_git:
            self._checkouts[""] = folder
        if not (trusted or os.path.lexists(root / ".git") or is_git_dir(root)):
            # The desk promises to leave out what git ignores, also for a project that has no `.git` yet.
            folder = Checkout(root, root, None, self._new_scratch())
        self._walk(self._view("", folder) if folder else None)

        if trusted and (top := self._checkouts.get("")):
            self.uncommitted = [*top.modified(), *sorted(top.untracked.intersection(self.chosen))]

    def spelled(self, path: str) -> str:
        """A chosen path as git's index spells it, which is how it lies in the workspace."""
        if not (self._names_in_index and path):
            return path
        parent, _, name = path.rpartition("/")
        return join(self.spelled(parent), self._names_in_index.get(path, name))

    def make_git_dirs(self) -> dict[str, GitDirectory]:
        """Build the replacement for each `.git` and bare repository. Call this only once."""
        git_dirs = dict(self._bare)
        for directory, checkout in self._checkouts.items():
            git_dirs[join(directory, ".git")] = git_dir = checkout.for_sandbox()
            if checkout.root != checkout.top:
                folder = str(checkout.root.relative_to(checkout.top))
                copy_enclosing(checkout.top, folder, git_dir.path, partial(_without_secrets, checkout))
        return git_dirs

    def _walk(self, view: _GitView | None) -> None:
        pending = [("", view, "" in self._included, False)]
        while pending:
            directory, view, whole, excluded = pending.pop()
            children = self._list(directory)
            if ".git" in children:
                del children[".git"]
                view = self._enter_repository(directory, children, view)
            elif "HEAD" in children and self._add_bare(directory, view):
                continue
            prefix = directory and f"{directory}/"
            for name, child in children.items():
                path, is_dir = prefix + name, child.is_dir(follow_symlinks=False)
                if is_dir and child.path in self._private:
                    continue
                if view and view.by_folded and path not in view.tracked:
                    self._match_spelling(path, children, view)
                named = whole or path in self._included
                stays = not named and (excluded or _stays_behind(path, child, view))
                if stays and path not in self._above_included:
                    self.left_out.append(path + "/" * is_dir)
                    continue
                self.chosen.append(path)
                if is_dir:
                    pending.append((path, view, named, stays))

    def _match_spelling(self, path: str, siblings: Collection[str], view: _GitView) -> None:
        """Count the path as tracked if git has it in another spelling that is not also on disk."""
        if tracked := view.by_folded.get(view.fold(path)):
            name = tracked.rpartition("/")[2]
            if name == path.rpartition("/")[2] or name not in siblings:
                view.tracked.add(path)
                self._names_in_index[path] = name

    def _enter_repository(self, directory: str, names: Iterable[str], outer: _GitView | None) -> _GitView:
        local = self.root / directory
        repository = LocalRepository.open(local / ".git", self._boundary)
        if repository is None:
            self.left_out.append(join(directory, ".git"))
            if outer and any(outer.has(join(directory, name)) for name in names):
                return outer  # To git this is an ordinary folder.
        checkout = Checkout(local, local, repository, self._new_scratch())
        if repository:
            self._checkouts[directory] = checkout
        return self._view(directory, checkout)

    def _enclosing_checkout(self) -> Checkout | None:
        if self._boundary or os.path.lexists(self.root / ".git") or is_git_dir(self.root):
            return None
        for top in self.root.parents:
            if repository := LocalRepository.open(top / ".git"):
                checkout = Checkout(self.root, top, repository, self._new_scratch())
                # The user named this folder although git ignores all of it, so it is attached as a plain one.
                return checkout if checkout.tracked or checkout.untracked else None
        return None

    def _view(self, directory: str, checkout: Checkout) -> _GitView:
        self.lfs_pointers += (join(directory, name) for name in checkout.lfs_pointers())
        tracked, untracked = (
            _with_parents([f"{directory}/{name}" for name in names] if directory else names)
            for names in (checkout.tracked, checkout.untracked)
        )

        def fold(path: str) -> str:
            return unicodedata.normalize("NFC", path.lower() if checkout.ignores_case else path)

        folds = checkout.ignores_case or checkout.precomposes
        return _GitView(tracked, untracked, fold, {fold(path): path for path in tracked} if folds else {})

    def _add_bare(self, directory: str, view: _GitView | None) -> bool:
        """Add the directory if it is a bare repository, and return whether it was added.

        A tracked one is a test's data, so it is attached as ordinary files.
        """
        local = self.root / directory
        if view and directory in view.tracked:
            return False
        if not (is_git_dir(local) and (repository := LocalRepository.open(local, self._boundary))):
            return False
        self._bare[directory] = copy = GitDirectory.copy_of(
            repository, self._new_scratch(), repository.config()
        )
        copy.keep_only_reachable(copy.git(copy.path, copy.path))
        copy.seal(("core.bare", "true"))
        return True

    def _list(self, directory: str) -> dict[str, os.DirEntry[str]]:
        try:
            with os.scandir(os.path.join(self.root, directory).removesuffix("/") or "/") as children:
                return {child.name: child for child in children}
        except OSError as error:
            raise missing(f"Cannot attach {shown(self.root / directory)}: {error.strerror}.") from None

    def _new_scratch(self) -> Path:
        self._scratch.mkdir(exist_ok=True)
        return Path(mkdtemp(dir=self._scratch))


def _stays_behind(path: str, found: os.DirEntry[str], view: _GitView | None) -> bool:
    if view and path in view.tracked:
        return False
    if not found.is_dir(follow_symlinks=False):
        return bool(view and path not in view.untracked) or bool(SECRETS_FILE.fullmatch(found.name))
    if view and path not in view.untracked:
        # Git lists no empty directory, ignored or not, and there is nothing in one to keep back.
        return not os.access(found.path, os.R_OK) or bool(os.listdir(found.path))
    return any(os.access(f"{found.path}/{marker}", os.F_OK) for marker in ENVIRONMENT_MARKERS)


def _without_secrets(checkout: Checkout, paths: list[str]) -> list[str]:
    return [path for path in checkout.visible(paths) if not SECRETS_FILE.fullmatch(os.path.basename(path))]


def _with_parents(paths: Iterable[str]) -> set[str]:
    found = set(paths)
    directories = {path.rpartition("/")[0] for path in found}
    found.update(directories, *map(parents, directories))
    return found
